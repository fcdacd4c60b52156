"""Turns every rule that bans or forces tokens into bits. The Pallas and XLA back ends know only the bits.

A set bit bans its token: token t has bit t % 32 of word t // 32. To add a rule, write its function and list
it in `_RULES`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, WORD_PLACE_SHIFT, Settings
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    settings_of,
    stop_token_ids_of,
    tables_of,
)
from tpu_spec.metadata.thinking import closing_token
from tpu_spec.sampler.backends.batch import Batch


class Masks:
    """The bans of R rows of logits, as words i32[P, R / P, W]. Row r is at [r % P, r // P].

    A back end skips the words at run time unless a row has bans. It applies the soft ones too, except in a
    row where they would leave no token.

    Attributes:
        has_hard_bans: bool[R].
        has_soft_bans: bool[R].
    """

    def __init__(
        self,
        meta: TPUSupportedSamplingMetadata,
        grammar_bitmask: jax.Array | None,  # i32 or u32, one mask per row
        batch: Batch | None = None,  # without it `meta` has an entry for each row, which has seen its drafts
        num_positions: int = 1,  # P: 1, or each request's number of rows
    ) -> None:
        self.meta, self.grammar_bitmask = meta, grammar_bitmask
        self._batch, self._num_positions = batch, num_positions
        settings = settings_of(meta if batch is None else batch.for_each_row(meta))
        num_drafts_seen = 0 if batch is None else batch.rows.offset
        self._is_on = {rule: rule.is_on(settings, num_drafts_seen) for rule in _RULES}
        self.has_hard_bans = self.has_soft_bans = jnp.zeros(len(settings.position), bool)
        if grammar_bitmask is not None:
            self.has_hard_bans = jnp.any(~grammar_bitmask != 0, axis=-1).reshape(-1)
        for rule, is_on in self._is_on.items():
            if rule.is_soft:
                self.has_soft_bans |= is_on
            else:
                self.has_hard_bans |= is_on

    def shape(self, num_words: int) -> tuple[int, int, int]:
        return self._num_positions, len(self.has_hard_bans) // self._num_positions, num_words

    def hard_bans(self, num_words: int) -> jax.Array:
        words = jnp.zeros(self.shape(num_words), jnp.int32)
        if self.grammar_bitmask is not None:
            allowed = self.of_rows(lax.bitcast_convert_type(self.grammar_bitmask, jnp.int32))
            words |= ~resized(allowed, num_words, 0)
        for rule, is_on in self._is_on.items():
            if not rule.is_soft:
                words = rule.ban(self, words, is_on)
        return words

    def with_soft_bans(self, words: jax.Array, applies: jax.Array | bool = True) -> jax.Array:  # bool[R]
        for rule, is_on in self._is_on.items():
            if rule.is_soft:
                words = rule.ban(self, words, is_on & applies)
        return words

    def history(self) -> TPUSupportedSamplingMetadata:
        """Returns metadata with an entry for each row, which has seen the drafts before it. It is costly."""
        return self.meta if self._batch is None else self._batch.history(self._batch.rows)

    def of_rows(self, values: jax.Array) -> jax.Array:  # [R, n] -> [P, R / P, n]
        return values.reshape(-1, self._num_positions, values.shape[-1]).swapaxes(0, 1)

    def of_requests(self, values: jax.Array) -> jax.Array:  # [B, n] -> [1, R / P, n]
        if self._batch is None or self._num_positions > 1:
            return values[None]
        return self._batch.for_each_row(values)[None]


class _Rule(NamedTuple):
    parameters: tuple[str, ...]  # its fields of `SamplingParams`
    # Takes each row's settings, and how many drafts come before the row. Returns bool[R].
    is_on: Callable[[Settings, Any], jax.Array]
    # Takes the words so far, and `is_on`. It may also clear bits, so a rule that forces a token goes last.
    ban: Callable[[Masks, jax.Array, jax.Array], jax.Array]
    is_soft: bool = False


def _ban_disallowed_ids(masks: Masks, words: jax.Array, is_on: jax.Array) -> jax.Array:
    past_the_table = -settings_of(masks.meta).has_allowed_ids[:, None]
    disallowed = resized(tables_of(masks.meta).disallowed, words.shape[2], past_the_table)
    return words | masks.of_requests(disallowed)


def _ban_bad_words(masks: Masks, words: jax.Array, is_on: jax.Array) -> jax.Array:
    """Bans the last token of each word whose other tokens end the output."""

    def ban(words: jax.Array) -> jax.Array:
        tables = tables_of(masks.history())
        tokens, places = tables.bad_words % MAX_VOCAB_SIZE, tables.bad_words >> WORD_PLACE_SHIFT
        seen = jnp.take_along_axis(tables.recent_outputs, jnp.maximum(places - 2, 0), axis=1) - 1
        is_last = places == 1
        misses = jnp.cumsum((places > 1) & (seen != tokens), axis=1)
        # A word is complete when the running count of misses has not grown since the word before it ended.
        earlier = jnp.pad(lax.cummax(jnp.where(is_last, misses, 0), axis=1)[:, :-1], ((0, 0), (1, 0)))
        return _with_bits(words, masks.of_rows(jnp.where(is_last & (misses == earlier), tokens, -1)))

    return lax.cond(is_on.any(), ban, lambda words: words, words)


def _ban_stop_tokens(masks: Masks, words: jax.Array, is_on: jax.Array) -> jax.Array:
    stop_token_ids = masks.of_requests(stop_token_ids_of(masks.meta))
    return _with_bits(words, jnp.where(masks.of_rows(is_on[:, None]), stop_token_ids, -1))


def _may_be_forced(settings: Settings, num_drafts_seen: Any) -> jax.Array:
    """Whether a budget runs out depends on what the drafts are, but it cannot unless there are enough."""
    budget, most_tokens = settings.thinking_token_budget, settings.num_thinking_tokens + num_drafts_seen
    may_run_out = (settings.has_thinking_tags != 0) & (budget >= 0) & (most_tokens >= budget)
    return may_run_out | (settings.has_trace != 0)


def _force_tokens(masks: Masks, words: jax.Array, is_on: jax.Array) -> jax.Array:
    """Leaves a row only its trace's next token, or the one that closes its thinking block."""

    def force(words: jax.Array) -> jax.Array:
        history = masks.history()
        settings, tables = settings_of(history), tables_of(history)
        places = jnp.where(settings.has_trace != 0, settings.max_tokens_left - 1, -1)[:, None]
        traced = jnp.take_along_axis(tables.trace, jnp.maximum(places, 0), axis=1)
        closing = closing_token(settings, tables.thinking_tags)[:, None]
        token = masks.of_rows(jnp.where(places >= 0, traced, closing))
        only_token = jnp.where(jnp.arange(words.shape[2]) == token >> 5, ~(1 << (token & 31)), -1)
        return jnp.where(token >= 0, only_token, words)

    return lax.cond(is_on.any(), force, lambda words: words, words)


_RULES = (
    _Rule(("allowed_token_ids",), lambda settings, _: settings.has_allowed_ids > 0, _ban_disallowed_ids),
    _Rule(("bad_words_token_ids",), lambda settings, _: settings.num_bad_word_tokens > 0, _ban_bad_words),
    _Rule(("thinking_token_budget", "trace_decode_token_ids"), _may_be_forced, _force_tokens),
    _Rule(
        ("min_tokens",),
        lambda settings, seen: settings.min_tokens_left > seen,
        _ban_stop_tokens,
        is_soft=True,
    ),
)
PARAMETERS = frozenset(name for rule in _RULES for name in rule.parameters)


def resized(words: jax.Array, num_words: int, fill: jax.Array | int) -> jax.Array:
    """Cuts each row of words to this length, or lengthens it with `fill`."""
    missing = jnp.broadcast_to(fill, (*words.shape[:-1], max(num_words - words.shape[-1], 0)))
    return jnp.concatenate([words[..., :num_words], missing], axis=-1)


def _with_bits(words: jax.Array, token_ids: jax.Array) -> jax.Array:  # i32[P, B, W], i32[P, B, N] or -1
    return lax.platform_dependent(words, token_ids, tpu=set_bits_in_turn, default=scatter_bits)


def set_bits_in_turn(words: jax.Array, token_ids: jax.Array) -> jax.Array:
    """Sets one bit for each row in a pass. A TPU scatters slowly, and rows ban few tokens."""

    def largest_below(limit: jax.Array | int) -> jax.Array:  # i32[P, B, 1]
        return jnp.where(token_ids < limit, token_ids, -1).max(axis=2, keepdims=True)

    def set_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        words, token_id = state
        is_its_word = jnp.arange(words.shape[2]) == token_id >> 5
        return jnp.where(is_its_word, words | 1 << (token_id & 31), words), largest_below(token_id)

    initial = (words, largest_below(32 * words.shape[2]))
    return lax.while_loop(lambda state: jnp.any(state[1] >= 0), set_next, initial)[0]


def scatter_bits(words: jax.Array, token_ids: jax.Array) -> jax.Array:
    """Of the tokens that share a word, a scatter keeps only one. So it is repeated for the others."""
    positions, rows, _ = jnp.indices(token_ids.shape, sparse=True)
    places, bits = token_ids >> 5, 1 << (token_ids & 31)

    def scatter(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        words, is_missing = state
        index = positions, rows, jnp.where(is_missing, places, words.shape[2])
        words = words.at[index].set(words.at[index].get(mode="clip") | bits, mode="drop")
        return words, is_missing & (words.at[index].get(mode="clip") & bits == 0)

    initial = (words, (token_ids >= 0) & (places < words.shape[2]))
    return lax.while_loop(lambda state: state[1].any(), scatter, initial)[0]
