"""What a kernel is told about its eight rows: their settings, as tiles, and their requests' tables."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.layout import Settings, Tables
from tpu_spec.noise import LANES
from tpu_spec.pallas_kernels import tiles
from tpu_spec.pallas_kernels.logits import tile_at
from tpu_spec.pallas_kernels.tiles import Loop, Tiles

PENALTY_TABLES = ("bias_ids", "bias_values", "in_prompt", "output_ids", "output_counts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What is fixed when a kernel is compiled."""

    num_columns: int  # of the logits that count, on this chip
    num_bits: int  # of a logit
    max_logprobs: int
    max_distinct_outputs: int
    has_processed_logprobs: bool = False
    gives_cutoff: bool = False
    is_block: bool = False  # the ratio tests, if there are draft logits, are block verification

    @property
    def finds_cutoff(self) -> bool:
        return self.has_processed_logprobs or self.gives_cutoff

    @property
    def num_logprob_tiles(self) -> int:
        return -(-self.max_logprobs // LANES)


class Scratch(NamedTuple):
    """A kernel's own VMEM. One that sees no logits has only `weight`."""

    weight: Any  # f32[8, 128]: what the ratio tests pass on from one position to the next
    row: Any = None  # the `Logits` that masks and penalties change
    groups: Any = None  # a `whole_row.Scratch`
    words: Any = None  # i32[8, spans * 128]: a bitmask


class Work(NamedTuple):
    """What each row asks for: [R] each outside a kernel, and tiles inside. None leaves its code out."""

    params: DrawParams
    is_wanted: jax.Array  # i32
    offset: jax.Array  # i32: how many of the request's drafts come before this row
    drafts: tuple[jax.Array, ...]  # i32: the request's, or -1
    has_grammar: jax.Array | None  # i32
    first_id: jax.Array | None  # i32: the token of a shard's first column
    num_tokens: jax.Array | None  # i32: how many of a shard's columns are no padding


class Requests(NamedTuple):
    """The rows of one step of a kernel's grid."""

    work: Work
    settings: Settings
    stop_token_ids: list[jax.Array]  # i32 tiles, with -1 in free places
    tables: Tables | None  # in VMEM, but only those that were fetched; bitmasks start at the first column
    tables_in_hbm: Tables | None
    semaphores: Tables | None
    grammar_in_hbm: Any
    loop: Loop

    @property
    def is_wanted(self) -> jax.Array:
        return self.work.is_wanted != 0

    @property
    def is_adjusted(self) -> jax.Array:
        return self.is_wanted & ((self.settings.num_biases > 0) | (self.settings.has_penalties != 0))

    @property
    def bans_stop_tokens(self) -> jax.Array:
        return self.is_wanted & (self.settings.min_tokens_left > self.work.offset)

    @property
    def is_masked(self) -> jax.Array:
        has_mask = self.settings.has_allowed_ids | self.settings.num_bad_word_tokens
        if self.work.has_grammar is not None:
            has_mask |= self.work.has_grammar
        return (self.is_wanted & (has_mask != 0)) | self.bans_stop_tokens

    @property
    def earlier_drafts(self) -> list[jax.Array]:
        """Outputs that the tables do not hold yet, or -1."""
        return [jnp.where(i < self.work.offset, draft, -1) for i, draft in enumerate(self.work.drafts)]

    @property
    def own_draft(self) -> jax.Array:
        """The draft that this row decides on, or -1."""
        draft = jnp.full(tiles.TILE, -1)
        for i, token_id in enumerate(self.work.drafts):
            draft = jnp.where(self.work.offset == i, token_id, draft)
        return draft

    def columns_of(self, token_ids: jax.Array) -> jax.Array:
        return token_ids if self.work.first_id is None else token_ids - self.work.first_id

    def table(self, name: str) -> Any:
        return getattr(self.tables, name)

    @contextlib.contextmanager
    def fetching(self, names: Sequence[str], *, when: jax.Array | bool) -> Iterator[None]:
        """These tables come into VMEM while the body runs."""
        if self.tables is None:
            yield
            return
        places = self.tables_in_hbm, self.tables, self.semaphores

        def for_each_copy(act: Callable[[Any], None]) -> None:
            for name in names:
                act(pltpu.make_async_copy(*(getattr(place, name) for place in places)))

        pl.when(when)(lambda: for_each_copy(lambda copy: copy.start()))
        yield
        pl.when(when)(lambda: for_each_copy(lambda copy: copy.wait()))

    def fetch(self, *names: str) -> None:
        with self.fetching(names, when=True):
            pass

    def fold_tiles(
        self,
        num_entries: jax.Array,
        names: Sequence[str],
        step: Callable[..., Tiles],
        initial: Tiles,
    ) -> Tiles:
        """Folds `step(carry, *entries)` over tables, 128 entries at a time. The first is -1 past a row's last."""
        refs = [self.table(name) for name in names]
        num_entries = jnp.minimum(num_entries, refs[0].shape[1])

        def trip(state: tuple[jax.Array, Tiles]) -> tuple[jax.Array, Tiles]:
            index, carry = state
            first, *others = (tile_at(ref, index) for ref in refs)
            first = jnp.where(index * LANES + tiles.lanes() < num_entries, first, -1)
            return index + 1, step(carry, first, *others)

        return tiles.while_any(lambda state: state[0] * LANES < num_entries, trip, (jnp.int32(0), initial))[1]

    def fold_entries(
        self,
        num_entries: jax.Array,
        names: Sequence[str],
        step: Callable[..., Tiles],
        initial: Tiles,
        *,
        per_trip: int,
        unroll: int,
    ) -> Tiles:
        """Folds `step(carry, index, *entry)` over tables, one entry at a time. Its first field is -1 as above."""
        refs = [self.table(name) for name in names]
        num_entries = jnp.minimum(num_entries, refs[0].shape[1])

        def trip(state: tuple[jax.Array, Tiles]) -> tuple[jax.Array, Tiles]:
            start, carry = state
            first, *others = (tile_at(ref, start // LANES) for ref in refs)
            first = jnp.where((start & -LANES) + tiles.lanes() < num_entries, first, -1)

            def visit(offset: jax.Array, carry: Tiles) -> Tiles:
                index = jnp.full(tiles.TILE, start + offset)
                return step(carry, index, *(tiles.take_lanes(tile, index) for tile in (first, *others)))

            return start + per_trip, self.loop(per_trip, visit, carry, unroll)

        return tiles.while_any(lambda state: state[0] < num_entries, trip, (jnp.int32(0), initial))[1]
