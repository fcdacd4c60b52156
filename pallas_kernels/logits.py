"""Eight rows of logits in VMEM, and the ways to read them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import ROWS, Tiles

# A pass works on this many tiles at a time. With more, its masks would not fit the registers.
RUN_TILES = 8
RUN = RUN_TILES * LANES
RUNS_PER_SPAN = SPAN // RUN


@dataclasses.dataclass(frozen=True)
class Logits:
    ref: Any  # [8, spans * 4096]
    is_interpreted: bool

    @classmethod
    def of(cls, source: Any, ref: Any, vocab_size: int, is_interpreted: bool) -> Self:
        """Copies `source`, which may be the caller's own buffer, with -inf past the vocabulary."""
        start, end = vocab_size // LANES * LANES, source.shape[1]
        if end < ref.shape[1]:
            ref[:, end:] = jnp.full((ROWS, ref.shape[1] - end), -jnp.inf, ref.dtype)
        if start:
            ref[:, :start] = source[:, :start]
        if start < end:
            tail = source[:, start:].astype(jnp.float32)
            is_token = start + lax.broadcasted_iota(jnp.int32, tail.shape, 1) < vocab_size
            ref[:, start:end] = jnp.where(is_token, tail, -jnp.inf).astype(ref.dtype)
        return cls(ref, is_interpreted)

    @property
    def width(self) -> int:
        return self.ref.shape[1]

    @property
    def num_bits(self) -> int:
        return 8 * self.ref.dtype.itemsize

    def loop(self, count: int, step: Callable[[Any, Tiles], Tiles], initial: Tiles, unroll: int) -> Tiles:
        """A TPU overlaps nothing across a loop's trips. An interpreter would only compile for longer."""
        if self.is_interpreted or unroll == 1:
            return lax.fori_loop(0, count, step, initial)

        def unrolled(first: Any, size: int, carry: Tiles) -> Tiles:  # Mosaic unrolls only whole loops
            return lax.fori_loop(0, size, lambda i, carry: step(first + i, carry), carry, unroll=True)

        num_trips, rest = divmod(count, unroll)
        if num_trips < 2:
            return unrolled(0, count, initial)
        carry = lax.fori_loop(
            0, num_trips, lambda trip, carry: unrolled(trip * unroll, unroll, carry), initial
        )
        return unrolled(count - rest, rest, carry) if rest else carry

    def run(self, index: jax.Array) -> jax.Array:  # f32[8, 8, 128]
        logits = self.ref[:, pl.ds(pl.multiple_of(index * RUN, RUN), RUN)].astype(jnp.float32)
        return jnp.stack(jnp.split(logits, RUN_TILES, axis=1))

    def fold(
        self, step: Callable[[jax.Array, jax.Array, Tiles], Tiles], initial: Tiles, unroll: int = 8
    ) -> Tiles:
        """Folds `step(index, run, carry)` over the row, in order."""
        return self.loop(self.width // RUN, lambda i, carry: step(i, self.run(i), carry), initial, unroll)

    def sum(self, term: Callable[[jax.Array, jax.Array], jax.Array], unroll: int = 8) -> jax.Array:
        """Returns each row's sum of `term(index, run)`."""
        zeros = block.filled(0, RUN_TILES)
        return block.row_sum(self.fold(lambda i, run, sums: sums + term(i, run), zeros, unroll))

    def max(self) -> jax.Array:
        nothing = block.filled(-jnp.inf, RUN_TILES)
        return block.row_max(self.fold(lambda _, run, best: jnp.maximum(best, run), nothing, unroll=32))

    def gather_runs(self, runs: jax.Array, first: Any = 0, stride: int = 1) -> jax.Array:  # f32[8, 8, 128]
        """Returns one run for each row and lane, out of every `stride`-th from `first`. This is a pass."""

        def keep(step: jax.Array, gathered: jax.Array) -> jax.Array:
            index = first + step * stride
            return jnp.where(runs == index, self.run(index), gathered)

        return self.loop(self.width // RUN // stride, keep, block.filled(0, RUN_TILES), unroll=32 // stride)

    def gather(self, ids: jax.Array) -> jax.Array:  # i32[8, 128], each id in its own lane -> f32[8, 128]
        is_asked = block.tile_indices(RUN_TILES) == tile_of(ids) & (RUN_TILES - 1)
        return jnp.max(jnp.where(is_asked, self.gather_runs(run_of(ids)), -jnp.inf), axis=0)

    def tile_with(self, token_id: jax.Array) -> jax.Array:  # i32, one per row -> f32[8, 128]
        """Returns, for each row, the tile that holds its token."""
        starts, tile = jnp.clip(token_id, 0, self.width - 1) & -LANES, block.filled(0)
        for row in range(ROWS):
            loaded = self.ref[:, pl.ds(pl.multiple_of(starts[row, 0], LANES), LANES)]
            tile = jnp.where(block.sublanes() == row, loaded.astype(jnp.float32), tile)
        return tile

    def at(self, token_id: jax.Array) -> jax.Array:  # i32, one per row -> f32, one per row
        return block.take_lanes(self.tile_with(token_id), token_id)


def ids_of_run(index: jax.Array) -> jax.Array:  # i32[8, 8, 128]
    return index * RUN + (block.tile_indices(RUN_TILES) * LANES + block.lanes())


def _quotient_by(divisor: int) -> Callable[[jax.Array], jax.Array]:
    return lambda ids: ids >> (divisor.bit_length() - 1)  # a TPU divides vectors slowly


tile_of, run_of, span_of = _quotient_by(LANES), _quotient_by(RUN), _quotient_by(SPAN)
