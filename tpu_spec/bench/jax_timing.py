"""Times samplers on JAX's default device, inside a compiled loop, so that no dispatch is counted."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.api import sample, verify
from tpu_spec.bench.sampler_tasks import FLOOR, OURS, SORTING, Task
from tpu_spec.bench.sorting import sample_by_sorting
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

_SECONDS_PER_REPEAT, _MOST_CALLS, _REPEATS = 0.05, 1000, 5


def device_name() -> str:
    return jax.local_devices()[0].device_kind


def contenders(task: Task, implementation: str | None) -> dict[str, Callable[[], float]]:
    """Returns, for each sampler that can run the task, a function that gives its seconds per call."""
    logits, drafts, draft_logits = jax.device_put((task.logits, task.drafts, task.draft_logits))
    meta = TPUSupportedSamplingMetadata.from_params(**task.requests)
    ours = _ours(None if task.drafts is None else task.case, implementation)
    calls: dict[str, tuple[Any, ...]] = {
        OURS: (ours, logits, meta, drafts, draft_logits),
        FLOOR: (_read, logits),
    }
    if task.has_rivals:
        columns = jax.device_put([task.column(name) for name in ("temperature", "top_k", "top_p", "min_p")])
        calls[SORTING] = (_sorting, logits, *columns)
        # Off a TPU, importing that package asks a cloud metadata server.
        if jax.default_backend() == "tpu" and importlib.util.find_spec("tpu_inference"):
            calls["tpu-inference"] = (_tpu_inference, logits, *columns[:3])
    return {name: functools.partial(_seconds_per_call, *call) for name, call in calls.items()}


@functools.cache
def _ours(method: str | None, implementation: str | None) -> Callable[..., Any]:
    def run(step: jax.Array, logits: jax.Array, meta: Any, drafts: Any, draft_logits: Any) -> Any:
        positions = jnp.full(len(logits), step * 8)
        if method is None:
            return sample(logits, meta, positions, implementation=implementation)
        options: dict[str, Any] = {"draft_logits": draft_logits, "method": method}
        return verify(logits, drafts, meta, positions, implementation=implementation, **options)

    return run


def _read(step: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.maximum(logits, step.astype(logits.dtype)).max(axis=-1)


def _sorting(step: jax.Array, *arguments: jax.Array) -> jax.Array:
    return sample_by_sorting(*arguments, jax.random.key(step))


def _tpu_inference(
    step: jax.Array, logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array
) -> jax.Array:
    peer = importlib.import_module("tpu_inference.layers.jax.sample.sampling")
    mesh = jax.sharding.Mesh(np.array([jax.local_devices()[:1]]), ("data", "model"))
    meta = peer.TPUSupportedSamplingMetadata(
        temperature=jnp.where(temperature > 0, temperature, -1), top_k=top_k, top_p=top_p, do_sampling=True
    )
    return peer.sample.__wrapped__(
        jax.random.key(step), mesh, logits, meta, allow_distributed_sampling=False
    )[0]


@functools.partial(jax.jit, static_argnums=0)
def _repeat(function: Callable[..., Any], count: jax.Array, *arguments: Any) -> Any:
    def call(step: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        # The barrier keeps the compiler from moving any of the work out of the loop.
        arguments, _ = lax.optimization_barrier(state)
        return arguments, function(step, *arguments)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, count, *arguments))
    return lax.fori_loop(0, count, call, (arguments, nothing))[1]


def _seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    def seconds(count: int) -> float:
        started = time.perf_counter()
        jax.block_until_ready(_repeat(function, np.int32(count), *arguments))
        return time.perf_counter() - started

    seconds(1)  # compiles
    count = int(np.clip(_SECONDS_PER_REPEAT / seconds(1), 1, _MOST_CALLS))
    overhead = min(seconds(0) for _ in range(_REPEATS))
    return max(statistics.median(seconds(count) for _ in range(_REPEATS)) - overhead, 1e-9) / count
