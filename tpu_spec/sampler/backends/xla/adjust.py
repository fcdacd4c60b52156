"""Masks, bias and penalties: all that changes the logits before the temperature applies.

Each stage is skipped at run time unless a row uses it, and lists are walked only as far as they are filled.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES
from tpu_spec.metadata.layout import Settings, Tables, bitmask_words
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, tables_of
from tpu_spec.sampler.backends.batch import Batch
from tpu_spec.sampler.backends.masks import Masks, resized

_ENTRIES_PER_STEP = 64


def needs_adjusting(batch: Batch) -> jax.Array:  # bool[]
    settings, masks = settings_of(batch.meta), Masks(batch.meta, batch.grammar_bitmask, batch)
    has_bans = masks.has_hard_bans | masks.has_soft_bans
    return jnp.any(settings.num_biases | settings.has_penalties) | has_bans.any()


def history_overflowed(meta: TPUSupportedSamplingMetadata) -> jax.Array:  # bool[R]
    return settings_of(meta).num_distinct_outputs > tables_of(meta).output_ids.shape[1]


def adjust_logits(
    logits: jax.Array,  # f32[R, V]
    meta: TPUSupportedSamplingMetadata,  # R rows
    grammar_bitmask: jax.Array | None,  # i32 or u32 [R, >=V / 32]
) -> jax.Array:  # f32[R, V]
    settings, tables, masks = settings_of(meta), tables_of(meta), Masks(meta, grammar_bitmask)
    num_words = bitmask_words(logits.shape[1])

    def ban(logits: jax.Array, words: jax.Array) -> jax.Array:
        return jnp.where(_unpack_bits(words[0], logits.shape[1]), _banned(logits), logits)

    def ban_if_a_token_is_left(logits: jax.Array) -> jax.Array:
        banned = ban(logits, masks.with_soft_bans(jnp.zeros(masks.shape(num_words), jnp.int32)))
        return jnp.where((banned > -jnp.inf).any(axis=1, keepdims=True), banned, logits)

    logits = _when(masks.has_hard_bans.any(), lambda x: ban(x, masks.hard_bans(num_words)), logits)
    logits = _edit(logits, settings.num_biases, tables.bias_ids, _biased, tables.bias_values)
    logits = _when(jnp.any(settings.has_penalties), lambda x: _penalise(x, settings, tables), logits)
    return _when(masks.has_soft_bans.any(), ban_if_a_token_is_left, logits)


def _when(is_used: jax.Array, stage: Callable[[jax.Array], jax.Array], logits: jax.Array) -> jax.Array:
    return lax.cond(is_used, stage, lambda x: x, logits)


def _banned(logits: jax.Array) -> jax.Array:
    """A NaN survives every mask: it fails its row whatever else the request asks for."""
    return jnp.where(jnp.isnan(logits), logits, -jnp.inf)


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


def _penalise(logits: jax.Array, settings: Settings, tables: Tables) -> jax.Array:
    repetition = settings.repetition_penalty[:, None]
    prompt_words = resized(tables.in_prompt, bitmask_words(logits.shape[1]), 0)

    def repeated(logit: jax.Array) -> jax.Array:
        # A GPU's division is not exact, so a row without the penalty must not go through it.
        return jnp.where((logit > 0) & (repetition != 1), logit * (1 / repetition), logit * repetition)

    def generated(logit: jax.Array, token_id: jax.Array, count: jax.Array) -> jax.Array:
        word = jnp.take_along_axis(prompt_words, token_id // 32, axis=1, mode="clip")
        logit = jnp.where((word >> (token_id % 32)) & 1, logit, repeated(logit))
        return logit - settings.frequency_penalty[:, None] * count - settings.presence_penalty[:, None]

    logits = jnp.where(_unpack_bits(prompt_words, logits.shape[1]), repeated(logits), logits)
    ids = tables.output_ids
    return _edit(logits, settings.num_distinct_outputs, ids, generated, ids, tables.output_counts)
