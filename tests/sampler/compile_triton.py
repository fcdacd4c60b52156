"""Lowers a public call for an H100, which needs no GPU. It must run outside Triton's interpreter."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
from triton.backends.compiler import GPUTarget

from tpu_spec import Capacities, sample, verify
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.sampler.backends import choice, probe
from tpu_spec.triton_kernels import compiler, jax_call

ROWS, DRAFTS = 4, 4


def trace(name, dtype, vocab_size):
    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    def logits(*leading):
        return jax.ShapeDtypeStruct((*leading, vocab_size), dtype)

    requests = metadata_shape(ROWS, vocab_size, Capacities()), integers(ROWS)
    if name == "sample":
        return jax.jit(sample).trace(logits(ROWS), *requests)
    options = {
        "logprobs_mode": "processed_logprobs",
        "return_sampling_mask": True,
        "max_chunk_bytes": 1 << 20,
    }
    everything = functools.partial(verify, method="block", **options)
    return jax.jit(everything).trace(
        logits(ROWS * (DRAFTS + 1)),
        integers(ROWS, DRAFTS),
        *requests,
        draft_logits=logits(ROWS, DRAFTS),
        grammar_bitmask=integers(ROWS * (DRAFTS + 1), -(-vocab_size // 32)),
        stream=integers(ROWS),
        cu_num_logits=integers(ROWS + 1),
        in_prefill=jax.ShapeDtypeStruct((ROWS,), bool),
    )


def has_conditional_reduction(kernel):
    """ptxas 12.8 to 13.0 can put a warp's reduction under another condition than its branch has."""
    return re.search(r"@!?P\d +REDUX", kernel.asm["sass"]) is not None


if __name__ == "__main__":
    kernels, compile_kernel = [], compiler._compile
    compiler._compile = lambda *variant: kernels.append(kernel := compile_kernel(*variant)) or kernel
    # What the device itself would answer.
    jax_call._target = lambda: GPUTarget("cuda", 90, 32)
    choice.kernel_of_device = lambda: "triton"
    probe.passes = lambda *_: True

    traced = trace(sys.argv[1], jnp.dtype(sys.argv[2]), int(sys.argv[3]))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "triton_kernel_call_ffi" in program
    assert "callback" not in program
    assert "stablehlo.while" not in program  # the other platforms' back ends are left out
    assert "torch" not in sys.modules
    assert kernels
    assert not any(map(has_conditional_reduction, kernels))
    # The host goes through every descriptor at each call. With PTX and debugging tables, one is 700 kB.
    assert not any(b".nv_debug_ptx_txt" in kernel.asm["cubin"] for kernel in kernels)
