"""Ties each data-dependent branch of a lowered kernel to the way it goes on real logits.

The kernels branch only through `block.any_row`, which compares a 0 or a 1 with zero, and count iterations
only through `block.most`. Here each place that calls one of them uses a fraction of its own. That changes no
result, but the fraction shows in the lowered kernel, and an interpreted run records what each place decided.
"""

import contextlib
import inspect
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from tpu_spec.pallas_kernels import block

_NUM_TAGS = 1 << 20

Decisions = dict[int, deque[int]]  # by tag, in order


def tag_of_fraction(fraction: float) -> int:
    return round(fraction * 2 * _NUM_TAGS)


@contextlib.contextmanager
def tagging(observe: Callable[[int, Any], None] | None = None) -> Iterator[None]:
    """Tags the kernels that are traced inside. When they run, `observe` gets each tag and decision."""

    def tagged(decide: Callable[[jax.Array, float], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        def decide_here(tile: jax.Array) -> jax.Array:
            frames = [(Path(frame.filename), frame.positions) for frame in inspect.stack(0)]
            place = [(path.name, *where) for path, where in frames if path.parent.name == "pallas_kernels"]
            tag = 1 + zlib.crc32(repr(place).encode()) % (_NUM_TAGS - 1)
            decision = decide(tile, tag / (2 * _NUM_TAGS))
            if observe:
                jax.debug.callback(lambda value: observe(tag, value), decision)
            return decision

        return decide_here

    any_row = tagged(lambda mask, fraction: jnp.max(block.ones_where(mask)) > fraction)
    untagged = getattr(block, "most", None)  # the kernel that calibrates the count has none
    most = tagged(lambda counts, fraction: (untagged(counts) + fraction).astype(jnp.int32))
    jax.clear_caches()
    with mock.patch.multiple(block, any_row=any_row, most=most, create=True):
        yield
    jax.clear_caches()


def recorder(function: Callable[..., Any], shapes: Any) -> Callable[..., Decisions]:
    """Returns a function that runs `function` here, with its kernels interpreted, for their decisions."""
    decisions: Decisions = defaultdict(deque)
    with tagging(lambda tag, value: decisions[tag].append(int(value))):
        compiled = jax.jit(function).lower(*shapes).compile({"xla_backend_optimization_level": 0})

    def record(*arguments: Any) -> Decisions:
        decisions.clear()
        jax.block_until_ready(compiled(*arguments))
        jax.effects_barrier()
        return dict(decisions)

    return record
