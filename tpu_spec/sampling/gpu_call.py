"""Hands a whole call of `sample` or `verify` to the Triton kernels, where they are the back end."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import call
from tpu_spec.backends import choice
from tpu_spec.sampling.described_rows import Options
from tpu_spec.sampling.sharded.placement import Placement, all_rows

Results = TypeVar("Results")


def or_triton(
    in_jax: Callable[..., Results],
    empty_results: Callable[[int], Results],  # for this many requests
    options: Options,
    placement: Placement | None,
    method: str | None = None,
) -> Callable[..., Results]:
    """Returns `in_jax` or its equal, which takes the fields of `call.Call` as keywords."""
    if placement and placement.vocab_axes:
        return in_jax

    def in_triton(arrays: dict[str, Any]) -> Results:
        from tpu_spec.triton_kernels import jax_call  # optional

        fixed = call.Options(
            vocab_size=options.vocab_size,
            logprobs_mode=options.logprobs_mode,
            max_chunk_bytes=options.max_chunk_bytes,
            method=method,
        )
        num_requests = len(arrays["positions"])
        if "stream" in arrays:
            arrays = arrays | {"stream": jnp.broadcast_to(arrays["stream"], num_requests)}
        shapes = jax.eval_shape(lambda: empty_results(num_requests))
        return all_rows(placement, jax_call.call(call.Call(**arrays), fixed, shapes))

    def run(**arrays: Any) -> Results:
        if not choice.uses_triton(options.implementation, arrays["logits"].dtype, options.vocab_size):
            return in_jax(**arrays)
        if placement and placement.batch_axes and arrays.get("cu_num_logits") is not None:
            return in_jax(**arrays)  # a request's rows may lie on several chips, so Triton only draws
        if options.implementation == "triton":
            return in_triton(arrays)
        return lax.platform_dependent(arrays, cuda=in_triton, default=lambda arrays: in_jax(**arrays))

    return run
