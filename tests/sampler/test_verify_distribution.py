"""Whole outputs of a small Markov target, speculated over several rounds, follow the enumerated truth."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracle
from tpu_spec import (
    Capacities,
    SamplingParams,
    TPUSupportedSamplingMetadata,
    processed_logits,
    sample,
    verify,
)
from tpu_spec.core import noise

pytestmark = pytest.mark.slow

VOCAB, LENGTH, DRAFTS, ROWS = 4, 4, 3, 4096
TARGET = np.random.default_rng(5).normal(0, 0.4, (VOCAB, VOCAB)).astype(np.float32)
# Half of the drafts are too likely and half too rare, so `block` often looks past a draft that it rejects.
DRAFTER = TARGET + np.float32([1, 0, 1, 0])
REQUEST = SamplingParams(
    temperature=0.9,
    top_k=3,
    top_p=0.93,
    min_p=0.03,
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    presence_penalty=0.2,
    logit_bias={1: 0.4},
    bad_words_token_ids=[[2, 2, 1]],
    max_tokens=LENGTH,
)
# The drafter has a filter of its own and no penalties, so q differs from p in shape and in support.
DRAFT_REQUEST = SamplingParams(temperature=0.9, top_p=0.9)
SMALL = Capacities(max_bad_words_tokens=4, max_bad_word_length=4, max_logprobs=1)


@functools.cache
def truth():
    def probability(output):
        steps = (
            oracle.probabilities(TARGET[[0, *output][i]], REQUEST, prompt=[0], output=output[:i])[token]
            for i, token in enumerate(output)
        )
        return np.prod(list(steps))

    return np.array([probability(output) for output in itertools.product(range(VOCAB), repeat=LENGTH)])


@functools.cache
def metadata(request):
    """Every eighth request is greedy."""
    params = [
        dataclasses.replace(request, seed=row, temperature=0.9 if row % 8 else 0) for row in range(ROWS)
    ]
    return TPUSupportedSamplingMetadata.from_params(
        params, ROWS, VOCAB, prompt_token_ids=[[0]] * ROWS, capacities=SMALL
    )


def speculate(method, *, with_draft_logits=True, fresh_stream=True, implementation="xla", repeats=40):
    """Returns the p-value of the outputs, and the tokens that the first round gave per request."""
    drafter_meta = metadata(DRAFT_REQUEST)
    num_drafts = jnp.where(jnp.arange(ROWS) % 5 == 0, jnp.arange(ROWS) % DRAFTS, DRAFTS)

    @jax.jit
    def one_round(meta, last, positions):
        chain, draft_logits = [last], []
        stream = positions if method == "block" and fresh_stream else 0
        for i in range(DRAFTS):
            logits = jnp.asarray(DRAFTER)[chain[-1]]
            draft_logits.append(
                jnp.where(processed_logits(logits, drafter_meta) > -jnp.inf, logits, -jnp.inf)
            )
            chain.append(
                sample(logits, drafter_meta, positions + i, stream=stream, implementation="xla").token_ids
            )
        chain = jnp.stack(chain, axis=1)
        result = verify(
            jnp.asarray(TARGET)[chain],
            jnp.where(jnp.arange(DRAFTS) < num_drafts[:, None], chain[:, 1:], -1),
            meta,
            positions,
            draft_logits=jnp.stack(draft_logits, axis=1) if with_draft_logits else None,
            method=method,
            implementation=implementation,
        )
        newest = result.token_ids[jnp.arange(ROWS), result.num_sampled - 1]
        return (
            meta.advance(result.token_ids),
            jnp.maximum(newest, 0),
            positions + result.num_sampled,
            result.token_ids,
        )

    outputs, first_round = [], []
    for repeat in range(repeats):
        state, rounds = (
            (metadata(REQUEST), jnp.zeros(ROWS, jnp.int32), jnp.full(ROWS, 10 * repeat + 1, jnp.int32)),
            [],
        )
        for _ in range(LENGTH):
            *state, token_ids = one_round(*state)
            rounds.append(np.asarray(token_ids))
        tokens = np.concatenate(rounds, axis=1)
        outputs.append(tokens[tokens >= 0].reshape(ROWS, LENGTH))
        first_round.append((rounds[0] >= 0).sum(axis=1))
    outputs, is_greedy = np.concatenate(outputs), np.arange(ROWS * repeats) % 8 == 0
    assert (outputs[is_greedy] == greedy_output()).all()
    counts = np.bincount(outputs[~is_greedy] @ VOCAB ** np.arange(LENGTH)[::-1], minlength=VOCAB**LENGTH)
    return oracle.chi_square_p(counts, truth()), np.mean(first_round)


def greedy_output():
    output = []
    for _ in range(LENGTH):
        output.append(
            int(oracle.adjusted_logits(TARGET[[0, *output][-1]], REQUEST, prompt=[0], output=output).argmax())
        )
    return output


def test_every_method_is_exact_and_the_ratio_tests_accept_more():
    results = {method: speculate(method) for method in ("coupled", "rejection", "block")}
    blind = {method: speculate(method, with_draft_logits=False) for method in ("rejection", "block")}
    assert all(p_value > 1e-3 for p_value, _ in [*results.values(), *blind.values()]), (results, blind)
    assert blind["rejection"][1] < results["coupled"][1] < results["rejection"][1] < results["block"][1]


def test_block_is_exact_on_the_kernels(bulk_implementation):
    assert speculate("block", implementation=bulk_implementation, repeats=1)[0] > 1e-3


@pytest.fixture
def plant(monkeypatch):
    def replace_private_key(planted):
        monkeypatch.setattr(noise, "private_key", planted)
        jax.clear_caches()

    yield replace_private_key
    jax.clear_caches()


def test_a_ratio_test_that_shares_the_drafters_noise_is_caught(plant):
    plant(lambda low, high, stream, position: noise.row_key(low, high, stream * 0, position))
    assert speculate("rejection")[0] < 1e-6


def test_block_with_the_same_uniforms_in_every_round_is_caught(plant):
    private_key = noise.private_key
    plant(lambda low, high, stream, position: private_key(low, high, stream * 0, position))
    assert speculate("block")[0] < 1e-6


def test_block_with_the_same_draft_stream_in_every_round_is_caught():
    assert speculate("block", fresh_stream=False)[0] < 1e-6


def test_the_ratio_test_recovers_the_target_over_200000_seeds():
    p, q, rows, counts = np.log(np.float32([0.2, 0.5, 0.3])), np.log(np.float32([0.6, 0.3, 0.1])), 20_000, 0
    for first in range(0, 200_000, rows):
        params = [SamplingParams(seed=seed) for seed in range(first, first + rows)]
        meta, positions = (
            TPUSupportedSamplingMetadata.from_params(params, rows, 3, capacities=SMALL),
            np.zeros(rows, int),
        )
        drafts = sample(np.tile(q, (rows, 1)), meta, positions).token_ids[:, None]
        result = verify(
            np.tile(p, (rows, 2, 1)),
            drafts,
            meta,
            positions,
            draft_logits=np.tile(q, (rows, 1, 1)),
            method="rejection",
        )
        counts += np.bincount(result.token_ids[:, 0], minlength=3)
        assert (result.num_sampled == 2).mean() == pytest.approx(0.6, abs=0.015)
    np.testing.assert_allclose(counts / 200_000, [0.2, 0.5, 0.3], atol=0.005)
