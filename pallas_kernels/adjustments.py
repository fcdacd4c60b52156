"""Each row's bias and penalties: their scalars, their lists in VMEM, and their arithmetic."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import ROWS, Tiles
from tpu_spec.pallas_kernels.logits import columns_of


class Lists(NamedTuple):
    """Each request's lists: these fields of `layout.Tables`."""

    bias_ids: Any
    bias_values: Any
    in_prompt: Any
    output_ids: Any
    output_counts: Any
    logprob_token_ids: Any

    def in_whole_tiles(self, num_tokens: int) -> Self:
        """Pads the arrays. The prompt's bits then cover `num_tokens` too."""
        missing_words = max(num_tokens // 32 - self.in_prompt.shape[1], 0)
        lists = self._replace(in_prompt=jnp.pad(self.in_prompt, ((0, 0), (0, missing_words))))
        return jax.tree.map(lambda x: jnp.pad(x, ((0, -len(x) % ROWS), (0, -x.shape[1] % LANES))), lists)


class Adjustments(NamedTuple):
    num_biases: jax.Array  # i32
    has_penalties: jax.Array  # i32
    num_distinct_outputs: jax.Array  # i32
    repetition_penalty: jax.Array  # f32
    frequency_penalty: jax.Array  # f32
    presence_penalty: jax.Array  # f32

    def are_on(self) -> jax.Array:
        return (self.num_biases > 0) | (self.has_penalties != 0)

    def penalties_only_lower(self) -> jax.Array:
        return (self.repetition_penalty >= 1) & (
            jnp.minimum(self.frequency_penalty, self.presence_penalty) >= 0
        )

    def only_where(self, is_on: jax.Array) -> Self:
        return block.select(is_on, self, type(self)(0, 0, 0, 1.0, 0.0, 0.0))  # type: ignore[arg-type]

    def repeated(self, logits: jax.Array) -> jax.Array:
        # A chip's division need not be exact, so a row without the penalty must not go through it.
        penalty = self.repetition_penalty
        divides_above = jnp.where(penalty == 1, jnp.inf, 0.0)
        return jnp.where(logits > divides_above, logits * (1 / penalty), logits * penalty)

    def generated(self, repeated: jax.Array, counts: jax.Array) -> jax.Array:
        return repeated - self.frequency_penalty * counts.astype(jnp.float32) - self.presence_penalty


def count_drafts(lists: Lists, num_distinct: jax.Array, drafts: tuple[jax.Array, ...]) -> jax.Array:
    """Adds outputs that the lists do not hold yet, skipping -1. Returns the new number of distinct ones.

    Subtracting the penalty once more would round differently, and so give a seed another text.
    """
    if not drafts:
        return num_distinct
    num_listed = jnp.minimum(num_distinct, lists.output_ids.shape[1])

    def match(tile: jax.Array, places: list[jax.Array]) -> list[jax.Array]:
        ids, entries = lists.output_ids[:, columns_of(tile, LANES)], tile * LANES + block.lanes()
        ids = jnp.where(entries < num_listed, ids, -1)
        return [jnp.where(ids == draft, entries, place) for draft, place in zip(drafts, places, strict=True)]

    matches = lax.fori_loop(0, num_tiles(num_listed), match, [0 * block.lanes() - 1] * len(drafts))
    places: list[jax.Array] = []
    for draft, matched in zip(drafts, matches, strict=True):
        place = block.row_max(matched.astype(jnp.float32)).astype(jnp.int32)
        for earlier, its_place in zip(drafts, places, strict=False):
            place = jnp.where(draft == earlier, its_place, place)
        places.append(jnp.where(draft < 0, -1, jnp.where(place < 0, num_distinct, place)))
        num_distinct = jnp.maximum(num_distinct, places[-1] + 1)

    def write(tile: jax.Array, _: None) -> None:
        columns, entries = columns_of(tile, LANES), tile * LANES + block.lanes()
        ids = lists.output_ids[:, columns]
        counts = jnp.where(entries < num_listed, lists.output_counts[:, columns], 0)
        for draft, place in zip(drafts, places, strict=True):
            ids, counts = block.select(entries == place, (draft, counts + 1), (ids, counts))
        lists.output_ids[:, columns], lists.output_counts[:, columns] = ids, counts

    lax.fori_loop(0, num_tiles(jnp.minimum(num_distinct, lists.output_ids.shape[1])), write, None)
    return num_distinct


def num_tiles(num_entries: jax.Array) -> jax.Array:  # i32, one per row -> i32[]
    return lax.div(block.most(num_entries) + (LANES - 1), LANES)


def fold_entries(
    vocab_size: int,
    num_entries: jax.Array,
    refs: tuple[Any, Any],  # the ids and their values, [8, N] each
    step: Callable[[Callable[[Any], tuple[jax.Array, jax.Array]], Tiles], Tiles],
    initial: Tiles,
    batch_size: int,
) -> Tiles:
    """Folds `step(read, carry)` over each row's list. `read(i)` gives the id and value of a batch's entry i.

    Past a row's last entry, and for a draft outside the vocabulary, the id is -1.
    """

    def visit_batch(index: jax.Array, carry: Tiles) -> Tiles:
        first = index * batch_size
        tile = lax.div(first, LANES)
        ids, values = (ref[:, columns_of(tile, LANES)] for ref in refs)
        ids = jnp.where((tile * LANES + block.lanes() < num_entries) & (ids < vocab_size), ids, -1)

        def read(offset: Any) -> tuple[jax.Array, jax.Array]:
            lane = jnp.full(block.TILE, first + offset)
            return block.take_lanes(ids, lane), block.take_lanes(values, lane)

        return step(read, carry)

    num_batches = lax.div(block.most(num_entries) + (batch_size - 1), batch_size)
    return lax.fori_loop(0, num_batches, visit_batch, initial)
