"""Ties each data-dependent branch of a compiled kernel to the way it goes on real logits.

The kernels branch only through `block.any_row`, which compares a 0 or a 1 with zero. Here each place that
calls it compares with a fraction of its own instead. That changes no result and no instruction, but the
fraction shows in the schedule, and an interpreted run records what each place decided.
"""

import contextlib
import traceback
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

Decisions = dict[int, deque[bool]]  # by tag, in order


def tag_of_fraction(fraction: float) -> int:
    return round(fraction * _NUM_TAGS)


@contextlib.contextmanager
def tagging(observe: Callable[[int, Any], None] | None = None) -> Iterator[None]:
    """Tags the kernels that are traced inside. When they run, `observe` gets each tag and decision."""

    def any_row(mask: jax.Array) -> jax.Array:
        frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_stack()]
        place = [(path.name, line) for path, line in frames if path.parent.name == "pallas_kernels"]
        tag = 1 + zlib.crc32(repr(place).encode()) % (_NUM_TAGS - 1)
        decision = jnp.max(block.ones_where(mask)) > tag / _NUM_TAGS
        if observe:
            jax.debug.callback(lambda value: observe(tag, value), decision)
        return decision

    jax.clear_caches()
    with mock.patch.object(block, "any_row", any_row):
        yield
    jax.clear_caches()


def recorder(function: Callable[..., Any], shapes: Any) -> Callable[..., Decisions]:
    """Returns a function that runs `function` here, with its kernels interpreted, for their decisions."""
    decisions: Decisions = defaultdict(deque)
    with tagging(lambda tag, value: decisions[tag].append(bool(value))):
        compiled = jax.jit(function).lower(*shapes).compile({"xla_backend_optimization_level": 0})

    def record(*arguments: Any) -> Decisions:
        decisions.clear()
        jax.block_until_ready(compiled(*arguments))
        jax.effects_barrier()
        return dict(decisions)

    return record
