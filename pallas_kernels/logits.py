"""Eight rows of logits in VMEM, and the ways to read them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import ROWS, Tiles, Token
from tpu_spec.pallas_kernels.candidates import mass

# A pass works on this many tiles at a time. With more, its masks would not fit the registers.
RUN_TILES = 8
RUN = RUN_TILES * LANES
RUNS_PER_SPAN = SPAN // RUN


Step = Callable[[jax.Array, jax.Array, Tiles], Tiles]  # takes a run's index, the run and a carry


@dataclasses.dataclass(frozen=True)
class Logits:
    """A float32 copy of a block, with -inf past the vocabulary. It holds nothing before `load`."""

    ref: Any  # f32[8, spans * 4096]
    source: Any  # [8, >=V]. It may be the caller's own buffer, so it is never written to.
    vocab_size: int
    is_interpreted: bool

    @property
    def width(self) -> int:
        return self.ref.shape[1]

    @property
    def num_bits(self) -> int:
        """How many leading bits of a logit can be set, until it is adjusted."""
        return 8 * self.source.dtype.itemsize

    def load(self, step: Step[Any] = lambda *_: None, initial: Any = None, unroll: int = 8) -> Any:
        """Copies the source, and folds `step` over it on the way. The stores leave slots for that."""
        num_whole = self.vocab_size // RUN
        carry = self.loop(num_whole, lambda i, carry: step(i, self._copied_run(i), carry), initial, unroll)
        self._copy_from(num_whole * RUN)
        return step(jnp.int32(num_whole), self.run(num_whole), carry) if self.vocab_size % RUN else carry

    def load_with_maxima(self, maxima_ref: Any) -> None:
        """Does the work of `load` and `keep_maxima` in one pass."""
        num_whole = self.vocab_size // SPAN
        self.loop(num_whole, lambda i, _: self._keep_maximum(maxima_ref, i, self._copied_run), None, unroll=4)
        self._copy_from(num_whole * SPAN)
        if self.vocab_size % SPAN:
            self._keep_maximum(maxima_ref, num_whole, self.run)

    def keep_maxima(self, maxima_ref: Any) -> None:  # f32[spans, 8, 128]
        """Stores the largest logit of each group, which is one lane of one span."""
        self.loop(
            self.width // SPAN, lambda i, _: self._keep_maximum(maxima_ref, i, self.run), None, unroll=4
        )

    def _keep_maximum(self, maxima_ref: Any, span: Any, read_run: Callable[[Any], jax.Array]) -> None:
        def add_run(index: jax.Array, maxima: jax.Array) -> jax.Array:
            return jnp.maximum(maxima, jnp.max(read_run(span * RUNS_PER_SPAN + index), axis=0))

        maxima_ref[span] = self.loop(RUNS_PER_SPAN, add_run, block.filled(-jnp.inf), unroll=RUNS_PER_SPAN)

    def _copied_run(self, index: jax.Array) -> jax.Array:  # f32[8, 8, 128]
        logits = self.source[:, columns_of(index, RUN)].astype(jnp.float32)
        self.ref[:, columns_of(index, RUN)] = logits
        return stacked(logits)

    def _copy_from(self, start: int) -> None:
        """Fills the end of the row, which is at most a span."""
        if (end := self.source.shape[1]) < self.width:
            self.ref[:, end:] = jnp.full((ROWS, self.width - end), -jnp.inf, jnp.float32)
        if start < end:
            rest = self.source[:, start:].astype(jnp.float32)
            is_token = start + lax.broadcasted_iota(jnp.int32, rest.shape, 1) < self.vocab_size
            self.ref[:, start:end] = jnp.where(is_token, rest, -jnp.inf)

    def loop(self, count: int, step: Callable[[Any, Tiles], Tiles], initial: Tiles, unroll: int) -> Tiles:
        """A TPU overlaps nothing across a loop's iterations. An interpreter would only compile for longer."""
        if not count:
            return initial
        if self.is_interpreted or unroll == 1:
            return lax.fori_loop(0, count, step, initial)

        def unrolled(first: Any, size: int, carry: Tiles) -> Tiles:  # Mosaic unrolls only whole loops
            return lax.fori_loop(0, size, lambda i, carry: step(first + i, carry), carry, unroll=True)

        num_batches, rest = divmod(count, unroll)
        if num_batches < 2:
            return unrolled(0, count, initial)
        carry = lax.fori_loop(
            0, num_batches, lambda number, carry: unrolled(number * unroll, unroll, carry), initial
        )
        return unrolled(count - rest, rest, carry) if rest else carry

    def update(
        self, count: int, compute: Callable[[Any], Tiles], store: Callable[[Any, Tiles], None], batch: int
    ) -> None:
        """Runs `store(i, compute(i))` for each i. No `compute` may depend on an earlier `store`.

        A load has to wait for the stores before it, so on a TPU a whole batch is computed first.
        """
        batch = 1 if self.is_interpreted else min(batch, count)

        def update_some(first: Any, size: int) -> None:
            for offset, result in enumerate([compute(first + offset) for offset in range(size)]):
                store(first + offset, result)

        lax.fori_loop(0, count // batch, lambda number, _: update_some(number * batch, batch), None)
        update_some(count - count % batch, count % batch)

    def run(self, index: Any) -> jax.Array:  # f32[8, 8, 128]
        return stacked(self.ref[:, columns_of(index, RUN)])

    def tokens(self, index: Any) -> Token:  # of one run
        return Token(self.run(index), ids_of_run(index).astype(jnp.float32))

    def rewrite(self, change: Callable[[jax.Array, jax.Array], jax.Array]) -> None:
        """Replaces each run by `change(index, run)`."""

        def store(index: jax.Array, run: jax.Array) -> None:
            self.ref[:, columns_of(index, RUN)] = unstacked(run)

        self.update(self.width // RUN, lambda i: change(i, self.run(i)), store, batch=RUNS_PER_SPAN)

    def store_where(self, is_stored: jax.Array, start: jax.Array, tile: jax.Array) -> None:
        columns = pl.ds(pl.multiple_of(start, LANES), LANES)
        if self.is_interpreted:  # which would copy the whole row for a masked store
            self.ref[:, columns] = lax.select(is_stored, tile, self.ref[:, columns])
        else:
            pltpu.store(self.ref.at[:, columns], tile, mask=is_stored)

    def run_of_each_row(self, index: jax.Array) -> Token:  # i32, one per row -> [8, 8, 128] each
        logits = self.columns_of_each_row(block.scalars(index * RUN), RUN)
        return Token(stacked(logits), ids_of_run(index).astype(jnp.float32))

    def runs_of_span(self, span: jax.Array) -> list[Token]:  # i32, one per row
        return [self.run_of_each_row(span * RUNS_PER_SPAN + index) for index in range(RUNS_PER_SPAN)]

    def fold(self, step: Step[Tiles], initial: Tiles, unroll: int = 8) -> Tiles:
        """Folds `step` over the row, in order. It takes in some padding to make all iterations equal."""
        num_runs = pl.cdiv(self.vocab_size, RUN)
        num_batches = pl.cdiv(num_runs, unroll)
        unroll = pl.cdiv(num_runs, num_batches)
        num_runs = min(num_batches * unroll, self.width // RUN)
        return self.loop(num_runs, lambda i, carry: step(i, self.run(i), carry), initial, unroll)

    def sum(self, term: Callable[[jax.Array, jax.Array], jax.Array], unroll: int = 16) -> jax.Array:
        """Returns each row's sum of `term(index, run)`."""
        zeros = block.filled(0, RUN_TILES)
        return block.row_sum(self.fold(lambda i, run, sums: sums + term(i, run), zeros, unroll))

    def gather_runs(self, runs: jax.Array, first: Any = 0, stride: int = 1) -> jax.Array:  # f32[8, 8, 128]
        """Returns one run for each row and lane, out of every `stride`-th from `first`. This is a pass."""

        def keep(step: jax.Array, gathered: jax.Array) -> jax.Array:
            index = first + step * stride
            return jnp.where(runs == index, self.run(index), gathered)

        return self.loop(self.width // RUN // stride, keep, block.filled(0, RUN_TILES), unroll=19)

    def gather(self, ids: jax.Array) -> jax.Array:  # i32[8, 128], each id in its own lane -> f32[8, 128]
        is_asked = block.tile_indices(RUN_TILES) == tile_of(ids) & (RUN_TILES - 1)
        return jnp.max(jnp.where(is_asked, self.gather_runs(run_of(ids)), -jnp.inf), axis=0)

    def columns_of_each_row(self, starts: list[jax.Array], size: int) -> jax.Array:  # f32[8, size]
        rows = lax.broadcasted_iota(jnp.int32, (ROWS, size), 0)
        merged, *others = (
            self.ref[:, pl.ds(pl.multiple_of(start, LANES), size)].astype(jnp.float32) for start in starts
        )
        for row, columns in enumerate(others, start=1):
            merged = lax.select(rows == row, columns, merged)
        return merged

    def tile_with(self, token_id: jax.Array) -> jax.Array:  # i32, one per row -> f32[8, 128]
        """Returns, for each row, the tile that holds its token."""
        starts = jnp.clip(token_id, 0, self.vocab_size - 1) & -LANES
        return self.columns_of_each_row(block.scalars(starts), LANES)

    def count_from(self, logit: jax.Array) -> jax.Array:
        """Returns how many of each row's logits are at least `logit`."""
        return self.sum(lambda _, run: block.ones_where(run >= logit), unroll=32)

    def mass(self, best: jax.Array, scale: jax.Array) -> jax.Array:
        return self.sum(lambda _, run: mass(run, best, scale), unroll=32)

    def at(self, token_id: jax.Array) -> jax.Array:  # i32, one per row -> f32, one per row
        return block.take_lanes(self.tile_with(token_id), token_id)


def columns_of(index: Any, size: int) -> Any:
    return pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)


def stacked(columns: jax.Array) -> jax.Array:  # [8, 1024] -> [8, 8, 128]
    return jnp.stack(jnp.split(columns, RUN_TILES, axis=1))


def unstacked(run: jax.Array) -> jax.Array:  # [8, 8, 128] -> [8, 1024]
    return jnp.concatenate(jnp.unstack(run), axis=1)


def ids_of_run(index: jax.Array) -> jax.Array:  # i32[8, 8, 128]
    return index * RUN + (block.tile_indices(RUN_TILES) * LANES + block.lanes())


def _quotient_by(divisor: int) -> Callable[[jax.Array], jax.Array]:
    return lambda ids: ids >> (divisor.bit_length() - 1)  # a TPU divides vectors slowly


tile_of, run_of, span_of = _quotient_by(LANES), _quotient_by(RUN), _quotient_by(SPAN)
