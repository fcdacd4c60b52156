"""Bans tokens in the copy of the row: by grammar, `allowed_token_ids`, bad words and `min_tokens`.

-inf is exact in every dtype, so all that follows is unchanged.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, WORD_PLACE_SHIFT
from tpu_spec.noise import LANES
from tpu_spec.pallas_kernels import bitmasks, tiles
from tpu_spec.pallas_kernels.logits import Logits, tile_at
from tpu_spec.pallas_kernels.requests import Requests


def ban(row: Logits, requests: Requests, words_ref: Any) -> None:
    """`min_tokens` gives way if it would leave nothing. A shard cannot know that, so there it never does."""
    settings, is_wanted, has_grammar = requests.settings, requests.is_wanted, requests.work.has_grammar
    has_bitmask = (settings.has_allowed_ids | (0 if has_grammar is None else has_grammar)) != 0
    num_bad_word_tokens = jnp.where(is_wanted, settings.num_bad_word_tokens, 0)
    any_bitmask, any_bad_words, any_stops = (
        tiles.any_row(is_wanted & has_bitmask),
        tiles.any_row(num_bad_word_tokens > 0),
        tiles.any_row(requests.bans_stop_tokens),
    )
    pl.when(any_bitmask)(lambda: _ban_by_bitmask(row, requests, words_ref))
    pl.when(any_bad_words)(lambda: _ban_bad_words(row, requests, num_bad_word_tokens))
    pl.when(any_stops)(lambda: _ban_stop_tokens(row, requests))


def banned(logits: jax.Array, is_banned: Any = True) -> jax.Array:
    return jnp.minimum(logits, jnp.where(is_banned, -jnp.inf, jnp.inf))  # a NaN survives every mask


def _ban_tokens(row: Logits, requests: Requests, token_ids: jax.Array) -> None:
    row.edit(requests.columns_of(token_ids), None, banned, per_trip=4)


def _ban_by_bitmask(row: Logits, requests: Requests, words_ref: Any) -> None:
    requests.fetch("disallowed")
    if requests.grammar_in_hbm is not None:
        pltpu.sync_copy(requests.grammar_in_hbm, words_ref)

    def words_of(span: jax.Array) -> jax.Array:
        words = tile_at(requests.table("disallowed"), span)
        return words if requests.grammar_in_hbm is None else words | ~tile_at(words_ref, span)

    bitmasks.rewrite_marked(row, words_of, banned, words_ref)


def _ban_bad_words(row: Logits, requests: Requests, num_entries: jax.Array) -> None:
    """A word's last token is banned if, since the word before it ended, no token differed from the output."""
    requests.fetch("bad_words", "recent_outputs")
    lanes = tiles.lanes()

    def ban_some(last_event: jax.Array, entries: jax.Array) -> jax.Array:
        token_ids, places = entries & (MAX_VOCAB_SIZE - 1), entries >> WORD_PLACE_SHIFT
        differs = (places > 1) & (_output_from_end(requests, places - 2) != token_ids)
        # An event is even where a word ends, and odd where a token differs. A running maximum finds the last.
        events = jnp.where(differs, 2 * lanes + 3, jnp.where(places == 1, 2 * lanes + 2, last_event))
        for shift in range(LANES.bit_length() - 1):
            events = jnp.maximum(events, tiles.take_lanes(events, jnp.maximum(lanes - (1 << shift), 0)))
        before = jnp.where(lanes == 0, last_event, tiles.take_lanes(events, lanes - 1))
        _ban_tokens(row, requests, jnp.where((places == 1) & (before & 1 == 0), token_ids, -1))
        return tiles.take_lanes(events, jnp.full(tiles.TILE, LANES - 1)) & 1

    requests.fold_tiles(num_entries, ["bad_words"], ban_some, 0 * lanes)


def _output_from_end(requests: Requests, age: jax.Array) -> jax.Array:
    """Returns the output's token that `age` others follow, or -1."""
    recent, place = requests.table("recent_outputs"), age - requests.work.offset
    token_ids = jnp.full(tiles.TILE, -1)
    for index in range(recent.shape[1] // LANES):
        token_ids = jnp.where(
            place >= index * LANES, tiles.take_lanes(tile_at(recent, index), place) - 1, token_ids
        )
    for index, draft in enumerate(requests.earlier_drafts):
        token_ids = jnp.where((place < 0) & (place == -1 - index), draft, token_ids)
    return token_ids


def _ban_stop_tokens(row: Logits, requests: Requests) -> None:
    is_early = requests.bans_stop_tokens
    if requests.work.first_id is None:
        is_early &= _has_other_token(row, requests)
    for token_ids in requests.stop_token_ids:
        _ban_tokens(row, requests, jnp.where(is_early, token_ids, -1))


def _has_other_token(row: Logits, requests: Requests) -> jax.Array:
    """Says whether a token is left that is neither a stop token nor banned by its bias."""
    is_early = requests.bans_stop_tokens

    def ban_by_bias(_: None, token_ids: jax.Array, biases: jax.Array) -> None:
        _ban_tokens(row, requests, jnp.where(biases == -jnp.inf, token_ids, -1))

    num_biases = jnp.where(is_early, requests.settings.num_biases, 0)
    requests.fold_tiles(num_biases, ["bias_ids", "bias_values"], ban_by_bias, None)
    num_left = row.count(lambda _, run: run > -jnp.inf)
    for token_ids in requests.stop_token_ids:
        num_left -= tiles.row_count(row.each_at(jnp.where(is_early, token_ids, -1)) > -jnp.inf)
    return num_left > 0
