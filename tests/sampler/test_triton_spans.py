"""The Triton kernels on rows of several spans, where programs must agree and shortcuts come into play."""

import jax
import ml_dtypes
import numpy as np
import pytest

from tests.sampler import harness
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.core.noise import SPAN, gumbel, row_key

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton", "batch_of_either_size")]
ON_GPU = jax.default_backend() == "gpu"
VOCAB, ROWS, DRAFTS = 2 * SPAN + 77, 16 if ON_GPU else 3, 2
SEEDS = range(20 if ON_GPU else 1)
# Either side of the ends of words and spans.
EDGES = [0, 31, 32, SPAN - 1, SPAN, 2 * SPAN - 1, 2 * SPAN, VOCAB - 1]


@pytest.fixture(params=["small", "large"])
def batch_of_either_size(request, monkeypatch):
    """The two have first launches of their own."""
    monkeypatch.setattr("tpu_spec.triton_kernels.launch._FEW_SPANS", 10**6 if request.param == "small" else 0)
    if ON_GPU:  # the interpreter lists its launches anew in each call
        jax.clear_caches()


def assert_as_reference(function, *arguments, **options):
    drawn, expected = (
        function(*arguments, implementation=name, **options) for name in ("triton", "reference")
    )
    for ours, theirs in zip(jax.tree.leaves(drawn), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    return expected


def requests_that_touch(likely, rng):
    """Each list changes some of the likely tokens, so a change that is lost shows in the logprobs."""

    def some(count):
        return rng.choice(likely, count, replace=False).tolist()

    outputs = [[*some(6), *some(6), *rng.integers(VOCAB, size=150).tolist()] for _ in range(ROWS)]
    params = [
        SamplingParams(
            **({"top_k": 30}, {"top_p": 0.9}, {"top_k": 12, "min_p": 0.01})[row % 3],
            seed=int(rng.integers(2**31)),
            repetition_penalty=1.1371,  # round values make exact ties, which rounding then decides
            frequency_penalty=0.3137,
            presence_penalty=-0.2191,
            logit_bias=dict(zip(some(5), rng.normal(size=5), strict=True)),
            allowed_token_ids=[*some(30), *range(0, VOCAB, 3)] if row % 3 == 1 else None,
            bad_words_token_ids=[some(1), [outputs[row][-1], *some(1)], some(2)],
            stop_token_ids=some(2),
            min_tokens=1000,
            logprobs=32,
        )
        for row in range(ROWS)
    ]
    prompts = [[*some(8), *rng.integers(VOCAB, size=(20, 3000)[row % 2]).tolist()] for row in range(ROWS)]
    return TPUSupportedSamplingMetadata.from_params(
        params, ROWS, VOCAB, prompt_token_ids=prompts, output_token_ids=outputs
    )


def test_penalties_and_masks_reach_every_span():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        likely = np.union1d(EDGES, rng.integers(VOCAB, size=32))
        logits = rng.normal(size=(ROWS, DRAFTS + 1, VOCAB))
        logits[..., likely] += 9
        masks = [harness.bitmask(rng.choice(VOCAB, 2 * VOCAB), VOCAB) for _ in range(ROWS * (DRAFTS + 1))]
        logits, meta = logits.astype(ml_dtypes.bfloat16), requests_that_touch(likely, rng)
        options = {
            "grammar_bitmask": np.reshape(masks, (ROWS, DRAFTS + 1, -1)),
            "logprobs_mode": "processed",
            "stream": np.arange(ROWS),
        }
        # Drafts that will be accepted, so that later rows must count them as output.
        drafts, positions = np.full((ROWS, DRAFTS), -1), np.arange(ROWS)
        for place in range(DRAFTS):
            drawn = verify(logits, drafts, meta, positions, implementation="reference", **options)
            drafts[:, place] = drawn.token_ids[:, place]
        expected = assert_as_reference(verify, logits, drafts, meta, positions, **options)
        assert expected.num_sampled.tolist() == [DRAFTS + 1] * ROWS


@pytest.mark.parametrize(
    ("spread", "filters"),
    [
        (4, {"top_k": 150, "top_p": 0.7}),  # bounds on the top k's mass settle most draws
        (2, {"top_k": 200, "top_p": 0.9}),  # and here few
        (2, {"top_k": 130}),
        (0.3, {"top_p": 0.6}),  # only the tail's mass does
        (0, {"top_p": 0.5}),
        (3, {}),  # the spans' own winners do
        (1, {"min_p": 0.3}),
        (0, {"temperature": 0}),
    ],
)
def test_draws_that_are_checked_by_bounds_are_the_references(spread, filters):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        logits = (spread * rng.normal(size=(ROWS, VOCAB))).astype(ml_dtypes.bfloat16)
        params = [SamplingParams(**filters, seed=int(rng.integers(2**31))) for _ in range(ROWS)]
        meta = TPUSupportedSamplingMetadata.from_params(params, ROWS, VOCAB)
        assert_as_reference(sample, logits, meta, np.arange(ROWS))


def test_a_near_tie_of_perturbed_scores_goes_as_in_the_reference():
    """The two are closer than a span's notes can tell, in one span and in two."""
    seeds, leads = np.arange(4), np.float32([2e-5, -2e-5, 2e-5, -2e-5])
    pairs = np.array([[5, 900], [5, 900], [7, SPAN + 3], [7, SPAN + 3]], np.uint32)
    words = seeds.astype(np.uint32)[:, None]
    gumbels = np.asarray(gumbel(row_key(words, 0 * words, 0 * words, 0 * words), jax.numpy.asarray(pairs)))
    logits = np.full((4, VOCAB), -40, np.float32)
    np.put_along_axis(logits, pairs.astype(int), np.stack([leads, 0 * leads], axis=1) - gumbels, axis=1)
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(seed=int(x)) for x in seeds], 4, VOCAB)
    expected = assert_as_reference(sample, logits, meta, 0 * seeds)
    assert expected.token_ids.tolist() == [5, 900, 7, SPAN + 3]
