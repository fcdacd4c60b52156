"""Launches the kernels on torch tensors, on the current stream. Nothing here waits for the device."""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec import noise
from tpu_spec.metadata.layout import DEFAULT_CHUNK_BYTES, FIRST_STOP_COLUMN, Tables
from tpu_spec.metadata.sampling_metadata import packed_of, tables_of
from tpu_spec.triton_kernels.batch import Batch, Matrix
from tpu_spec.triton_kernels.emit import emit
from tpu_spec.triton_kernels.groups import THREADS
from tpu_spec.triton_kernels.logprobs import LogprobsOutput
from tpu_spec.triton_kernels.output import Output
from tpu_spec.triton_kernels.processed import write_processed
from tpu_spec.triton_kernels.resample import resample
from tpu_spec.triton_kernels.scratch import words_per_slot
from tpu_spec.triton_kernels.select import select
from tpu_spec.triton_kernels.summarise import summarise

# CUDA's limit on a grid's second axis.
_MAX_SLOTS_PER_LAUNCH = 65535
_SUMMARISE_OPTIONS = {"num_warps": 1}  # so that no reduction crosses warps
_SLOT_OPTIONS = {"num_warps": THREADS.value // 32, "maxnreg": 128}  # two programs share a multiprocessor


class Inputs(NamedTuple):
    """The arrays of `sample` or `verify`, which have checked their shapes, or of a bare draw."""

    logits: Any
    meta: Any = None
    positions: Any = None
    grammar_bitmask: Any = None
    stream: Any = None
    drafts: Any = None
    draft_logits: Any = None
    cu_num_logits: Any = None
    in_prefill: Any = None
    draw_params: Any = None

    @property
    def num_requests(self) -> int:
        return len(self.logits if self.positions is None else self.positions)

    @property
    def num_drafts(self) -> int:
        return 0 if self.drafts is None else self.drafts.shape[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    vocab_size: int
    logprobs_mode: str = "raw"
    max_chunk_bytes: int = DEFAULT_CHUNK_BYTES
    method: str | None = None  # None for `sample`
    gives_logits: bool = False  # for `processed_logits`


def scratch_shape(inputs: Inputs, plan: Plan) -> tuple[int, int]:
    """Returns the shape of the int32 scratch tensor: as many whole requests as fit the budget."""
    num_stops = 0 if inputs.meta is None else packed_of(inputs.meta).shape[1] - FIRST_STOP_COLUMN
    words, slots = words_per_slot(plan.vocab_size, num_stops), inputs.num_drafts + 1
    most = max(min(plan.max_chunk_bytes // (4 * words), _MAX_SLOTS_PER_LAUNCH) // slots, 1)
    return triton.cdiv(inputs.num_requests, triton.cdiv(inputs.num_requests, most)) * slots, words


def launch(inputs: Inputs, plan: Plan, results: Any, scratch: Any) -> None:
    """Fills contiguous `results`: a `SampleOutput`, a `VerifyOutput`, processed logits or bare draws."""
    batch, slots = _describe(inputs, plan, scratch), inputs.num_drafts + 1
    num_rows, num_spans = len(batch.logits.pointer), triton.cdiv(plan.vocab_size, noise.SPAN)
    output = results if plan.gives_logits or inputs.meta is None else _output(results, plan)
    ends_with_select = plan.method is None and not plan.gives_logits
    options = _SLOT_OPTIONS | {"launch_pdl": batch.LAUNCHES_OVERLAP.value}
    for first in range(0, inputs.num_requests, len(scratch) // slots):
        num_slots, shared = min(len(scratch), (inputs.num_requests - first) * slots), (batch, first, num_rows)
        summarise[(num_spans, num_slots)](*shared, **_SUMMARISE_OPTIONS)
        select[(num_slots,)](*shared, output if ends_with_select else None, **options)
        if inputs.draft_logits is not None:
            resample[(num_slots,)](*shared, **options)
        if plan.method is not None:
            emit[(num_slots,)](*shared, output, **options)
        if plan.gives_logits:
            write_processed[(num_spans, num_slots)](*shared, output)


def _can_overlap_launches() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 90


def _describe(inputs: Inputs, plan: Plan, scratch: Any) -> Batch:
    is_bare = inputs.meta is None
    return Batch(
        logits=_matrix(inputs.logits),
        vocab_size=plan.vocab_size,
        packed=None if is_bare else _matrix(_flat(packed_of(inputs.meta))),
        tables=None if is_bare else Tables(*(_matrix(_flat(table)) for table in tables_of(inputs.meta))),
        positions=_flat(inputs.positions),
        stream=_flat(inputs.stream),
        grammar=_matrix(inputs.grammar_bitmask),
        drafts=_flat(inputs.drafts) if inputs.num_drafts else None,
        draft_logits=_matrix(inputs.draft_logits),
        cu_num_logits=_flat(inputs.cu_num_logits),
        in_prefill=_flat(inputs.in_prefill),
        draw_params=_matrix(inputs.draw_params),
        scratch=_matrix(scratch),
        METHOD=plan.method and tl.constexpr(plan.method),
        NUM_DRAFTS=tl.constexpr(inputs.num_drafts),
        PROCESSED_LOGPROBS=tl.constexpr(plan.logprobs_mode == "processed"),
        GIVES_LOGITS=tl.constexpr(plan.gives_logits),
        LAUNCHES_OVERLAP=tl.constexpr(_can_overlap_launches()),
        PADDED_SPANS=tl.constexpr(max(triton.next_power_of_2(triton.cdiv(plan.vocab_size, noise.SPAN)), 64)),
    )


def _output(results: Any, plan: Plan) -> Output:
    logprobs = LogprobsOutput._make([*results.logprobs, results.logprobs.top_logprobs.shape[-1]])
    counts = (results.num_sampled, results.num_rejected) if plan.method else (None, None)
    return Output(results.token_ids, results.status, logprobs, *counts)


def _flat(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()


def _matrix(tensor: Any) -> Any:
    if tensor is None:
        return None
    rows = (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).flatten(0, -2)
    # The stride of a single row is arbitrary, and for the metadata's tables it stands for their width.
    return Matrix(rows, rows.stride(0) if len(rows) > 1 else rows.shape[1])
