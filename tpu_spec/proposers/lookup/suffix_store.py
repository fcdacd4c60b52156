"""A bounded store of what the model wrote after each context: one hash table, on the device.

Each output token is entered once for each of a few context lengths. One hash of the context picks the entry,
and a second is added to the token. Subtracting it again gives a number outside the vocabulary, nearly always,
if another context wrote the entry. Newer entries overwrite older ones, and a wrong one only costs a draft.

Scopes use the one table in orders of their own, and each adds its own number too. So to one scope the entries
of another are noise, and which of its own it loses says nothing of the other's text.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.core.noise import mix
from tpu_spec.proposers.lookup.ngram import Match

CONTEXT_LENGTHS = (2, 3, 5, 9, 24)
MAX_CONTEXT = CONTEXT_LENGTHS[-1]
# With this many, a token that has been followed by a whole store of others still has 3 in 5 of its entries.
_ENTRIES_PER_TOKEN = 2 * len(CONTEXT_LENGTHS)


def store_shape(num_tokens: int) -> jax.ShapeDtypeStruct:
    side = math.isqrt(num_tokens * _ENTRIES_PER_TOKEN)  # `_shuffled` needs a square
    return jax.ShapeDtypeStruct((side * side,), jnp.uint32)


def remember(
    store: jax.Array,  # u32[N]
    token_ids: jax.Array,  # i32[B, L]
    lengths: jax.Array,  # i32[B]
    num_new: jax.Array,  # i32[B], at most `max_new`
    max_new: int,
    scopes: jax.Array | None = None,  # as in `TargetStep`
) -> jax.Array:
    """Enters the last `num_new` tokens of each sequence."""
    tail = _tail(token_ids, lengths, max_new + MAX_CONTEXT)
    contexts = jnp.stack([tail[:, back + 1 :][:, :MAX_CONTEXT] for back in range(max_new)], axis=1)
    places, keys = _hashes(contexts, len(store), scopes)
    is_new = (jnp.arange(max_new)[None] < num_new[:, None]) & _shares(scopes)
    places = jnp.where(is_new[:, :, None], places, len(store))
    entries = keys + tail[:, :max_new, None].astype(jnp.uint32)
    # Where two writes meet, `set` would let either win, and the chips of a mesh must agree.
    return store.at[places].set(0, mode="drop").at[places].max(entries, mode="drop")


def recall(
    store: jax.Array,  # u32[N]
    token_ids: jax.Array,  # i32[B, L]
    lengths: jax.Array,  # i32[B]
    num_drafts: int,
    vocab_size: int,
    scopes: jax.Array | None = None,
) -> Match:
    """Continues each sequence token by token, each time from the longest context that the store knows."""

    def extend(context: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        places, keys = _hashes(context, len(store), scopes)
        candidates = store[places] - keys
        is_known = (candidates < vocab_size) & _shares(scopes)
        known = jnp.where(is_known, np.array([CONTEXT_LENGTHS], np.int32), 0)
        length = known.max(axis=1, keepdims=True)
        is_longest = (known == length) & (length > 0) & (context[:, :1] >= 0)
        token = jnp.where(is_longest, candidates.astype(jnp.int32), -1).max(axis=1, keepdims=True)
        return jnp.concatenate([token, context[:, :-1]], axis=1), (length[:, 0], token[:, 0])

    # On a GPU a loop's own launches take longer than these lookups.
    context, unroll = _tail(token_ids, lengths, MAX_CONTEXT), jax.default_backend() == "gpu"
    _, (match_lengths, drafts) = lax.scan(extend, context, length=num_drafts, unroll=unroll)
    return Match(match_lengths[0], drafts.T)


def _tail(token_ids: jax.Array, lengths: jax.Array, count: int) -> jax.Array:  # i32[B, count]
    """Returns each sequence's last tokens, newest first, and -1 before its start."""
    places = lengths[:, None] - 1 - jnp.arange(count)[None]
    tokens = jnp.take_along_axis(token_ids, places, axis=1, mode="clip")
    return jnp.where(places >= 0, tokens, -1).astype(jnp.int32)


def _shares(scopes: jax.Array | None) -> jax.Array | bool:  # bool[B, 1]
    return scopes is None or (scopes != 0).any(axis=1, keepdims=True)


def _hashes(
    contexts: jax.Array,  # i32[B, ..., MAX_CONTEXT], newest first
    num_entries: int,
    scopes: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:  # i32 and u32 [B, ..., context lengths]
    salts = np.random.default_rng(0).integers(0, 2**32, (2, 1, MAX_CONTEXT), np.uint32)
    is_inside = np.arange(MAX_CONTEXT) < np.array(CONTEXT_LENGTHS)[:, None]
    tokens = contexts.reshape(-1, 1, 1, MAX_CONTEXT).astype(jnp.uint32)
    sums = jnp.where(is_inside[None, None], mix(tokens ^ salts[None]), 0).sum(axis=-1, dtype=jnp.uint32)
    places, keys = (sums[:, index].reshape(*contexts.shape[:-1], -1) for index in range(2))
    places %= np.uint32(num_entries)
    if scopes is not None:
        words = [word.reshape(-1, *[1] * (places.ndim - 1)) for word in scopes.T]
        places, keys = _shuffled(places, num_entries, words), sum(words, keys)
    return places.astype(jnp.int32), keys


def _shuffled(places: jax.Array, num_entries: int, words: list[jax.Array]) -> jax.Array:
    """A Feistel network. Since it is a permutation, a scope's own contexts collide alike under any words."""
    side = np.uint32(math.isqrt(num_entries))
    row, column = places // side, places % side
    for word in words:
        row, column = column, (row + mix(column ^ word) % side) % side
    return row * side + column
