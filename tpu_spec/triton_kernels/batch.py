"""The kernels' arguments, and what a program reads from them about its own slot."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.metadata import layout
from tpu_spec.metadata.draw_params import TOP_P_ROUNDING
from tpu_spec.metadata.params import FLOAT32_TINY
from tpu_spec.triton_kernels.noise import mix, private_key, row_key
from tpu_spec.triton_kernels.ranking import MINUS_INF, Rule

FIRST_STOP_COLUMN = tl.constexpr(layout.FIRST_STOP_COLUMN)
_TINY = tl.constexpr(FLOAT32_TINY)
_TOP_P_ROUNDING = tl.constexpr(TOP_P_ROUNDING)


class Matrix(NamedTuple):
    """Rows that are contiguous, `stride` elements apart."""

    pointer: Any
    stride: Any


class Batch(NamedTuple):
    """An argument that the call does not have is None. Fields in capitals are known when compiling."""

    logits: Matrix  # [R, >=V]
    vocab_size: Any
    packed: Any  # a `Matrix`, i32[B, columns]: the settings and stop tokens
    tables: Any  # `Tables` of a `Matrix` each
    positions: Any  # i32[B]
    streams: Any  # i32[B]
    has_streams: Any  # if 0, every stream is 0
    grammar: Any  # a `Matrix`, i32[R, >=V / 32]
    drafts: Any  # i32[B, K]
    draft_logits: Any  # a `Matrix`, [B * K, >=V]
    cu_num_logits: Any  # i32[B + 1]
    in_prefill: Any  # bool[B]
    scratch: Matrix  # i32[slots of one launch, words]. Like the results, it must come after every input
    masks: Any  # a `Matrix`, i32[B * (K + 1), capacity]: the sampling masks, which two launches write
    METHOD: Any  # None for `sample`
    NUM_DRAFTS: Any
    PROCESSED_LOGPROBS: Any
    LOGITS_FOR_LOGPROBS: Any
    GREEDY_LOGPROBS_KEEP_ALL: Any
    GIVES_LOGITS: Any  # for `processed_logits`
    PADDED_SPANS: Any
    LAUNCHES_OVERLAP: Any  # from Hopper on, a launch reads its settings while the one before it ends


class Slot(NamedTuple):
    request: Any  # i64
    offset: Any  # how many of the request's drafts come before this row
    row: Any  # i64: its row of logits
    settings: Any  # a pointer to the request's row of `packed`
    scratch: Any  # a pointer to its row of scratch memory
    num_drafts: Any  # the request's real drafts
    is_live: Any  # the request emits something
    is_misshapen: Any
    is_active: Any  # the row can be reached, so it is drawn from


@triton.constexpr_function
def column(name: str) -> int:
    return layout.COLUMN[name]


@triton.jit
def let_next_launch_start(batch: Batch) -> None:
    if batch.LAUNCHES_OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last_launch(batch: Batch) -> None:
    """Must come before any use of scratch memory, and in the first launch before any load at all."""
    if batch.LAUNCHES_OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def setting(slot: Slot, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(slot.settings + column(NAME))


@triton.jit
def float_setting(slot: Slot, NAME: tl.constexpr) -> tl.tensor:
    return setting(slot, NAME).to(tl.float32, bitcast=True)


@triton.jit
def row_of(matrix: Matrix, index: tl.tensor) -> tl.tensor:
    return matrix.pointer + index * matrix.stride


@triton.jit
def locate(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, index: tl.tensor) -> Slot:
    """Describes the slot that is number `index` of this launch."""
    request = (first_request + index // (batch.NUM_DRAFTS + 1)).to(tl.int64)
    offset = index % (batch.NUM_DRAFTS + 1)
    first_row, end_row = request * (batch.NUM_DRAFTS + 1), (request + 1) * (batch.NUM_DRAFTS + 1)
    if batch.cu_num_logits is not None:
        first_row = tl.load(batch.cu_num_logits + request).to(tl.int64)
        end_row = tl.load(batch.cu_num_logits + request + 1).to(tl.int64)
    count = end_row - first_row
    is_misshapen = (count < 0) | (count > batch.NUM_DRAFTS + 1) | (first_row < 0) | (end_row > num_rows)
    settings = row_of(batch.packed, request)
    is_live = count != 0
    if batch.METHOD is not None:
        is_live &= tl.load(settings + column("is_request")) != 0
    if batch.in_prefill is not None:
        is_live &= tl.load(batch.in_prefill + request) == 0
    num_drafts = tl.zeros([], tl.int32)
    for place in tl.static_range(batch.NUM_DRAFTS):
        is_draft = (tl.load(batch.drafts + request * batch.NUM_DRAFTS + place) >= 0) & (count > place + 1)
        num_drafts += ((num_drafts == place) & is_draft).to(tl.int32)
    is_active = is_live & ~is_misshapen & (offset <= num_drafts)
    scratch = row_of(batch.scratch, index.to(tl.int64))
    return Slot(
        request, offset, first_row + offset, settings, scratch, num_drafts, is_live, is_misshapen, is_active
    )


@triton.jit
def output_index(batch: Batch, slot: Slot) -> tl.tensor:
    return slot.request * (batch.NUM_DRAFTS + 1) + slot.offset


@triton.jit
def drafts_at(batch: Batch, slot: Slot, places: tl.tensor) -> tl.tensor:
    """Returns the request's drafts at these places, or -1."""
    drafts = places * 0 - 1
    if batch.NUM_DRAFTS > 0:
        is_draft = (places >= 0) & (places < slot.num_drafts)
        drafts = tl.load(batch.drafts + slot.request * batch.NUM_DRAFTS + places, is_draft, -1).to(tl.int32)
    return drafts


@triton.jit
def rule_of(batch: Batch, slot: Slot, best: tl.tensor) -> Rule:
    """As `DrawParams.of`."""
    temperature, top_p = float_setting(slot, "temperature"), float_setting(slot, "top_p")
    min_p, top_k = float_setting(slot, "min_p"), setting(slot, "top_k")
    is_random = temperature > 0
    return Rule(
        best,
        tl.where(is_random, tl.maximum(tl.div_rn(1.0, temperature), _TINY), 0.0),
        tl.where(min_p >= _TINY, tl.minimum(tl.log(min_p), 0.0), MINUS_INF),
        tl.where(is_random & (top_p < 1), top_p * _TOP_P_ROUNDING, 1.0),
        tl.where(is_random & (top_k < batch.vocab_size), tl.maximum(top_k, 0), 0),
    )


@triton.jit
def key_of(batch: Batch, slot: Slot) -> tl.tuple:
    seed = (setting(slot, "seed_low"), setting(slot, "seed_high"))
    first_position = tl.load(batch.positions + slot.request).to(tl.int32)
    stream = tl.load(batch.streams + slot.request, batch.has_streams != 0, 0).to(tl.int32).to(tl.uint32)
    if batch.METHOD is None or batch.METHOD == "coupled":
        key = row_key(seed, stream, first_position + slot.offset)
    else:
        key = private_key(seed, first_position.to(tl.uint32) ^ mix(stream), first_position + slot.offset)
    return key


@triton.jit
def is_ratio_tested(batch: Batch, slot: Slot) -> tl.tensor:
    has_draft = tl.full([], False, tl.int1)
    if batch.draft_logits is not None:
        has_draft = (slot.offset < slot.num_drafts) & (float_setting(slot, "temperature") > 0)
    return has_draft


@triton.jit
def needs_edge(batch: Batch, slot: Slot) -> tl.tensor:
    """Whether the whole kept set is needed, which for a draw alone it is not."""
    is_needed = is_ratio_tested(batch, slot) | (batch.GIVES_LOGITS or batch.masks is not None)
    if batch.PROCESSED_LOGPROBS:
        is_needed |= setting(slot, "num_logprobs") >= 0
    return is_needed
