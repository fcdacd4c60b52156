"""Follows a reasoning model's thinking blocks: on the host when a request joins, and then on the device.

A start tag opens a block, and either end tag closes it. A tag may have several tokens, so a row keeps a word
for each tag, whose bit j says that the sequence ends with the tag's first j + 1 tokens.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.metadata.layout import MAX_TAG_LENGTH, Settings
from tpu_spec.metadata.params import parse_non_empty_ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThinkingTags:
    """The token ids with which a model opens and closes a thinking block, at most 32 for each tag."""

    start: Sequence[int]
    end: Sequence[int]
    forced_end: Sequence[int] | None = None  # what is written when the budget runs out; by default `end`

    def __post_init__(self) -> None:
        for name, ids in vars(self).items():
            ids = self.end if name == "forced_end" and ids is None else ids
            object.__setattr__(self, name, parse_non_empty_ids(f"thinking_tags.{name}", ids, MAX_TAG_LENGTH))
        if self.start in (self.end, self.forced_end):
            raise ValueError(f"thinking_tags.start={self.start} must differ from the end tags.")

    def num_thinking_tokens(self, token_ids: Sequence[int] | np.ndarray) -> int:
        """Counts the tokens since the last start tag. Returns -1 if no block is open."""
        tokens = np.asarray(token_ids)
        opened, *closed = (_end_of_last(tag, tokens) for tag in vars(self).values())
        return len(tokens) - opened if opened > max(closed) else -1


class Progress(NamedTuple):
    """The columns of `layout.Settings` that follow the tags, i32[B] each."""

    num_thinking_tokens: Any
    start_matches: Any
    end_matches: Any
    forced_end_matches: Any

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls._make(getattr(settings, name) for name in cls._fields)

    @classmethod
    def after(cls, tokens: np.ndarray, tags: ThinkingTags) -> Self:  # i32[N]
        """Works out one row's columns on the host."""
        tail = tuple(tokens[-MAX_TAG_LENGTH:].tolist())
        matches = [
            sum((tail[-1 - j :] == tag[: j + 1]) << j for j in range(len(tag))) for tag in vars(tags).values()
        ]
        return cls(tags.num_thinking_tokens(tokens), *np.array(matches, np.uint32).view(np.int32))

    def appended(self, token: jax.Array, tags: jax.Array) -> Self:  # i32[B], or -1; `Tables.thinking_tags`
        by_tag = tags.reshape(len(tags), 3, MAX_TAG_LENGTH)
        bits = jnp.where(by_tag > 0, 1 << jnp.arange(MAX_TAG_LENGTH), 0)
        places = jnp.where(by_tag == token[:, None, None] + 1, bits, 0).sum(axis=2)
        last_bits = lax.shift_right_logical(bits.sum(axis=2), 1) + 1  # a tag's bits are its lowest
        num_tokens, *matches = self
        matches = [(word << 1 | 1) & places[:, index] for index, word in enumerate(matches)]
        is_complete = [word & last_bits[:, index] != 0 for index, word in enumerate(matches)]
        opens, closes = is_complete[0], is_complete[1] | is_complete[2]
        num_tokens = jnp.where(closes, -1, jnp.where(opens, 0, num_tokens + (num_tokens >= 0)))
        counts = (token >= 0) & (tags[:, 0] > 0)
        return jax.tree.map(
            lambda new, old: jnp.where(counts, new, old), type(self)(num_tokens, *matches), self
        )


def closing_token(settings: Settings, tags: jax.Array) -> jax.Array:  # i32[B]
    """Returns the next token of the end tag where a block has used up its budget, and elsewhere -1."""
    budget, num_written = settings.thinking_token_budget, 32 - lax.clz(settings.forced_end_matches)
    is_next = jnp.arange(MAX_TAG_LENGTH) == num_written[:, None]
    token = jnp.where(is_next, tags[:, -MAX_TAG_LENGTH:], 0).sum(axis=1) - 1
    return jnp.where((budget >= 0) & (settings.num_thinking_tokens >= budget), token, -1)


def _end_of_last(tag: Sequence[int], tokens: np.ndarray) -> int:
    """Returns the index after the tag's last occurrence, or 0."""
    starts = np.arange(len(tokens) - len(tag) + 1)
    for place, token in enumerate(tag):
        starts = starts[tokens[starts + place] == token]
    return int(starts[-1]) + len(tag) if len(starts) else 0
