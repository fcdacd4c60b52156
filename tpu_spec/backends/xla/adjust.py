"""Masks, bias and penalties: all that changes the logits before the temperature applies.

Each stage is skipped at run time unless a row uses it, and lists are walked only as far as they are filled.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends.batch import Batch, Shard, words_from
from tpu_spec.metadata import history, layout
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, WORD_PLACE_SHIFT, Settings, Tables
from tpu_spec.noise import LANES

_ENTRIES_PER_STEP = 64


def is_needed(batch: Batch) -> jax.Array:  # bool[]
    settings = batch.rows.settings
    counts = settings.num_biases | settings.num_bad_word_tokens | settings.min_tokens_left
    return jnp.any(counts | settings.has_allowed_ids | settings.has_penalties) | _restricts(
        batch.grammar_bitmask
    )


def adjust(logits: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:  # f32[R, columns], bool[R]
    """Returns the adjusted logits, and the rows whose history has outgrown its table.

    `min_tokens` gives way if it would leave nothing. A shard cannot know that, so there it never does.
    """
    if batch.tables is None:
        return logits, jnp.zeros(len(logits), bool)
    rows, shard, first_id = batch.rows, batch.shard, batch.shard.first_id if batch.shard else 0
    packed, tables = rows.packed, jax.tree.map(lambda x: x[rows.request], batch.tables)
    if num_drafts := rows.drafts.shape[1]:
        earlier = jnp.where(jnp.arange(num_drafts) < rows.offset[:, None], rows.drafts, -1)
        packed, changed = history.append_tokens(packed, tables, earlier)
        tables = tables._replace(**changed)
    settings, grammar = layout.unpack_settings(packed), batch.grammar_bitmask

    def ban_by_bitmask(logits: jax.Array) -> jax.Array:
        words = tables.disallowed
        if grammar is not None:
            words |= ~words_from(grammar.reshape(len(logits), -1), None, words.shape[1])
        return jnp.where(_unpack_bits(words, shard, logits.shape[1]), _banned(logits), logits)

    def ban_bad_words(logits: jax.Array) -> jax.Array:
        return _edit(logits, settings.num_bad_word_tokens, _completing_bad_words(tables) - first_id, _banned)

    def ban_stop_tokens(logits: jax.Array) -> jax.Array:
        stop_ids = packed[:, layout.FIRST_STOP_COLUMN :]
        banned = _edit(
            logits, (settings.min_tokens_left > 0) * stop_ids.shape[1], stop_ids - first_id, _banned
        )
        return banned if shard else jnp.where((banned > -jnp.inf).any(axis=1, keepdims=True), banned, logits)

    logits = _when(jnp.any(settings.has_allowed_ids) | _restricts(grammar), ban_by_bitmask, logits)
    logits = _when(jnp.any(settings.num_bad_word_tokens), ban_bad_words, logits)
    logits = _edit(logits, settings.num_biases, tables.bias_ids - first_id, _biased, tables.bias_values)
    logits = _when(jnp.any(settings.has_penalties), lambda x: _penalise(x, settings, tables, shard), logits)
    logits = _when(jnp.any(settings.min_tokens_left), ban_stop_tokens, logits)
    return logits, settings.num_distinct_outputs > tables.output_ids.shape[1]


def _when(is_used: jax.Array, stage: Callable[[jax.Array], jax.Array], logits: jax.Array) -> jax.Array:
    return lax.cond(is_used, stage, lambda x: x, logits)


def _restricts(grammar_bitmask: jax.Array | None) -> jax.Array:
    return jnp.array(False) if grammar_bitmask is None else jnp.any(grammar_bitmask != -1)


def _banned(logits: jax.Array) -> jax.Array:
    """A NaN survives every mask: it fails its row whatever else the request asks for."""
    return jnp.where(jnp.isnan(logits), logits, -jnp.inf)


def _unpack_bits(words: jax.Array, shard: Shard | None, width: int) -> jax.Array:  # bool[R, width]
    def unpack(words: jax.Array) -> jax.Array:
        return ((words[:, :, None] >> jnp.arange(32)) & 1 != 0).reshape(len(words), -1)

    def tile_by_tile(words: jax.Array) -> jax.Array:
        """A TPU's compiler unrolls this reshape, which for a whole row takes it many seconds."""
        tiles = jnp.pad(words, ((0, 0), (0, -words.shape[1] % LANES))).reshape(len(words), -1, LANES)
        return lax.map(unpack, tiles.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(words), -1)[:, :width]

    words = words_from(words, shard, layout.bitmask_words(width))
    return lax.platform_dependent(words, tpu=tile_by_tile, default=lambda x: unpack(x)[:, :width])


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


def _completing_bad_words(tables: Tables) -> jax.Array:  # i32[R, N]
    """Returns the last token of each word whose other tokens end the output, and -1 elsewhere."""
    tokens, places = tables.bad_words % MAX_VOCAB_SIZE, tables.bad_words >> WORD_PLACE_SHIFT
    seen = jnp.take_along_axis(tables.recent_outputs, jnp.maximum(places - 2, 0), axis=1) - 1
    is_last = places == 1
    misses = jnp.cumsum((places > 1) & (seen != tokens), axis=1)
    # A word is complete when the running count of misses has not grown since the word before it ended.
    earlier = jnp.pad(lax.cummax(jnp.where(is_last, misses, 0), axis=1)[:, :-1], ((0, 0), (1, 0)))
    return jnp.where(is_last & (misses == earlier), tokens, -1)


def _penalise(logits: jax.Array, settings: Settings, tables: Tables, shard: Shard | None) -> jax.Array:
    repetition = settings.repetition_penalty[:, None]

    def repeated(logit: jax.Array) -> jax.Array:
        # A GPU's division is not exact, so a row without the penalty must not go through it.
        return jnp.where((logit > 0) & (repetition != 1), logit / repetition, logit * repetition)

    def generated(logit: jax.Array, token_id: jax.Array, count: jax.Array) -> jax.Array:
        word = jnp.take_along_axis(tables.in_prompt, token_id // 32, axis=1, mode="clip")
        logit = jnp.where((word >> (token_id % 32)) & 1, logit, repeated(logit))
        return logit - settings.frequency_penalty[:, None] * count - settings.presence_penalty[:, None]

    logits = jnp.where(_unpack_bits(tables.in_prompt, shard, logits.shape[1]), repeated(logits), logits)
    columns = tables.output_ids - (shard.first_id if shard else 0)
    return _edit(
        logits, settings.num_distinct_outputs, columns, generated, tables.output_ids, tables.output_counts
    )
