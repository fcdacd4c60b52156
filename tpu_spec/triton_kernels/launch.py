"""Lists the launches that make up a call. It reads shapes only: `jax_call` and `torch_call` run the list."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

from tpu_spec.core import noise
from tpu_spec.core.call import Call, Options
from tpu_spec.metadata.layout import FIRST_STOP_COLUMN, Tables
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

ALIGNMENT = 16
# CUDA's limit on a grid's second axis.
_MAX_SLOTS_PER_LAUNCH = 65535
# A batch of up to this many spans is small: one warp for each would leave most of the card idle.
_FEW_SPANS = 1280
# By whether the batch is small. In a large one no reduction crosses warps, and twelve share a multiprocessor.
_SPAN_OPTIONS = {True: {"num_warps": 8, "maxnreg": 64}, False: {"num_warps": 1, "maxnreg": 168}}
_SLOT_OPTIONS = {"num_warps": THREADS.value // 32, "maxnreg": 128}  # two programs share a multiprocessor


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Stands for an array whose rows are contiguous and evenly spaced."""

    number: int  # its place among the leaves of (call, scratch, results)
    shape: tuple[int, ...]
    dtype: str
    row_stride: int
    is_aligned: bool  # to `ALIGNMENT` bytes


class Aligned(int):
    """A multiple of `ALIGNMENT` that the compiler is told of, so that it can use wide loads."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # nested tuples of `Buffer`s, integers and constants
    options: dict[str, Any]
    twin: Any = None  # the launch for a batch of the other size, which is compiled with this one


def as_buffers(arrays: Any) -> Any:
    """Describes a pytree of JAX arrays, torch tensors or shapes."""
    numbers = itertools.count()
    return jax.tree.map(lambda array: _buffer(next(numbers), array), arrays)


def launches(call: Call, written: tuple[Buffer, Any], options: Options, target: Any) -> list[Launch]:
    """Returns the launches that fill scratch memory and a `SampleOutput`, `VerifyOutput` or processed logits.

    Every array is a `Buffer`. The `GPUTarget` is None for Triton's interpreter.
    """
    scratch, results = written
    masks = results.sampling_mask if options.return_sampling_mask else None
    overlap = target is not None and target.backend == "cuda" and target.arch >= 90
    if options.method == "coupled" or not call.num_drafts:
        call = call._replace(draft_logits=None)
    batch, slots = _batch(call, scratch, masks, options, overlap), call.num_drafts + 1
    num_requests, num_spans = call.positions.shape[0], triton.cdiv(options.vocab_size, noise.SPAN)
    output = results if options.gives_logits else _output(results, options)
    ends_with_select = options.method is None and not options.gives_logits
    overlapping, listed = {"launch_pdl": overlap}, []
    per_slot = _SLOT_OPTIONS | overlapping
    for first in range(0, num_requests, scratch.shape[0] // slots):
        num_slots = min(scratch.shape[0], (num_requests - first) * slots)
        shared, each_slot = (batch, first, math.prod(call.logits.shape[:-1])), (num_slots, 1, 1)
        each_span, is_small = (num_spans, num_slots, 1), num_slots * num_spans <= _FEW_SPANS
        own, twin = (
            Launch(summarise, each_span, (*shared, tl.constexpr(x)), _SPAN_OPTIONS[x] | overlapping)
            for x in (is_small, not is_small)
        )
        listed.append(own._replace(twin=twin))
        listed.append(Launch(select, each_slot, (*shared, output if ends_with_select else None), per_slot))
        if call.draft_logits is not None:
            listed.append(Launch(resample, each_slot, shared, per_slot))
        if options.method is not None:
            listed.append(Launch(emit, each_slot, (*shared, output), per_slot))
        if options.gives_logits:
            listed.append(Launch(write_processed, each_span, (*shared, output), {}))
    return listed


def is_constant(argument: Any) -> bool:
    return argument is None or isinstance(argument, tl.constexpr)


def parameters(launch: Launch) -> list[Buffer | int]:
    """Returns what the compiled kernel takes, in order."""
    return [leaf for leaf in jax.tree.leaves(launch.arguments) if not is_constant(leaf)]


def scratch_shape(call: Call, options: Options) -> jax.ShapeDtypeStruct:
    """Has room for as many whole requests as fit the budget."""
    num_requests, slots = call.positions.shape[0], call.num_drafts + 1
    words = words_per_slot(options.vocab_size, packed_of(call.meta).shape[1] - FIRST_STOP_COLUMN)
    most = max(min(options.max_chunk_bytes // (4 * words), _MAX_SLOTS_PER_LAUNCH) // slots, 1)
    num_launches = triton.cdiv(num_requests, most)
    return jax.ShapeDtypeStruct((triton.cdiv(num_requests, num_launches) * slots, words), "int32")


def _buffer(number: int, array: Any) -> Buffer:
    shape, dtype = tuple(array.shape), str(array.dtype).removeprefix("torch.")
    if not hasattr(array, "data_ptr"):  # JAX's arrays and new tensors are contiguous and aligned
        return Buffer(number, shape, dtype, shape[-1], True)
    # A single row's stride is arbitrary, and for the metadata's tables it stands for their width.
    stride = shape[-1] if array.is_contiguous() else array.flatten(0, -2).stride(0)
    return Buffer(number, shape, dtype, stride, array.data_ptr() % ALIGNMENT == 0)


def _batch(call: Call, scratch: Buffer, masks: Buffer | None, options: Options, overlap: bool) -> Batch:
    # Only rows of logits and of scratch memory gain from alignment. Leaving it out elsewhere saves compiles.
    logits, draft_logits, scratch_rows = map(_wide_matrix, (call.logits, call.draft_logits, scratch))
    narrow: tuple[Any, ...] = (call.grammar_bitmask, packed_of(call.meta), *tables_of(call.meta))
    grammar, packed, *tables = map(_matrix, narrow)
    return Batch(
        logits=logits,
        vocab_size=_marked(options.vocab_size),
        packed=packed,
        tables=Tables(*tables),
        positions=_narrow(call.positions),
        streams=_narrow(call.stream or call.positions),
        has_streams=int(call.stream is not None),
        grammar=grammar,
        drafts=_narrow(call.drafts) if call.num_drafts else None,
        draft_logits=draft_logits,
        cu_num_logits=_narrow(call.cu_num_logits),
        in_prefill=_narrow(call.in_prefill),
        scratch=scratch_rows,
        masks=_matrix(masks),
        METHOD=options.method and tl.constexpr(options.method),
        NUM_DRAFTS=tl.constexpr(call.num_drafts),
        PROCESSED_LOGPROBS=tl.constexpr(options.logprobs_are_processed or options.gives_logits),
        LOGITS_FOR_LOGPROBS=tl.constexpr(options.logprobs_are_logits),
        GREEDY_LOGPROBS_KEEP_ALL=tl.constexpr(options.greedy_logprobs_keep_all),
        GIVES_LOGITS=tl.constexpr(options.gives_logits),
        PADDED_SPANS=tl.constexpr(
            max(triton.next_power_of_2(triton.cdiv(options.vocab_size, noise.SPAN)), 64)
        ),
        LAUNCHES_OVERLAP=tl.constexpr(overlap),
    )


def _output(results: Any, options: Options) -> Output:
    logprobs = LogprobsOutput._make(
        [*jax.tree.leaves(results.logprobs), results.logprobs.top_logprobs.shape[-1]]
    )
    counts = (results.num_sampled, results.num_rejected) if options.method else (None, None)
    return Output(results.token_ids, results.status, logprobs, *counts)


def _marked(size: int) -> int:
    return size if size % ALIGNMENT else Aligned(size)


def _narrow(buffer: Buffer | None) -> Any:
    return buffer and dataclasses.replace(buffer, is_aligned=False)


def _matrix(buffer: Buffer | None) -> Any:
    return buffer and Matrix(_narrow(buffer), buffer.row_stride)


def _wide_matrix(buffer: Buffer | None) -> Any:
    return buffer and Matrix(buffer, _marked(buffer.row_stride))
