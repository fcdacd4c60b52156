"""Lowers a call for an H100, which needs no GPU. It must run outside Triton's interpreter."""

import sys

import jax
import jax.numpy as jnp
from triton.backends.compiler import GPUTarget

from tpu_spec import Capacities
from tpu_spec.call import Call, Options
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.results import SampleOutput, VerifyOutput
from tpu_spec.triton_kernels import jax_call

ROWS, DRAFTS = 4, 4


def describe(name, dtype, vocab_size):
    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    def logits(*leading):
        return jax.ShapeDtypeStruct((*leading, vocab_size), dtype)

    meta = metadata_shape(ROWS, vocab_size, Capacities())
    call = Call(logits(ROWS), meta, integers(ROWS))
    results = jax.eval_shape(lambda: VerifyOutput.empty((ROWS,), DRAFTS, meta))
    if name == "sample":
        logprobs = jax.tree.map(lambda x: x.update(shape=(ROWS, *x.shape[2:])), results.logprobs)
        return call, Options(vocab_size=vocab_size), SampleOutput(integers(ROWS), integers(ROWS), logprobs)
    if name == "processed":
        return call, Options(vocab_size=vocab_size, gives_logits=True), logits(ROWS).update(dtype="float32")
    call = call._replace(drafts=integers(ROWS, DRAFTS), draft_logits=logits(ROWS, DRAFTS))
    if name != "everything":
        return (
            call._replace(logits=logits(ROWS, DRAFTS + 1)),
            Options(vocab_size=vocab_size, method=name),
            results,
        )
    call = call._replace(
        logits=logits(ROWS * (DRAFTS + 1)),
        grammar_bitmask=integers(ROWS * (DRAFTS + 1), -(-vocab_size // 32)),
        stream=integers(ROWS),
        cu_num_logits=integers(ROWS + 1),
        in_prefill=jax.ShapeDtypeStruct((ROWS,), bool),
    )
    options = Options(
        vocab_size=vocab_size, method="block", logprobs_mode="processed", max_chunk_bytes=1 << 20
    )
    return call, options, results


if __name__ == "__main__":
    jax_call._target = lambda: GPUTarget("cuda", 90, 32)
    call, options, results = describe(sys.argv[1], jnp.dtype(sys.argv[2]), int(sys.argv[3]))
    traced = jax.jit(lambda call: jax_call.call(call, options, results)).trace(call)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "triton_kernel_call_ffi" in program
    assert "callback" not in program
    assert "torch" not in sys.modules
