"""The back end for CUDA. Its kernels take a whole call."""

import dataclasses
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer, Logprobs, SampleOutput, VerifyOutput, empty_mask
from tpu_spec.sampler.backends.interface import BASE_PARAMETERS, Backend


def why_unavailable() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs triton"
    from tpu_spec.triton_kernels import jax_call  # optional

    return jax_call.why_unavailable()


def _run(call: Call, options: Options) -> Answer:
    from tpu_spec.triton_kernels import jax_call

    def empty() -> SampleOutput | VerifyOutput:
        zeros, capacity = jnp.zeros(call.num_requests, jnp.int32), call.mask_capacity(options)
        shape, width = zeros.shape, call.meta.capacities.max_logprobs
        if options.method is None:
            return SampleOutput(zeros, zeros, Logprobs.empty(shape, width), empty_mask(shape, capacity))
        return VerifyOutput.empty(shape, call.num_drafts, width, capacity)

    kept = None
    if options.keeps_logits:
        shape: Any = jax.ShapeDtypeStruct((call.num_requests, options.vocab_size), jnp.float32)
        as_logits = dataclasses.replace(options, gives_logits=True, logprobs_mode="processed")
        kept = jax_call.call(call, as_logits, shape)
        kept *= jnp.where(call.meta.temperature > 0, call.meta.temperature, 1.0)[:, None]
    output = jax_call.call(call, options, jax.eval_shape(empty))
    return Answer(output, jnp.zeros(call.num_requests, jnp.int32), kept)  # its kernels finish every row


BACKEND = Backend(
    name="triton",
    parameters=BASE_PARAMETERS
    | {"allowed_token_ids", "bad_words_token_ids", "min_tokens"}
    | {"thinking_token_budget", "trace_decode_token_ids"},
    run=_run,
)
