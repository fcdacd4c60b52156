"""Times samplers on JAX's devices, inside a compiled loop, so that no dispatch is counted."""

import functools
import importlib.util
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.bench.sampler_tasks import FLOOR, OURS, SORTING, Task
from tpu_spec.bench.sorting import sample_by_sorting
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampler.api import sample, verify

_SECONDS_PER_REPEAT, _MOST_CALLS, _REPEATS = 0.05, 1000, 5
_CALLS_ON_A_GPU = 200
_VOCAB_AXIS = "model"


def mesh_of(size: int) -> Mesh | None:
    """Returns a mesh that splits the vocabulary over this many chips, or None for one."""
    return Mesh(np.array([jax.local_devices()[:size]]), ("data", _VOCAB_AXIS)) if size > 1 else None


def contenders(
    task: Task, implementation: str | None, mesh: Mesh | None = None
) -> dict[str, Callable[[], float]]:
    """Returns, for each sampler that can run the task, a function that gives its seconds per call."""
    logits = _place_logits(task.logits, mesh)
    calls: dict[str, tuple[Any, ...]] = {FLOOR: (_read, logits)}
    if task.only_filters:
        columns = jax.device_put(task.columns(), _everywhere(mesh))
        calls[SORTING] = (sample_by_sorting, logits, *columns)
        # Off a TPU, importing that package asks a cloud metadata server.
        if jax.default_backend() == "tpu" and importlib.util.find_spec("tpu_inference"):
            calls["tpu-inference"] = (_tpu_inference(mesh), logits, *columns[:3])
    others = {name: functools.partial(_seconds_per_call, *call) for name, call in calls.items()}
    return {OURS: functools.partial(time_ours, task, implementation, mesh), **others}


def time_ours(task: Task, implementation: str | None, mesh: Mesh | None = None) -> float:
    logits, draft_logits = (_place_logits(array, mesh) for array in (task.logits, task.draft_logits))
    meta = TPUSupportedSamplingMetadata.from_params(**task.requests, device=_everywhere(mesh))
    ours = _ours(mesh, implementation=implementation, **task.options)
    return _seconds_per_call(ours, logits, meta, jax.device_put(task.drafts, _everywhere(mesh)), draft_logits)


def _everywhere(mesh: Mesh | None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, PartitionSpec())


def _place_logits(logits: np.ndarray | None, mesh: Mesh | None) -> jax.Array | None:
    if logits is None or mesh is None:
        return jax.device_put(logits)
    padding = np.full((*logits.shape[:-1], -logits.shape[-1] % mesh.size), -np.inf, logits.dtype)
    by_vocabulary = NamedSharding(mesh, PartitionSpec(*[None] * (logits.ndim - 1), _VOCAB_AXIS))
    return jax.device_put(np.concatenate([logits, padding], axis=-1), by_vocabulary)


@functools.cache
def _ours(mesh: Mesh | None, **options: Any) -> Callable[..., Any]:
    if mesh is not None:
        options |= {"mesh": mesh, "vocab_axis": _VOCAB_AXIS}

    def run(step: jax.Array, logits: jax.Array, meta: Any, drafts: Any, draft_logits: Any) -> Any:
        positions = jnp.full(len(logits), step * 8)
        if drafts is None:
            return sample(logits, meta, positions, **options)
        return verify(logits, drafts, meta, positions, draft_logits=draft_logits, **options)

    return run


def _read(step: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.maximum(logits, step.astype(logits.dtype)).max(axis=-1)


@functools.cache
def _tpu_inference(mesh: Mesh | None) -> Callable[..., jax.Array]:
    chips = mesh or Mesh(np.array([jax.local_devices()[:1]]), ("data", _VOCAB_AXIS))

    def run(step: jax.Array, logits: jax.Array, temperature: Any, top_k: Any, top_p: Any) -> jax.Array:
        peer = importlib.import_module("tpu_inference.layers.jax.sample.sampling")
        meta = peer.TPUSupportedSamplingMetadata(
            temperature=jnp.where(temperature > 0, temperature, -1),
            top_k=top_k,
            top_p=top_p,
            do_sampling=True,
        )
        return peer.sample.__wrapped__(
            jax.random.key(step), chips, logits, meta, allow_distributed_sampling=mesh is not None
        )[0]

    return run


def _repeat(function: Callable[..., Any], count: Any, *arguments: Any) -> Any:
    def call(step: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        # The barrier keeps the compiler from moving any of the work out of the loop.
        arguments, _ = lax.optimization_barrier(state)
        return arguments, function(step, *arguments)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, np.int32(0), *arguments))
    return lax.fori_loop(0, count, call, (arguments, nothing))[1]


_repeat_any_count = jax.jit(_repeat, static_argnums=0)
_repeat_fixed_count = jax.jit(_repeat, static_argnums=(0, 1))


def _seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    def seconds(repeat: Callable[..., Any], count: Any) -> float:
        return timeit.timeit(lambda: jax.block_until_ready(repeat(function, count, *arguments)), number=1)

    if jax.default_backend() == "gpu":  # there the host waits for the condition of a loop of unknown length
        times = [seconds(_repeat_fixed_count, _CALLS_ON_A_GPU) for _ in range(1 + _REPEATS)]
        return statistics.median(times[1:]) / _CALLS_ON_A_GPU

    def loop(count: int) -> float:
        return seconds(_repeat_any_count, np.int32(count))

    loop(1)  # compiles
    count = int(np.clip(_SECONDS_PER_REPEAT / loop(1), 1, _MOST_CALLS))
    overhead = min(loop(0) for _ in range(_REPEATS))
    return max(statistics.median(loop(count) for _ in range(_REPEATS)) - overhead, 1e-9) / count
