"""Runs a call on torch CUDA tensors in Triton, on the current stream, so that a CUDA graph can capture it.

JAX runs nothing here. It traces each shape of call once, which checks the arguments and shapes the results.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from tpu_spec.core.call import DEFAULT_CHUNK_BYTES, Call, Options
from tpu_spec.core.results import GatheredDrafts
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    capacity_sizes_of,
    packed_of,
    tables_of,
)
from tpu_spec.sampler import api
from tpu_spec.sampler.arguments import check_meta, parse_word
from tpu_spec.sampler.backends import probe
from tpu_spec.torch import tensors
from tpu_spec.torch.shapes import ShapedCall
from tpu_spec.triton_kernels import history
from tpu_spec.triton_kernels.launch import ALIGNMENT
from tpu_spec.triton_kernels.torch_call import Launcher, in_rows

_HAS_ROWS = [name in ("logits", "grammar_bitmask", "draft_logits") for name in Call._fields]
_SETTINGS = ("method", "logprobs_mode", "return_sampling_mask", "max_chunk_bytes", "implementation")
_MOST_LAUNCHERS = 4096
_launchers: dict[tuple[Any, ...], Launcher] = {}


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    first = next(iter(arguments.values()))
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(first):
            return call(function, arguments)
    if arguments.get("count_fallbacks"):  # the kernels finish every row
        output = _draw(function, first, arguments | {"count_fallbacks": False})
        return output, torch.zeros_like(output.status)
    if "meta" in arguments:
        return _draw(function, first, arguments)
    _result_shapes(ShapedCall.of(function, arguments)[0])
    return (_gather_drafts if "input_ids" in arguments else history.append_tokens)(**arguments)


def _draw(function: Callable[..., Any], logits: torch.Tensor, arguments: dict[str, Any]) -> Any:
    """Runs `sample`, `verify` or `processed_logits`. Each microsecond here is one of the call."""
    meta, get = arguments["meta"], arguments.get
    num_requests, stream = check_meta(meta), get("stream", 0)
    if type(stream) is int:
        stream = _same_for_all(parse_word("stream", stream), num_requests, logits) if stream else None
    drafts, draft_logits, grammar = get("draft_token_ids"), get("draft_logits"), get("grammar_bitmask")
    if (positions := get("positions")) is None:
        positions = tensors.column(packed_of(meta), "position")
    elif type(positions) is int:
        positions = _same_for_all(parse_word("positions", positions), num_requests, logits)
    # In the order of `Call`. The metadata's layout follows from its sizes.
    given = [logits, None, positions, grammar, stream, drafts, draft_logits]
    given += get("cu_num_logits"), get("in_prefill")
    key = [*given, function, logits.device, num_requests, meta.vocab_size, capacity_sizes_of(meta)]
    key += map(get, _SETTINGS)
    arrays = []
    for index, value in enumerate(given):
        if value is not None and isinstance(value, torch.Tensor):  # the second test is slow to fail
            given[index] = tensor = in_rows(value) if _HAS_ROWS[index] else value.contiguous()
            key[index] = tensor.shape, tensor.dtype, tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0
            arrays.append(tensor)

    if (launcher := _launchers.get(tuple(key))) is None:
        if len(_launchers) >= _MOST_LAUNCHERS:
            _launchers.clear()
        launcher = _checked_launcher(function, arguments, Call(*given)._replace(meta=meta))
        _launchers[tuple(key)] = launcher
    arrays[1:1] = map(torch.Tensor.contiguous, (packed_of(meta), *tables_of(meta)))
    return launcher(arrays)


def _same_for_all(value: Any, num_requests: int, logits: torch.Tensor) -> torch.Tensor:
    return logits.new_full((num_requests,), int(value), dtype=torch.int32)


def _checked_launcher(function: Callable[..., Any], arguments: dict[str, Any], call: Call) -> Launcher:
    if (implementation := arguments.get("implementation")) not in (None, "triton"):
        raise ValueError(f"{implementation=} cannot run on torch CUDA tensors. Use None or 'triton'.")
    # JAX would put a number on its own device.
    numbers = {name: call.positions for name in ("positions", "stream") if type(arguments.get(name)) is int}
    result_shapes = _result_shapes(ShapedCall.of(function, arguments | numbers)[0])
    options = Options(
        vocab_size=call.meta.vocab_size or call.logits.shape[-1],
        logprobs_mode=arguments.get("logprobs_mode", "processed"),
        max_chunk_bytes=int(arguments.get("max_chunk_bytes", DEFAULT_CHUNK_BYTES)),
        method=arguments.get("method"),
        gives_logits="positions" not in arguments,
        return_sampling_mask=bool(arguments.get("return_sampling_mask")),
    )
    # The probe waits for the device, which would end a graph's capture.
    is_capturing = call.logits.is_cuda and torch.cuda.is_current_stream_capturing()
    if implementation is None and not options.gives_logits and not is_capturing:
        _probe(call.logits.dtype, options.vocab_size, call.logits.device)
    return Launcher(
        call._replace(meta=jax.tree.map(torch.Tensor.contiguous, call.meta)), options, result_shapes
    )


@functools.lru_cache(maxsize=1024)
def _result_shapes(shaped: ShapedCall) -> Any:
    return jax.eval_shape(functools.partial(shaped.apply, implementation="xla"), *shaped.shapes)


@functools.cache
def _probe(dtype: torch.dtype, vocab_size: int, device: torch.device) -> None:
    """Raises unless the kernels draw the reference's tokens. CUDA tensors have no other back end."""
    logits, requests, positions, expected = probe.known_case(
        jnp.dtype(str(dtype).removeprefix("torch.")), vocab_size
    )
    arguments = {
        "logits": tensors.from_numpy(logits.astype("float32"), device).to(dtype),
        "meta": TPUSupportedSamplingMetadata.from_params(**requests, device=device),
        "positions": tensors.to_device("positions", positions, device),
        "implementation": "triton",
        "logprobs_mode": "raw",
    }
    drawn = call(api.sample, arguments).token_ids.tolist()
    if drawn != list(expected):
        raise RuntimeError(
            f"The Triton kernels failed their trial on {vocab_size} {dtype} logits: they drew {drawn} in"
            f" place of {list(map(int, expected))}. Please report this, with the output of `tpu-spec check`."
            " Until then, sample from CPU tensors."
        )


def _gather_drafts(
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    logits_indices: torch.Tensor,
    cu_num_logits: torch.Tensor,
    prefill_lens: torch.Tensor,
    num_speculative_tokens: int,
) -> GatheredDrafts:
    rows = cu_num_logits[:-1, None] + torch.arange(num_speculative_tokens + 1, device=input_ids.device)
    tokens = logits_indices[rows.clamp(0, len(logits_indices) - 1)].clamp(0, len(input_ids) - 1)
    first_position = positions[tokens[:, 0]].int()
    is_draft = (rows[:, 1:] < cu_num_logits[1:, None]) & (first_position >= prefill_lens)[:, None]
    drafts = torch.where(is_draft, input_ids[tokens[:, 1:]], -1)
    return GatheredDrafts(drafts, first_position + 1, first_position + 1 < prefill_lens)
