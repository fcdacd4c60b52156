"""`processed_logits`, one program per span, after `select` has noted each row's edge."""

import triton
import triton.language as tl

from tpu_spec.metadata import draw_params
from tpu_spec.triton_kernels.batch import Batch, float_setting, locate, rule_of
from tpu_spec.triton_kernels.draw import noted_edge
from tpu_spec.triton_kernels.noise import SPAN
from tpu_spec.triton_kernels.ranking import INF, LOWEST, MINUS_INF, is_kept
from tpu_spec.triton_kernels.row import drawn_row, load_tokens

_LARGEST_UNSHIFTED = tl.constexpr(draw_params.LARGEST_UNSHIFTED)


@triton.jit
def write_processed(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, output: tl.tensor) -> None:
    slot = locate(batch, first_request, num_rows, tl.program_id(1))
    row, ids = drawn_row(batch, slot), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    logits, rule = load_tokens(row, ids), rule_of(batch, slot, tl.load(row.scratch.notes.best))
    is_shown = is_kept(logits, ids, noted_edge(row), rule) & (tl.load(row.scratch.notes.result) >= 0)
    temperature = tl.where(rule.scale > 0, float_setting(slot, "temperature"), 1.0)
    scores = tl.where(rule.best < INF, tl.maximum((logits - rule.best) * rule.scale, LOWEST), 0.0)
    processed = tl.where(tl.abs(rule.best / temperature) <= _LARGEST_UNSHIFTED, logits / temperature, scores)
    processed = tl.where(is_shown, processed, MINUS_INF)
    tl.store(output + slot.row * row.vocab_size + ids, processed, ids < row.vocab_size)
