"""Gumbel noise as a pure function of (seed, stream, position, token id).

Gumbel = -log E with E exponential, and E is built on two levels. The ids of one span that share a lane
(id mod 128) form a group of 32. One hash gives the group's smallest E, an exponential / 32, and another
the member that holds it. Every other member adds an exponential of its own. By memorylessness all E are
independent standard exponentials, and a group's best logit with its smallest E bounds the whole group,
so the kernels make noise for a few groups only.

The hashes use nothing but uint32 operators, so they run on NumPy arrays, on JAX arrays and inside Pallas.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

LANES = 128
GROUP_SIZE = 32
SPAN = LANES * GROUP_SIZE
# Token ids are below 2^30, so these bits keep a group's two counters apart from every member's.
MINIMUM_TAG = 1 << 30
HOLDER_TAG = 1 << 31
GOLDEN = 0x9E3779B9
PRIVATE_LOW, PRIVATE_HIGH = 0x6A09E667, 0xBB67AE85
# Below this, four terms of a series give -log(1 - u) to float32 precision.
SERIES_LIMIT = 2.0**-5
LARGEST_UNIFORM = 1 - 2.0**-24

Words = TypeVar("Words", jax.Array, np.ndarray)  # uint32
Key = tuple[jax.Array, jax.Array]


def mix(words: Words) -> Words:
    """A bijection in which every input bit reaches every output bit: MurmurHash3's finalizer."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def row_key(seed_low: Words, seed_high: Words, stream: Words, position: Words) -> tuple[Words, Words]:
    """Returns 64 bits that differ for every stream and position of a seed, and for every seed at one."""
    left, right = _scramble(seed_low, seed_high)
    return _scramble(left ^ position, right ^ stream)


def _scramble(left: Words, right: Words) -> tuple[Words, Words]:
    for round_number in range(1, 5):  # a Feistel network, so no two inputs collide
        left, right = right, left ^ mix(right + np.uint32(GOLDEN * round_number % 2**32))
    return left, right


def random_bits(key: tuple[Words, Words], counters: Words) -> Words:
    return mix(mix(counters ^ key[0]) + key[1])


def group_of(token_ids: Words) -> Words:
    """Returns the lowest id of each token's group."""
    return token_ids & np.uint32(2**32 - 1 - (SPAN - LANES))


def holder_of(key: tuple[Words, Words], groups: Words) -> Words:
    """Returns the id that holds each group's smallest exponential."""
    return groups | (random_bits(key, groups | np.uint32(HOLDER_TAG)) & np.uint32(SPAN - LANES))


def minimum_bits(key: tuple[Words, Words], groups: Words) -> Words:
    return random_bits(key, groups | np.uint32(MINIMUM_TAG))


def uniform(bits: jax.Array) -> jax.Array:  # u32 -> f32
    """Returns (bits + 0.5) / 2^32, strictly between 0 and 1. Small values keep all 32 bits."""
    # In halves, because a TPU converts only signed integers.
    high = (bits >> 16).astype(jnp.int32).astype(jnp.float32)
    low = (bits & 0xFFFF).astype(jnp.int32).astype(jnp.float32)
    return jnp.minimum(high * 2.0**-16 + (low + 0.5) * 2.0**-32, LARGEST_UNIFORM)


def exponential(bits: jax.Array) -> jax.Array:  # u32 -> f32
    """Returns -log(1 - u). Small values win draws, so they do not rely on a chip's own logarithm."""
    u = uniform(bits)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return jnp.where(u < SERIES_LIMIT, series, -jnp.log(1 - u))


def group_minimum(key: Key, groups: jax.Array) -> jax.Array:  # u32 -> f32
    """Returns each group's smallest exponential. Its -log is the group's largest Gumbel."""
    return exponential(minimum_bits(key, groups)) * (1 / GROUP_SIZE)


def member_gumbel(key: Key, token_ids: jax.Array, minimum: jax.Array, holder: jax.Array) -> jax.Array:
    """Returns the noise of tokens whose groups' minimum and holder are at hand."""
    own = jnp.where(token_ids == holder, 0.0, exponential(random_bits(key, token_ids)))
    return -jnp.log(minimum + own)


def gumbel(key: Key, token_ids: jax.Array) -> jax.Array:  # u32 -> f32
    """Returns the noise of any tokens."""
    groups = group_of(token_ids)
    return member_gumbel(key, token_ids, group_minimum(key, groups), holder_of(key, groups))


def row_gumbel(key: Key, vocab_size: int) -> jax.Array:  # key: u32[R, 1] each -> f32[R, V]
    """Returns the noise of every token, hashing each group once."""
    token_ids = jnp.arange(vocab_size, dtype=jnp.uint32)
    if vocab_size < SPAN:
        return gumbel(key, token_ids)
    starts = jnp.arange(0, vocab_size, SPAN, dtype=jnp.uint32)
    groups = (starts[:, None] + token_ids[:LANES]).reshape(-1)

    def spread(per_group: jax.Array) -> jax.Array:
        # Without the barrier XLA fuses the group's hashes back into every member.
        per_group = jax.lax.optimization_barrier(per_group).reshape(-1, len(starts), 1, LANES)
        return jnp.repeat(per_group, GROUP_SIZE, axis=2).reshape(len(per_group), -1)[:, :vocab_size]

    return member_gumbel(key, token_ids, spread(group_minimum(key, groups)), spread(holder_of(key, groups)))


def private_key(seed_low: Words, seed_high: Words, stream: Words, position: Words) -> tuple[Words, Words]:
    """Returns a key that no `stream` of this seed can give, for noise that a drafter must not share."""
    return row_key(seed_low ^ np.uint32(PRIVATE_LOW), seed_high ^ np.uint32(PRIVATE_HIGH), stream, position)


def row_uniform(key: Key) -> jax.Array:  # u32[R] each -> f32[R]
    """Returns one uniform per key, from a counter that its Gumbel noise does not use."""
    return uniform(random_bits(key, jnp.full_like(key[0], np.uint32(MINIMUM_TAG | HOLDER_TAG))))
