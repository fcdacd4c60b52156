"""The TPU kernel is right in JAX's TPU interpreter, which has a TPU's memories, copies and semaphores.

`interpret=True` forgives a read out of bounds or of memory that nothing filled. This interpreter raises on
the first, gives NaN for the second, and finds races. It runs the kernel in the form that a TPU gets, with its
unrolled loops and masked stores.
"""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from tests.sampler import harness
from tpu_spec import Capacities, SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.sampler.backends import choice, pallas

pytestmark = pytest.mark.slow

VOCAB = 4099
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise", detect_races=True)


@pytest.fixture(autouse=True)
def _as_on_a_tpu(monkeypatch):
    monkeypatch.setitem(choice.BACKENDS["pallas"], "default", pallas.COMPILED)


def assert_equals_the_reference(call, *arguments, **options):
    expected = call(*arguments, implementation="reference", **options)
    pltpu.reset_tpu_interpret_mode_state()
    with pltpu.force_tpu_interpret_mode(STRICT):
        actual = jax.device_get(call(*arguments, implementation="pallas", **options))
    assert not interpret_pallas_call.races.races_found
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    return actual


def peaked_logits(rng, *leading):
    ranked = np.broadcast_to(20 - 2.5 * np.log(np.arange(1, VOCAB + 1)), (*leading, VOCAB))
    return rng.permuted(ranked, axis=-1).astype(ml_dtypes.bfloat16)


def random_metadata(rng, num_requests):
    params = [harness.random_request(rng, VOCAB) for _ in range(num_requests)]
    prompts, outputs = rng.integers(VOCAB, size=(2, num_requests, 5)).tolist()
    return TPUSupportedSamplingMetadata.from_params(
        params, num_requests, VOCAB, prompt_token_ids=prompts, output_token_ids=outputs
    )


@pytest.mark.parametrize(
    ("num_rows", "mode"), [pytest.param(1, "raw", marks=pytest.mark.exhaustive), (11, "processed")]
)
def test_sample(num_rows, mode):
    rng = np.random.default_rng(num_rows)
    grammar = rng.integers(-(2**31), 2**31, (num_rows, -(-VOCAB // 32)), np.int32)
    grammar[::2] = -1
    arguments = peaked_logits(rng, num_rows), random_metadata(rng, num_rows), np.arange(num_rows)
    assert_equals_the_reference(sample, *arguments, grammar_bitmask=grammar, logprobs_mode=mode)


@pytest.mark.parametrize("method", ["block", pytest.param("rejection", marks=pytest.mark.exhaustive)])
def test_verify(method):
    rng = np.random.default_rng(0)
    logits = peaked_logits(rng, 9, 3)
    drafter = (logits[:, :-1] + rng.normal(0, 0.5, (9, 2, VOCAB))).astype(ml_dtypes.bfloat16)
    arguments = logits, drafter.argmax(axis=2), random_metadata(rng, 9), np.arange(9)
    result = assert_equals_the_reference(verify, *arguments, draft_logits=drafter, method=method)
    assert {1, 3} <= set(result.num_sampled.tolist())


@pytest.mark.exhaustive
def test_masks_and_asked_ids():
    params = [
        SamplingParams(top_k=5, seed=1, presence_penalty=1, logprob_token_ids=[7, VOCAB - 1]),
        SamplingParams(temperature=0, logit_bias={3: 2.0}, logprobs=2),
        SamplingParams(allowed_token_ids=[0, 130, VOCAB - 1], seed=2),  # read from the row, in two spans
        SamplingParams(seed=3),  # too large
    ]
    meta = TPUSupportedSamplingMetadata.from_params(params, 4, VOCAB, output_token_ids=[[7]] * 4)
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    result = assert_equals_the_reference(sample, peaked_logits(np.random.default_rng(0), 4), meta, **options)
    assert (result.sampling_mask >= 0).sum(axis=1).tolist() == [5, 1, 3, 0]


@pytest.mark.exhaustive
def test_a_full_history_does_not_make_its_neighbour_read_past_the_table():
    params = [SamplingParams(seed=seed, top_k=5, frequency_penalty=1) for seed in range(2)]
    meta = TPUSupportedSamplingMetadata.from_params(
        params,
        2,
        VOCAB,
        output_token_ids=[list(range(128)), [7]],
        capacities=Capacities(max_distinct_output_tokens=128),
    ).advance(np.array([200, 7]))
    result = assert_equals_the_reference(
        sample, peaked_logits(np.random.default_rng(0), 2), meta, np.arange(2)
    )
    assert (result.token_ids >= 0).tolist() == [False, True]
