"""Masks, bias and penalties: all that changes the logits before the temperature applies.

Each stage is skipped at run time unless a row uses it, and lists are walked only as far as they are filled.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, WORD_PLACE_SHIFT, Settings, Tables, bitmask_words
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    settings_of,
    stop_token_ids_of,
    tables_of,
)

_ENTRIES_PER_STEP = 64


def needs_adjusting(settings: Settings, grammar_bitmask: jax.Array | None) -> jax.Array:  # bool[]
    counts = settings.num_biases | settings.num_bad_word_tokens | settings.min_tokens_left
    return jnp.any(counts | settings.has_allowed_ids | settings.has_penalties) | _restricts(grammar_bitmask)


def history_overflowed(meta: TPUSupportedSamplingMetadata) -> jax.Array:  # bool[R]
    return settings_of(meta).num_distinct_outputs > tables_of(meta).output_ids.shape[1]


def adjust_logits(
    logits: jax.Array,  # f32[R, V]
    meta: TPUSupportedSamplingMetadata,  # R rows
    grammar_bitmask: jax.Array | None,  # i32 or u32 [R, >=V / 32]
) -> jax.Array:  # f32[R, V]
    settings, tables = settings_of(meta), tables_of(meta)

    def hold_back_stop_tokens(logits: jax.Array) -> jax.Array:
        stop_token_ids = stop_token_ids_of(meta)
        num_entries = jnp.where(settings.min_tokens_left > 0, stop_token_ids.shape[1], 0)
        without_stops = _edit(logits, num_entries, stop_token_ids, _banned)
        return jnp.where((without_stops > -jnp.inf).any(axis=1, keepdims=True), without_stops, logits)

    logits = _when(
        jnp.any(settings.has_allowed_ids) | _restricts(grammar_bitmask),
        lambda x: _apply_bitmasks(x, disallowed_words(meta, grammar_bitmask, x.shape[1])),
        logits,
    )
    logits = _when(
        jnp.any(settings.num_bad_word_tokens),
        lambda x: _edit(x, settings.num_bad_word_tokens, completing_bad_words(tables), _banned),
        logits,
    )
    logits = _edit(logits, settings.num_biases, tables.bias_ids, _biased, tables.bias_values)
    logits = _when(jnp.any(settings.has_penalties), lambda x: _penalise(x, settings, tables), logits)
    return _when(jnp.any(settings.min_tokens_left), hold_back_stop_tokens, logits)


def _when(is_used: jax.Array, stage: Callable[[jax.Array], jax.Array], logits: jax.Array) -> jax.Array:
    return lax.cond(is_used, stage, lambda x: x, logits)


def _restricts(grammar_bitmask: jax.Array | None) -> jax.Array:
    return jnp.array(False) if grammar_bitmask is None else jnp.any(~grammar_bitmask != 0)


def _banned(logits: jax.Array) -> jax.Array:
    """A NaN survives every mask: it fails its row whatever else the request asks for."""
    return jnp.where(jnp.isnan(logits), logits, -jnp.inf)


def disallowed_words(
    meta: TPUSupportedSamplingMetadata,
    grammar_bitmask: jax.Array | None,
    width: int,
) -> jax.Array:  # i32[R, width / 32]
    """Returns a bit for each token that the grammar or `allowed_token_ids` leaves out."""
    fill = -settings_of(meta).has_allowed_ids[:, None]
    disallowed = _words_for(tables_of(meta).disallowed, width, fill)
    if grammar_bitmask is None:
        return disallowed
    return disallowed | ~_words_for(lax.bitcast_convert_type(grammar_bitmask, jnp.int32), width, 0)


def _apply_bitmasks(logits: jax.Array, disallowed: jax.Array) -> jax.Array:
    return jnp.where(_unpack_bits(disallowed, logits.shape[1]), _banned(logits), logits)


def _words_for(words: jax.Array, width: int, fill: jax.Array | int) -> jax.Array:
    """Returns the bitmask of `width` tokens. Past the end of `words` it holds `fill`."""
    count = bitmask_words(width)
    missing = jnp.broadcast_to(fill, (len(words), max(count - words.shape[1], 0)))
    return jnp.concatenate([words[:, :count], missing], axis=1)


def _unpack_bits(words: jax.Array, vocab_size: int) -> jax.Array:  # i32[R, V / 32] -> bool[R, V]
    def unpack(words: jax.Array) -> jax.Array:
        return ((words[:, :, None] >> jnp.arange(32)) & 1 != 0).reshape(len(words), -1)

    def tile_by_tile(words: jax.Array) -> jax.Array:
        """A TPU's compiler unrolls this reshape, which for a whole row takes it many seconds."""
        tiles = jnp.pad(words, ((0, 0), (0, -words.shape[1] % LANES))).reshape(len(words), -1, LANES)
        return lax.map(unpack, tiles.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(words), -1)[:, :vocab_size]

    return lax.platform_dependent(words, tpu=tile_by_tile, default=lambda x: unpack(x)[:, :vocab_size])


def _edit(
    logits: jax.Array,  # f32[R, V]
    num_entries: jax.Array,  # i32[R]
    token_ids: jax.Array,  # i32[R, N]; ids outside the logits are skipped
    change: Callable[..., jax.Array],
    *per_entry: jax.Array,  # [R, N] each
) -> jax.Array:
    """Replaces the logit of each listed id by `change(logit, *its entries)`."""
    width = token_ids.shape[1]
    step = min(_ENTRIES_PER_STEP, width)
    rows = jnp.arange(len(logits))[:, None]

    def edit_some(index: jax.Array, logits: jax.Array) -> jax.Array:
        start = jnp.minimum(index * step, width - step)
        ids, *entries = (lax.dynamic_slice_in_dim(x, start, step, axis=1) for x in (token_ids, *per_entry))
        entry = start + jnp.arange(step)
        is_due = (entry >= index * step) & (entry < num_entries[:, None]) & (ids >= 0)
        listed = logits.at[rows, jnp.where(is_due, ids, logits.shape[1])]
        return listed.set(change(listed.get(mode="clip"), *entries), mode="drop")

    return lax.fori_loop(0, -(-jnp.minimum(num_entries.max(), width) // step), edit_some, logits)


def _biased(logit: jax.Array, bias: jax.Array) -> jax.Array:
    return jnp.where(bias == -jnp.inf, _banned(logit), logit + bias)


def completing_bad_words(tables: Tables) -> jax.Array:  # i32[R, N]
    """Returns the last token of each word whose other tokens end the output, and -1 elsewhere."""
    tokens, places = tables.bad_words % MAX_VOCAB_SIZE, tables.bad_words >> WORD_PLACE_SHIFT
    seen = jnp.take_along_axis(tables.recent_outputs, jnp.maximum(places - 2, 0), axis=1) - 1
    is_last = places == 1
    misses = jnp.cumsum((places > 1) & (seen != tokens), axis=1)
    # A word is complete when the running count of misses has not grown since the word before it ended.
    earlier = jnp.pad(lax.cummax(jnp.where(is_last, misses, 0), axis=1)[:, :-1], ((0, 0), (1, 0)))
    return jnp.where(is_last & (misses == earlier), tokens, -1)


def _penalise(logits: jax.Array, settings: Settings, tables: Tables) -> jax.Array:
    repetition = settings.repetition_penalty[:, None]
    prompt_words = _words_for(tables.in_prompt, logits.shape[1], 0)

    def repeated(logit: jax.Array) -> jax.Array:
        # A GPU's division is not exact, so a row without the penalty must not go through it.
        return jnp.where((logit > 0) & (repetition != 1), logit / repetition, logit * repetition)

    def generated(logit: jax.Array, token_id: jax.Array, count: jax.Array) -> jax.Array:
        word = jnp.take_along_axis(prompt_words, token_id // 32, axis=1, mode="clip")
        logit = jnp.where((word >> (token_id % 32)) & 1, logit, repeated(logit))
        return logit - settings.frequency_penalty[:, None] * count - settings.presence_penalty[:, None]

    logits = jnp.where(_unpack_bits(prompt_words, logits.shape[1]), repeated(logits), logits)
    ids = tables.output_ids
    return _edit(logits, settings.num_distinct_outputs, ids, generated, ids, tables.output_counts)
