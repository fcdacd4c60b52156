"""The noise is independent standard Gumbel, along every axis and far into its tail."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests import oracle
from tests.sampler import harness
from tpu_spec import SamplingParams, sample
from tpu_spec.core import noise
from tpu_spec.metadata.sampling_metadata import with_settings
from tpu_spec.sampler.backends import reference

COUNT = 1 << 17
# Ids 1 apart are in different groups, 128 apart in one group, and 4096 apart in one lane of two spans.
AXES = ["seed_low", "seed_high", "stream", "position", "id+1", "id+128", "id+4096"]


def pairs_along(axis, gumbel=noise.gumbel):
    """Returns uniforms made from the noise at n and at the next step along the axis."""
    name, _, step = axis.partition("+")
    words = {
        name: np.full(COUNT, 7, np.uint32) for name in ("seed_low", "seed_high", "stream", "position", "id")
    }
    index, step = np.arange(COUNT, dtype=np.uint32), np.uint32(step or 1)
    first = index // step * 2 * step + index % step

    def uniforms(values):
        *key_words, ids = (jnp.asarray(values if other == name else words[other]) for other in words)
        return np.exp(-np.exp(-np.asarray(gumbel(noise.row_key(*key_words), ids), np.float64)))

    return uniforms(first), uniforms(first + step)


def independence_p(first, second):
    counts = np.histogram2d(first, second, bins=32, range=[[0, 1], [0, 1]])[0]
    return oracle.chi_square_p(counts.ravel(), np.full(32 * 32, 1 / 32**2))


@pytest.mark.parametrize("axis", AXES)
def test_neighbouring_noise_is_gumbel_and_independent(axis):
    first, second = pairs_along(axis)
    assert stats.kstest(np.concatenate([first, second]), "uniform").pvalue > 1e-3
    assert independence_p(first, second) > 1e-3


def test_the_independence_test_sees_a_group_without_a_holder():
    def planted(key, ids):
        return noise.member_gumbel(key, ids, noise.group_minimum(key, noise.group_of(ids)), jnp.uint32(2**31))

    assert independence_p(*pairs_along("id+128", planted)) < 1e-9


def test_each_member_of_a_group_wins_equally_often_and_reaches_the_groups_bound():
    words = np.arange(COUNT // 8, dtype=np.uint32)[:, None]
    key = tuple(map(jnp.asarray, noise.row_key(words, words * 0, words * 0, words * 0)))
    members = noise.gumbel(key, jnp.arange(4101, 4101 + noise.SPAN, noise.LANES, dtype=jnp.uint32))
    assert oracle.chi_square_p(np.bincount(members.argmax(axis=1)), np.full(32, 1 / 32)) > 1e-3
    np.testing.assert_array_equal(
        members.max(axis=1), -jnp.log(noise.group_minimum(key, jnp.uint32(4101)))[:, 0]
    )


def test_the_winning_tail_is_exact_down_to_the_last_bit():
    """A token with noise above g has E < exp(-g). Counting the hash's values gives that rate."""
    bits = np.unique(np.concatenate([np.arange(4096), np.geomspace(4096, 2**31, 20_000)]).astype(np.uint32))
    exact = -np.log1p(-(bits + 0.5) / 2**32)
    np.testing.assert_allclose(noise.exponential(jnp.asarray(bits)), exact, rtol=3e-6)
    smallest = (
        np.asarray(noise.exponential(jnp.arange(1 << 20, dtype=jnp.uint32)), np.float64) / noise.GROUP_SIZE
    )
    for gumbel in (13.0, 16.0, 19.0):  # 24-bit uniforms never get past 17
        rate_per_token = (smallest < np.exp(-gumbel)).sum() / 2**32 / noise.GROUP_SIZE
        assert rate_per_token == pytest.approx(-np.expm1(-np.exp(-gumbel)), rel=2e-3)


def key_that_hashes(counter, bits):
    """Solves random_bits(key, counter) == bits by undoing the last mix."""
    word = bits ^ bits >> 16
    word = word * pow(0xC2B2AE35, -1, 2**32) % 2**32
    word = (word ^ word >> 13 ^ word >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    key = np.uint32([counter]), np.uint32([word ^ word >> 16])  # mix(counter ^ counter) is 0
    assert noise.random_bits(key, np.uint32([counter])) == bits
    return key


def seed_with_key(left, right):
    """Undoes both of `row_key`'s Feistel networks, at stream 0 and position 0."""
    for round_number in (4, 3, 2, 1) * 2:
        left, right = right ^ noise.mix(left + np.uint32(noise.GOLDEN * round_number % 2**32)), left
    return left, right


def test_extreme_hashes_give_finite_noise(implementation):
    counters = [token | tag for token in (0, 1, 2) for tag in (0, noise.MINIMUM_TAG)]
    keys = [key_that_hashes(counter, bits) for counter in counters for bits in (0, 2**32 - 1)]
    left, right = (jnp.asarray(np.concatenate(words)) for words in zip(*keys, strict=True))
    assert np.isfinite(noise.row_gumbel((left[:, None], right[:, None]), 3)).all()
    low, high = seed_with_key(left, right)
    np.testing.assert_array_equal(noise.row_key(low, high, 0 * low, 0 * low), (left, right))
    meta = harness.metadata([SamplingParams()] * len(keys), rows=len(keys))
    logits = np.stack([harness.widen([0, -np.inf, -60])] * len(keys))
    meta, positions = with_settings(meta, seed_low=low, seed_high=high), np.zeros(len(keys), np.int32)
    assert not sample(logits, meta, positions, implementation=implementation).token_ids.any()


def test_float32_noise_follows_the_float64_definition():
    key, ids = (np.uint32([123]), np.uint32([456])), np.arange(10_000, dtype=np.uint32)
    actual = noise.row_gumbel(tuple(jnp.asarray(word)[:, None] for word in key), len(ids))[0]
    np.testing.assert_allclose(actual, reference.gumbel(key, ids), atol=2e-4)


def test_unseeded_requests_get_different_noise():
    draws = [harness.tokens([[0] * 12] * 8, [SamplingParams()] * 8, "xla") for _ in range(3)]
    assert len({tuple(tokens) for tokens in draws}) == 3
