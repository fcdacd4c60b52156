"""Eight rows of logits in VMEM, and the ways to read and change them.

A kernel's input may be the caller's own buffer, so it is only read, and no further than its last tile. Masks
and penalties go to a float32 copy in scratch memory, which is filled up with -inf to whole spans.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import tiles
from tpu_spec.pallas_kernels.tiles import ROWS, Loop, Tiles

# A pass works on this many tiles at a time. With more, its masks would not fit the registers.
RUN_TILES = 8
RUN = RUN_TILES * LANES
RUNS_PER_SPAN = SPAN // RUN
_READS_PER_TRIP = 8


@dataclasses.dataclass(frozen=True)
class Logits:
    ref: Any  # [8, num_tokens rounded up to whole tiles]
    num_tokens: int  # later columns read as -inf
    num_bits: int  # of the dtype that the logits came in
    loop: Loop
    limit: jax.Array | None = None  # i32: so do the columns from here on, in a shard that ends in padding

    @property
    def num_runs(self) -> int:
        return pl.cdiv(self.num_tokens, RUN)

    def run(self, index: Any) -> jax.Array:  # f32[8, 8, 128]
        """A run that reaches past the last token needs a Python integer."""
        if isinstance(index, int) and (index + 1) * RUN > self.num_tokens:
            starts = range(index * RUN, (index + 1) * RUN, LANES)
            run = jnp.stack([self._tile_near_end(start) for start in starts])
        else:
            run = jnp.stack(
                jnp.split(self.ref[:, _columns(index, RUN)].astype(jnp.float32), RUN_TILES, axis=1)
            )
        return run if self.limit is None else jnp.where(ids_of_run(index) < self.limit, run, -jnp.inf)

    def _tile_near_end(self, start: int) -> jax.Array:
        if start >= self.num_tokens:
            return tiles.filled(-jnp.inf)
        tile = self.ref[:, start : start + LANES].astype(jnp.float32)
        return jnp.where(tiles.lanes() < self.num_tokens - start, tile, -jnp.inf)

    def fold(self, step: Callable[[Any, jax.Array, Tiles], Tiles], initial: Tiles, unroll: int = 8) -> Tiles:
        """Folds `step(index, run, carry)` over the row, in order."""
        num_whole = self.num_tokens // RUN
        carry = self.loop(num_whole, lambda i, carry: step(i, self.run(i), carry), initial, unroll)
        return step(num_whole, self.run(num_whole), carry) if self.num_tokens % RUN else carry

    def sum(self, term: Callable[[Any, jax.Array], jax.Array], unroll: int = 8) -> jax.Array:
        """Returns each row's sum of `term(index, run)`."""
        zeros = tiles.filled(0, RUN_TILES)
        return tiles.row_sum(self.fold(lambda i, run, sums: sums + term(i, run), zeros, unroll))

    def count(self, holds: Callable[[Any, jax.Array], jax.Array]) -> jax.Array:
        return self.sum(lambda index, run: tiles.ones_where(holds(index, run)))

    def max(self) -> jax.Array:
        nothing = tiles.filled(-jnp.inf, RUN_TILES)
        return tiles.row_max(self.fold(lambda _, run, best: jnp.maximum(best, run), nothing, unroll=32))

    def gather(self, ids: jax.Array) -> jax.Array:  # i32[8, 128], each id in its own lane -> f32[8, 128]
        """This is a pass."""
        runs = run_of(ids)
        gathered = self.fold(
            lambda i, run, old: jnp.where(runs == i, run, old), tiles.filled(0, RUN_TILES), 32
        )
        is_asked = tiles.tile_indices(RUN_TILES) == tile_of(ids) & (RUN_TILES - 1)
        return jnp.max(jnp.where(is_asked, gathered, -jnp.inf), axis=0)

    def gather_runs(self, runs: jax.Array, first: Any) -> jax.Array:  # f32[8, 8, 128]
        """Returns one run for each row and lane, out of every span's run `first`. This is a quarter pass."""

        def keep(span: jax.Array, gathered: jax.Array) -> jax.Array:
            index = first + span * RUNS_PER_SPAN
            return jnp.where(runs == index, self.run(index), gathered)

        return self.loop(self.num_tokens // SPAN, keep, tiles.filled(0, RUN_TILES), unroll=64)

    def tiles_at(self, token_id: jax.Array, size: int = LANES) -> jax.Array:  # f32[size / 128, 8, 128]
        """Returns, for each row, the aligned stretch of `size` columns that holds its token."""
        return self._load_each_row(self._places(token_id, size))

    def at(self, token_id: jax.Array) -> jax.Array:  # i32, one per row -> f32, one per row
        logit = tiles.take_lanes(self.tiles_at(token_id)[0], token_id)
        return jnp.where(self.holds(token_id), logit, -jnp.inf)

    def each_at(self, token_ids: jax.Array) -> jax.Array:  # i32[8, 128], any ids -> f32[8, 128]
        def read_some(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            def read(offset: jax.Array, logits: jax.Array) -> jax.Array:
                lane = jnp.full(tiles.TILE, state[0] + offset)
                return jnp.where(tiles.lanes() == lane, self.at(tiles.take_lanes(token_ids, lane)), logits)

            return state[0] + _READS_PER_TRIP, self.loop(_READS_PER_TRIP, read, state[1], _READS_PER_TRIP)

        is_held, initial = self.holds(token_ids), (jnp.int32(0), tiles.filled(-jnp.inf))
        return tiles.while_any(lambda state: is_held & (tiles.lanes() >= state[0]), read_some, initial)[1]

    def holds(self, token_id: jax.Array) -> jax.Array:
        is_inside = (token_id >= 0) & (token_id < self.num_tokens)
        return is_inside if self.limit is None else is_inside & (token_id < self.limit)

    def _places(self, token_id: jax.Array, size: int) -> list[Any]:
        starts = jnp.clip(token_id, 0, self.num_tokens - 1) & -size
        return [pl.ds(pl.multiple_of(starts[row, 0], size), size) for row in range(ROWS)]

    def _load_each_row(self, places: list[Any]) -> jax.Array:
        loaded = None
        for row, place in enumerate(places):
            stack = jnp.stack(jnp.split(self.ref[:, place].astype(jnp.float32), place.size // LANES, axis=1))
            loaded = stack if loaded is None else jnp.where(tiles.sublanes() == row, stack, loaded)
        return jnp.asarray(loaded)

    # The rest is for the copy in scratch memory.

    def store(self, index: Any, run: jax.Array) -> None:
        self.ref[:, _columns(index, RUN)] = jnp.concatenate(list(run), axis=1)

    def clear_from(self, first_run: int) -> None:
        for index in range(first_run, self.num_runs):
            self.store(index, tiles.filled(-jnp.inf, RUN_TILES))

    def rewrite(self, change: Callable[[Any, jax.Array], jax.Array], source: "Logits | None" = None) -> None:
        """Stores `change(index, run)` of each run of this row, or of `source`."""
        (source or self).fold(lambda index, run, _: self.store(index, change(index, run)), None)
        self.clear_from((source or self).num_runs)

    def edit(
        self, token_ids: jax.Array, values: jax.Array | None, change: Callable[..., jax.Array], per_trip: int
    ) -> None:
        """Replaces the logits of up to 128 tokens a row by `change(logit, value)`. Other ids are skipped.

        An id may come twice only if `change` gives the same when it is repeated.
        """
        token_ids = jnp.where(self.holds(token_ids), token_ids, -1)
        per_trip = 2 if self.loop.is_interpreted else per_trip

        def edit_some(first: jax.Array) -> jax.Array:
            edits = []
            for offset in range(per_trip):
                lane = jnp.full(tiles.TILE, first + offset)
                token_id, *value = (tiles.take_lanes(x, lane) for x in (token_ids, values) if x is not None)
                places = self._places(token_id, LANES)
                is_token = (tiles.lanes() == token_id & (LANES - 1)) & (token_id >= 0)
                own_row = jnp.where(is_token, tiles.sublanes(), -1)
                edits.append((places, change(self._load_each_row(places)[0], *value), own_row))
            # All loads of a trip come before its stores, so that they need not wait for one another.
            for places, changed, own_row in edits:
                for row, place in enumerate(places):
                    pltpu.store(self.ref.at[:, place], changed, mask=own_row == row)
            return first + per_trip

        tiles.while_any(lambda first: (token_ids >= 0) & (tiles.lanes() >= first), edit_some, jnp.int32(0))


def _columns(index: Any, size: int) -> Any:
    return pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)


def tile_at(ref: Any, index: Any) -> jax.Array:  # [8, n * 128] -> [8, 128]
    return ref[:, _columns(index, LANES)]


def ids_of_run(index: Any) -> jax.Array:  # i32[8, 8, 128]
    return index * RUN + (tiles.tile_indices(RUN_TILES) * LANES + tiles.lanes())


def _quotient_by(divisor: int) -> Callable[[jax.Array], jax.Array]:
    return lambda ids: ids >> (divisor.bit_length() - 1)  # a TPU divides vectors slowly


tile_of, run_of, span_of = _quotient_by(LANES), _quotient_by(RUN), _quotient_by(SPAN)
