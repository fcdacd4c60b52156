"""The GPU draw, in two launches.

The first reads every logit once, one program per span, and writes each noise group's maximum and the span's
mass. The second, one program per row, reads those summaries and then only the groups that matter.
"""

from typing import Any

import triton
import triton.language as tl

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.triton_kernels.groups import list_groups
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.triton_kernels.ranking import MASS_UNIT, MINUS_INF, NO_ID, kth_largest, masses_of
from tpu_spec.triton_kernels.shortlist import CAPACITY, draw_from_shortlist
from tpu_spec.triton_kernels.whole_row import draw_from_whole_row, kth_logit

# More rows than this take several pairs of launches, which share one scratch buffer.
_MAX_ROWS_PER_LAUNCH = 1024
_TABLE_WIDTH = tl.constexpr(len(DrawParams._fields))
_NAN_LOGITS = tl.constexpr(-int(Status.NAN_LOGITS))
_NO_TOKEN_LEFT = tl.constexpr(-int(Status.NO_TOKEN_LEFT))


def scratch_shape(num_rows: int, vocab_size: int) -> tuple[int, int]:
    """Returns the shape of the int32 scratch buffer that `launch` needs."""
    num_spans = triton.cdiv(vocab_size, noise.SPAN)
    per_span = 2 * noise.LANES + 4  # maxima and listed groups; the span's maximum and mass, kept aligned
    return min(num_rows, _MAX_ROWS_PER_LAUNCH), num_spans * per_span + CAPACITY.value


def launch(logits: Any, table: Any, results: Any, scratch: Any, vocab_size: int) -> None:
    """Fills `results` on the current stream. The arguments are torch tensors.

    Args:
        logits: [R, >=V], contiguous along its last axis.
        table: i32[R, 6], from `DrawParams.table`.
        results: i32[R]: each row's token, or minus its status.
        scratch: int32, of `scratch_shape`.
        vocab_size: V.
    """
    num_spans = -(-vocab_size // noise.SPAN)
    if (num_rows := results.shape[0]) > _MAX_ROWS_PER_LAUNCH:
        for first in range(0, num_rows, _MAX_ROWS_PER_LAUNCH):
            rows = slice(first, first + _MAX_ROWS_PER_LAUNCH)
            launch(logits[rows], table[rows], results[rows], scratch, vocab_size)
        return
    shared = (logits, logits.stride(0), table, scratch, scratch.stride(0), vocab_size, num_spans)
    _summarise[(num_spans, num_rows)](*shared, num_warps=1)  # so that no reduction crosses warps
    _select[(num_rows,)](*shared, results, 1 << (num_spans - 1).bit_length(), num_warps=8)


@triton.jit
def _load_filters(table_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:  # scale, min_score, top_p, top_k
    fields = table_ptr + index * _TABLE_WIDTH
    floats = fields.to(tl.pointer_type(tl.float32))
    return tl.load(floats), tl.load(floats + 1), tl.load(floats + 2), tl.load(fields + 3)


@triton.jit
def _split_scratch(scratch_ptr: tl.tensor, NUM_SPANS: tl.constexpr) -> tl.tuple:
    """Returns where a row keeps its maxima, spans' summaries, listed groups and shortlist."""
    floats = scratch_ptr.to(tl.pointer_type(tl.float32))
    groups_ptr = scratch_ptr + NUM_SPANS * (LANES + 4)
    return floats, floats + NUM_SPANS * LANES, groups_ptr, groups_ptr + NUM_SPANS * LANES


@triton.jit
def _load_span(row_ptr: tl.tensor, span: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tuple:  # [32, 128] each
    ids = span * SPAN + tl.arange(0, GROUP_SIZE)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    return tl.load(row_ptr + ids, mask=ids < VOCAB_SIZE, other=MINUS_INF).to(tl.float32), ids


@triton.jit
def _summarise(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    table_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    SCRATCH_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    NUM_SPANS: tl.constexpr,
) -> None:
    span, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    maxima_ptr, spans_ptr, _groups_ptr, _list_ptr = _split_scratch(
        scratch_ptr + index * SCRATCH_STRIDE, NUM_SPANS
    )
    logits, _ids = _load_span(logits_ptr + index * row_stride, span, VOCAB_SIZE)
    scale, min_score, top_p, top_k = _load_filters(table_ptr, index)
    maxima = tl.max(logits, axis=0)
    best = tl.max(maxima)
    mass = tl.zeros([], tl.float32)
    if (top_p < 1) & (top_k == 0) & (min_score == MINUS_INF) & (best > MINUS_INF):
        mass = tl.sum(masses_of(logits, (best, scale, MINUS_INF))).to(tl.float32) * (1 / MASS_UNIT)
    has_nan = tl.max((logits != logits).to(tl.int32)) > 0
    tl.store(maxima_ptr + span * LANES + tl.arange(0, LANES), maxima)
    tl.store(spans_ptr + span, best)
    tl.store(spans_ptr + NUM_SPANS + span, tl.where(has_nan, -1.0, mass))


@triton.jit
def _select(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    table_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    SCRATCH_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    NUM_SPANS: tl.constexpr,
    results_ptr: tl.tensor,
    PADDED_SPANS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    maxima_ptr, spans_ptr, groups_ptr, list_ptr = _split_scratch(
        scratch_ptr + index * SCRATCH_STRIDE, NUM_SPANS
    )
    row = (logits_ptr + index * row_stride, VOCAB_SIZE, groups_ptr)
    scale, min_score, top_p, top_k = _load_filters(table_ptr, index)
    spans = tl.arange(0, PADDED_SPANS)
    span_bests = tl.load(spans_ptr + spans, mask=spans < NUM_SPANS, other=MINUS_INF)
    span_masses = tl.load(spans_ptr + NUM_SPANS + spans, mask=spans < NUM_SPANS, other=0.0)
    best = tl.max(span_bests)

    result = tl.full([], _NO_TOKEN_LEFT, tl.int32)
    if tl.max((span_masses < 0).to(tl.int32)) > 0:
        result = tl.full([], _NAN_LOGITS, tl.int32)
    elif (best > MINUS_INF) & ((scale == 0) | (best == -MINUS_INF)):
        logits, ids = _load_span(row[0], tl.min(tl.where(span_bests == best, spans, NO_ID)), VOCAB_SIZE)
        result = tl.min(tl.where(logits == best, ids, NO_ID))
    elif best > MINUS_INF:
        key_ptr = table_ptr + index * _TABLE_WIDTH + 4
        key = (tl.load(key_ptr).to(tl.uint32, bitcast=True), tl.load(key_ptr + 1).to(tl.uint32, bitcast=True))
        entries = tl.arange(0, PADDED_SPANS * LANES)
        maxima = tl.load(maxima_ptr + entries, mask=entries < NUM_SPANS * LANES, other=MINUS_INF)
        groups = entries // LANES * SPAN + entries % LANES
        mass = tl.sum((span_masses * tl.exp((span_bests - best) * scale) * MASS_UNIT).to(tl.int64))
        rule = (best, scale, min_score, top_p, top_k)
        num_bits: tl.constexpr = 16 if logits_ptr.dtype.element_ty == tl.bfloat16 else 32
        result = _draw_random(row, list_ptr, groups, maxima, mass, rule, key, num_bits)
    tl.store(results_ptr + index, result)


@triton.jit
def _draw_random(
    row: tl.tuple,
    list_ptr: tl.tensor,
    groups: tl.tensor,
    maxima: tl.tensor,
    unfiltered_mass: tl.tensor,
    rule: tl.tuple,
    key: tl.tuple,
    NUM_BITS: tl.constexpr,
) -> tl.tensor:
    token_id, floor = tl.full([], -1, tl.int32), tl.full([], MINUS_INF, tl.float32)
    if rule[4] > 0:
        # k groups reach the k-th largest maximum, so the k-th logit is no smaller.
        least = kth_largest(maxima, rule[4], 16)
        num_groups = list_groups(row, groups, (maxima >= least) & (maxima > MINUS_INF))
        token_id = draw_from_shortlist(row, num_groups, least, list_ptr, rule, key, NUM_BITS)
        if token_id < 0:
            floor = kth_logit(row, num_groups, least, rule, NUM_BITS)
    if token_id < 0:
        token_id = draw_from_whole_row(row, groups, maxima, floor, unfiltered_mass, rule, key)
    return token_id
