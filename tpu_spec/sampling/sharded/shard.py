"""One chip's part of the logits, inside `shard_map`, and the exchanges with the other chips.

Every chip must meet the same collectives. So none stands in a `lax.cond`, and a loop that holds one makes
as many trips as the whole mesh needs.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampling.row_blocks import row_sums

_FRACTION_UNIT = 2.0**22
_PAGE_WORDS = 16


@dataclasses.dataclass(frozen=True)
class Shard:
    """A `sampling.whole_rows.RowOperations` for rows that are cut into equal runs of columns."""

    vocab_axes: tuple[str, ...]
    batch_axes: tuple[str, ...]
    width: int  # this chip's columns
    vocab_size: int

    @property
    def index(self) -> jax.Array:
        return lax.axis_index(self.vocab_axes)

    @property
    def first_id(self) -> jax.Array:
        return self.index * self.width

    @property
    def ids(self) -> jax.Array:  # i32[W]
        return self.first_id + jnp.arange(self.width)

    def without_padding(self, logits: jax.Array) -> jax.Array:  # [R, W] -> f32[R, W]
        return jnp.where(self.ids < self.vocab_size, logits.astype(jnp.float32), -jnp.inf)

    def kept_scores(self, logits: jax.Array, params: DrawParams) -> jax.Array:
        """The logits here are filtered already."""
        return (logits - self.max(logits)[:, None]) * params.scale[:, None]

    def max(self, values: jax.Array) -> jax.Array:  # f32[R, W] -> f32[R]
        return self.gather([values.max(axis=1)])[0].max(axis=0)

    def sum(self, values: jax.Array) -> jax.Array:  # f32[R, W] -> f32[R]
        # Chip by chip, because the order of an all-reduce can depend on a row's place in the batch.
        return in_order_sum(self.gather([row_sums(values)])[0])

    def take(self, values: jax.Array, token_ids: jax.Array) -> jax.Array:  # f32[R, W], i32[R] -> f32[R]
        return lax.psum(jnp.where(self.ids == token_ids[:, None], values, 0).sum(axis=1), self.vocab_axes)

    def add_up(self, masses: jax.Array) -> jax.Array:
        """Sums each chip's non-negative floats in fixed point, to 2^-22, so that order cannot matter."""
        whole = jnp.floor(masses)
        limbs = jnp.stack([whole, jnp.round((masses - whole) * _FRACTION_UNIT)]).astype(jnp.int32)
        whole, fraction = lax.psum(limbs, self.vocab_axes).astype(jnp.float32)
        return whole + fraction / _FRACTION_UNIT

    def gather(self, fields: Sequence[jax.Array]) -> list[jax.Array]:  # 32-bit [R] each -> [shards, R] each
        """Returns every chip's fields, in one round."""
        words = lax.all_gather(jnp.stack([as_words(field) for field in fields]), self.vocab_axes)
        return [lax.bitcast_convert_type(words[:, i], field.dtype) for i, field in enumerate(fields)]

    def gather_leading(self, words: jax.Array, count: jax.Array) -> jax.Array:  # i32[n, R] -> [shards, n, R]
        """Returns every chip's first `count` words. The others are not sent, and are meaningless."""
        page = min(_PAGE_WORDS, len(words))
        padded = jnp.pad(words, ((0, -len(words) % page), (0, 0)))

        @jax.named_scope("page")
        def gather_page(index: jax.Array, gathered: jax.Array) -> jax.Array:
            part = lax.all_gather(lax.dynamic_slice_in_dim(padded, index * page, page), self.vocab_axes)
            return lax.dynamic_update_slice_in_dim(gathered, part, index * page, axis=1)

        nothing = jnp.zeros((lax.axis_size(self.vocab_axes), *padded.shape), jnp.int32)
        return lax.fori_loop(0, -(-count // page), gather_page, nothing)[:, : len(words)]

    def largest_in_mesh(self, values: jax.Array) -> jax.Array:  # i32[..., R] -> i32[...]
        """Returns the largest over every row of the batch, for values that a row's chips share."""
        largest = values.max(axis=-1)
        return lax.pmax(largest, self.batch_axes) if self.batch_axes else largest


def in_order_sum(per_shard: jax.Array) -> jax.Array:  # f32[shards, R] -> f32[R]
    return sum(per_shard[1:], per_shard[0])


def as_words(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.int32)
