"""Checks that need a GPU's size and speed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracle
from tests.sampler.harness import GREEDY, TAGS
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample
from tpu_spec.bench import workloads

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def tail_draws(vocab_size, tail_logit, num_draws, implementation, rows=2000):
    """Returns the draws that miss id 0, which has a logit of 0."""
    logits = jnp.full((rows, vocab_size), tail_logit, jnp.float32).at[:, 0].set(0)
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(seed=s) for s in range(rows)], rows)
    steps = (
        sample(logits, meta, np.full(rows, p), implementation=implementation)
        for p in range(num_draws // rows)
    )
    drawn = np.concatenate([out.token_ids for out in steps])
    return drawn[drawn != 0]


@pytest.mark.parametrize("name", ["triton", "xla"])
def test_tokens_19_nats_down_are_drawn(name):
    assert abs(len(tail_draws(131_072, -19, 100_000, name)) - 73.4) < 3.5 * 8.6


def test_150000_tokens_that_share_a_ten_thousandth_are_drawn_at_that_rate():
    misses = tail_draws(150_001, np.log(1e-4 / (1 - 1e-4) / 150_000), 10_000_000, "triton")
    print(f"{len(misses)} tail draws of 10,000,000; 1,000 expected")
    assert abs(len(misses) - 1000) < 3.5 * 1000**0.5
    assert oracle.chi_square_p(np.bincount((misses - 1) // 7500), np.full(20, 1 / 20)) > 1e-3


@pytest.mark.parametrize("name", ["triton", "xla"])
def test_more_than_two_to_the_31_logits(name):
    rows, vocab_size = 16_400, 131_072
    logits = jax.jit(lambda: (jnp.arange(vocab_size) == jnp.arange(rows)[:, None]).astype(jnp.bfloat16))()
    for request in (GREEDY, SamplingParams(temperature=0, logprobs=0)):
        meta = TPUSupportedSamplingMetadata.from_params([request] * rows, rows, vocab_size)
        out = sample(logits, meta, np.zeros(rows, np.int32), implementation=name)
        np.testing.assert_array_equal(out.token_ids, np.arange(rows))


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("case", workloads.CASES)
def test_the_benchmarks_cases_give_the_references_results(case, has_masks):
    logits = workloads.CASES[case].reshape(workloads.widen(workloads.synthetic_rows(), 48, 151_936))
    meta = TPUSupportedSamplingMetadata.from_params(**workloads.CASES[case].requests(logits))
    for positions in np.arange(2 * 48).reshape(2, 48):
        drawn, expected = (
            sample(logits, meta, positions, implementation=name, return_sampling_mask=has_masks)
            for name in ("triton", "reference")
        )
        for ours, theirs in zip(jax.tree.leaves(drawn), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4)


def test_the_automatic_choice_is_triton_with_masks_and_a_budget():
    params = [SamplingParams(top_k=50, thinking_token_budget=0, logprob_token_ids=[2, 3])] * 8
    history = {"prompt_token_ids": [[2, 3]] * 8, "thinking_tags": TAGS}
    meta = TPUSupportedSamplingMetadata.from_params(params, 8, 151_936, **history)
    run = jax.jit(functools.partial(sample, return_sampling_mask=True))
    logits = jnp.zeros((8, 151_936), jnp.bfloat16)
    assert "triton_kernel_call_ffi" in run.lower(logits, meta).as_text()
    assert run(logits, meta).sampling_mask[:, :2].tolist() == [[TAGS.forced_end[0], -1]] * 8
