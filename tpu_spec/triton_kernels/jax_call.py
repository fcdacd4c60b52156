"""Launches the Triton kernels from inside a JAX program, on XLA's own buffers and stream."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
import triton
from jax.experimental.buffer_callback import buffer_callback

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.triton_kernels.launch import Inputs, Plan, launch, scratch_shape

Results = TypeVar("Results")


def why_unavailable() -> str | None:
    """Returns None on a CUDA device, and on a CPU under Triton's own TRITON_INTERPRET=1."""
    if jax.default_backend() == "gpu":
        return None if torch.cuda.is_available() else "needs a CUDA build of torch"
    return None if triton.knobs.runtime.interpret else "needs a CUDA device, and JAX finds none"


@functools.partial(jax.jit, static_argnames="vocab_size")
def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:  # [R, >=V] -> i32[R]
    results: Any = jax.ShapeDtypeStruct((len(logits),), jnp.int32)
    return call(Inputs(logits, draw_params=params.table()), Plan(vocab_size=vocab_size), results)


def call(inputs: Inputs, plan: Plan, results: Results) -> Results:
    """Returns what `launch` writes. `results` holds its shapes."""

    def run(context: Any, *buffers: Any) -> None:
        (results, scratch), inputs = jax.tree.map(torch.from_dlpack, buffers)
        with _placed_like(scratch, context):
            launch(inputs, plan, results, scratch)

    scratch = jax.ShapeDtypeStruct(scratch_shape(inputs, plan), jnp.int32)
    return buffer_callback(run, (results, scratch))(inputs)[0]


@contextlib.contextmanager
def _placed_like(tensor: Any, context: Any) -> Iterator[None]:
    if tensor.is_cuda:
        stream = torch.cuda.ExternalStream(context.stream, device=tensor.device)
        with torch.cuda.device(tensor.device), torch.cuda.stream(stream):
            yield
    else:
        with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
            yield
