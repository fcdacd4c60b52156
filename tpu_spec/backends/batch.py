"""Rows of logits, as the XLA and Pallas back ends take them, and what is drawn from them."""

import dataclasses
import operator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends.chunks import read_part, slice_rows
from tpu_spec.metadata import layout
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.layout import Settings, Tables
from tpu_spec.results import Logprobs

_ADJUSTMENTS = ("num_biases", "has_allowed_ids", "num_bad_word_tokens", "has_penalties", "min_tokens_left")


class Rows(NamedTuple):
    """What each row of logits stands for. A request's rows are consecutive."""

    request: jax.Array  # i32[R]
    offset: jax.Array  # i32[R]: how many of the request's drafts come before this row
    packed: jax.Array  # i32[R, columns]: the request's settings and stop tokens
    drafts: jax.Array  # i32[R, K]: the request's, and -1 from the first missing one on
    params: DrawParams
    is_wanted: jax.Array  # bool[R]: its token may be emitted

    @property
    def settings(self) -> Settings:
        return layout.unpack_settings(self.packed)

    @property
    def own_draft(self) -> jax.Array:  # i32[R]: the draft that the row decides on, or -1
        is_own = jnp.arange(self.drafts.shape[1]) == self.offset[:, None]
        return jnp.where(is_own, self.drafts, -1).max(axis=1, initial=-1)


class Shard(NamedTuple):
    """One chip's columns."""

    first_id: jax.Array  # i32[]
    width: int
    has_padding: bool  # some shard has columns past the vocabulary


class Cutoff(NamedTuple):
    """Where each row's kept set ends, min-p aside. All are [R]."""

    best_logit: jax.Array
    last_logit: jax.Array  # -inf where neither top-k nor top-p cuts
    last_id: jax.Array


class Drawn(NamedTuple):
    token_ids: jax.Array  # i32[R]: a token, or minus a `Status`
    logprobs: Logprobs
    is_fallback: jax.Array  # i32[R]: a shortlist or a summary could not decide the row
    cutoff: Cutoff | None  # for `Options.keeps_logits`


@dataclasses.dataclass(frozen=True)
class Batch:
    """G groups of P rows that are drawn together. A group is a request, or a row on its own."""

    rows: Rows  # [G * P] each
    num_positions: int
    tables: Tables | None  # of all the call's requests; None if the logits are adjusted already
    dtype: Any  # of the logits
    logits: Any  # [G, P, >=V]; [G, >=V] if P is 1; or with `first_rows` any rows
    draft_logits: Any = None  # [G, P - 1, >=V]
    grammar_bitmask: Any = None  # shaped like the logits
    first_rows: jax.Array | None = None  # i32[G]: where each group starts in flat logits
    first_request: Any = None  # a multiple of 8, where the groups are consecutive requests from there on
    shard: Shard | None = None

    def __len__(self) -> int:
        return len(self.rows.request) // self.num_positions

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def without_logits(self) -> Self:
        return self.replace(logits=None, draft_logits=None, grammar_bitmask=None, first_rows=None)

    def adjusted(self, logits: jax.Array) -> Self:
        """Returns the batch with logits to which masks, bias and penalties have been applied."""
        off = dict.fromkeys(_ADJUSTMENTS, jnp.zeros_like(self.rows.offset))
        rows = self.rows._replace(packed=layout.with_settings(self.rows.packed, **off))
        return self.replace(rows=rows, tables=None, dtype=logits.dtype, logits=logits, grammar_bitmask=None)

    def by_row(self) -> Self:
        """Makes each row a group. Only ratio tests tie a request's rows together."""
        if self.num_positions == 1 or self.draft_logits is not None:
            return self
        logits, grammar = jax.tree.map(
            lambda x: x.reshape(-1, x.shape[2]), (self.logits, self.grammar_bitmask)
        )
        return self.replace(num_positions=1, logits=logits, grammar_bitmask=grammar, first_request=None)

    def slice(self, first: Any, size: int) -> Self:
        """Returns `size` groups. Where `size` and G are multiples of 8, `first` must be one."""
        positions = self.num_positions
        stays_aligned = self.first_request is not None and (
            size == len(self) or size % 8 == len(self) % 8 == 0
        )
        return self._part(
            lambda x: slice_rows(x, first, size),
            rows=jax.tree.map(lambda x: slice_rows(x, first * positions, size * positions), self.rows),
            first_request=self.first_request + first if stays_aligned else None,
        )

    def take(self, groups: jax.Array) -> Self:  # i32[n]; those from G on are padding
        row_ids = (groups[:, None] * self.num_positions + jnp.arange(self.num_positions)).reshape(-1)
        rows = jax.tree.map(lambda x: jnp.take(x, row_ids, axis=0, mode="clip"), self.rows)
        rows = rows._replace(is_wanted=rows.is_wanted & (row_ids < len(self.rows.request)))
        return self._part(lambda x: _take(x, groups), rows=rows, first_request=None)

    def _part(self, read: Any, **changes: Any) -> Self:
        def read_logits(array: jax.Array) -> jax.Array:
            if self.first_rows is None:
                return read(array)
            row_ids = read(self.first_rows)[:, None] + jnp.arange(self.num_positions)
            return _take(array, row_ids.reshape(-1)).reshape(*row_ids.shape, -1)

        logits, grammar = jax.tree.map(read_logits, (self.logits, self.grammar_bitmask))
        drafter = jax.tree.map(read, self.draft_logits)
        return self.replace(
            logits=logits, draft_logits=drafter, grammar_bitmask=grammar, first_rows=None, **changes
        )


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    indices = jnp.clip(indices, 0, len(array) - 1)
    if array.ndim == 1:
        return array[indices]
    # Row by row, because to gather such wide rows a TPU copies the whole array.
    return lax.map(lambda index: read_part(array, index, operator.getitem), indices)


def words_from(
    words: jax.Array, shard: Shard | None, count: int
) -> jax.Array:  # i32[..., any] -> [..., count]
    """Returns a bitmask from the shard's first column on. Past the end of `words` it is clear."""
    leading = [(0, 0, 0)] * (words.ndim - 1)
    if shard is None:
        return lax.pad(words, jnp.int32(0), [*leading, (0, count - words.shape[-1], 0)])
    padded = lax.pad(words, jnp.int32(0), [*leading, (0, count + 1, 0)])
    run, shift = (
        lax.dynamic_slice_in_dim(padded, shard.first_id // 32, count + 1, axis=-1),
        shard.first_id % 32,
    )
    return lax.shift_right_logical(run[..., :-1], shift) | (run[..., 1:] << 1 << (31 - shift))
