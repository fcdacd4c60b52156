"""Tries the attention kernels against plain XLA, at a model's own head sizes."""

import dataclasses
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import NO_NORM, Linear
from tpu_spec.models.tpu_attention import RaggedPagedAttention
from tpu_spec.models.tpu_dflash_attention import TpuContextAttention
from tpu_spec.sampler.backends import trials

_BLOCK_SIZE, _NUM_BLOCKS, _WINDOW = 16, 9, 10
# The tokens of three requests: a prefill, then a step with drafts in which one request is idle.
_STEPS = np.array([[24, 3, 17], [4, 0, 1]], np.int32)


@functools.cache
def kernel_if_sound(
    xla: PagedAttention, platform: str, heads_per_kv_head: int, windows: frozenset[int | None], width: int
) -> PagedAttention:
    """Returns the platform's kernel with the sizes of `xla`, or if that fails its trial, `xla` itself."""
    if not _is_present(platform):  # a machine that only compiles for a TPU takes the kernel as it is
        return _kernel_like(xla, platform) if platform == "tpu" else xla
    if platform == "gpu" and importlib.util.find_spec("triton") is None:
        return xla

    def find_fault() -> str | None:
        # A short window stands for any, so that the trial's few tokens reach past it.
        kinds = {window and _WINDOW for window in windows}
        return next(filter(None, (fault(xla, platform, heads_per_kv_head, x, width) for x in kinds)), None)

    name = (
        "A block drafter's attention kernel" if isinstance(xla, ContextAttention) else "The attention kernel"
    )
    return _kernel_like(xla, platform) if trials.passes(name, find_fault, xla.mesh) else xla


def _is_present(platform: str) -> bool:
    return jax.default_backend() == platform


def fault(
    xla: PagedAttention, platform: str, heads_per_kv_head: int, window: int | None, width: int
) -> str | None:
    """Compares the kernel with `xla`, in a step of `width` queries for each request."""
    on_one_chip = dataclasses.replace(xla, mesh=None)
    kernel = _kernel_like(on_one_chip, platform)
    ours, theirs = (_outputs(x, heads_per_kv_head, window, width) for x in (kernel, on_one_chip))
    gap, tolerance = np.abs(ours - theirs).max(), 1e-3 if xla.dtype == jnp.float32 else 5e-2
    if kernel.project is not xla.project:
        gap = np.maximum(gap, np.abs(_projected(kernel) - _projected(xla)).max())
    return None if gap <= tolerance else f"It differs from XLA's by {gap:.2g}."


def _kernel_like(xla: PagedAttention, platform: str) -> PagedAttention:
    kinds: tuple[type[PagedAttention], ...] = RaggedPagedAttention, TpuContextAttention
    if platform == "gpu":
        from tpu_spec.models import gpu_attention  # optional

        kinds = gpu_attention.GpuAttention, gpu_attention.GpuContextAttention
    kind = kinds[isinstance(xla, ContextAttention)]
    return kind(**{field.name: getattr(xla, field.name) for field in dataclasses.fields(xla)})


def _outputs(attention: PagedAttention, heads_per_kv_head: int, window: int | None, width: int) -> np.ndarray:
    rng, starts, outputs = np.random.default_rng(0), np.zeros(3, np.int32), []
    tables = jnp.asarray(rng.permutation(_NUM_BLOCKS).reshape(3, -1), jnp.int32)
    num_heads = attention.num_kv_heads
    cache = jax.tree.map(jnp.zeros_like, attention.cache_shape(_NUM_BLOCKS, _BLOCK_SIZE))
    attend = jax.jit(functools.partial(attention.attend, norms=(NO_NORM, NO_NORM), window=window))
    for counts, step_width in zip(_STEPS, (int(_STEPS.max()), width), strict=True):
        counts = np.minimum(counts, step_width)
        batch = PagedBatch.of(
            jnp.asarray(starts), jnp.asarray(counts), tables, width=step_width, block_size=_BLOCK_SIZE
        )
        heads = rng.normal(size=(3, step_width, (heads_per_kv_head + 2) * num_heads, attention.head_dim))
        heads = heads.astype(attention.dtype)
        if isinstance(attention, ContextAttention) and not starts.any():  # its context is only written
            keys, values = np.split(heads[:, :, -2 * num_heads :], 2, axis=2)
            cache = attention.write(cache, jnp.asarray(keys), jnp.asarray(values), batch.slot_mapping)
        else:
            angles = rng.normal(size=(3, step_width, 1, attention.head_dim // 2)).astype(np.float32)
            mixed, cache = attend(heads, rotation=(np.cos(angles), np.sin(angles)), cache=cache, batch=batch)
            outputs.append(np.asarray(mixed, np.float32)[np.arange(step_width) < counts[:, None]])
        starts = starts + counts
    return np.concatenate(outputs)


def _projected(attention: PagedAttention) -> np.ndarray:
    """A gated layer with a residual."""
    rng, shapes = np.random.default_rng(0), ((3, 160), (160, 96), (3, 48))
    arrays = [rng.uniform(-0.5, 0.5, shape).astype(attention.dtype) for shape in shapes]

    def layer(x: jax.Array, weight: jax.Array, residual: jax.Array) -> jax.Array:
        return attention.project(Linear(weight), x, is_gated=True, residual=residual)

    return np.asarray(jax.jit(layer)(*arrays), np.float32)
