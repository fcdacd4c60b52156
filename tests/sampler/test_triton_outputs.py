"""Triton's forced tokens, logprobs and sampling masks, on rows of several spans."""

import functools

import ml_dtypes
import numpy as np
import pytest

from tests.sampler import harness
from tests.sampler.test_triton_spans import EDGES, ON_GPU, VOCAB, assert_as_reference
from tpu_spec import Capacities, SamplingParams, Status, ThinkingTags, sample, verify
from tpu_spec import TPUSupportedSamplingMetadata as Metadata

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton")]
SEEDS = range(10 if ON_GPU else 1)
DRAFTS = 2
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def seeded(rng, requests, **options):
    params = [SamplingParams(seed=int(rng.integers(2**31)), **fields) for fields in requests]
    return Metadata.from_params(params, len(params), VOCAB, **options)


def random_logits(rng, *leading, spread=3):
    return (spread * rng.normal(size=(*leading, VOCAB))).astype(ml_dtypes.bfloat16)


def test_a_tag_is_forced_across_spans_past_a_grammar_and_allowed_ids():
    tags = ThinkingTags(start=[7], end=EDGES[-1:], forced_end=EDGES[2:])
    requests = [
        {"thinking_token_budget": 0, "allowed_token_ids": [9], "presence_penalty": 1},
        {"thinking_token_budget": 3, "top_k": 1},
        {"trace_decode_token_ids": EDGES[:3], "top_p": 0.5},
    ]
    rng = np.random.default_rng(0)
    meta = seeded(rng, requests, prompt_token_ids=[[7, *EDGES[2:5]], [7, 1, 1], []], thinking_tags=tags)
    grammar = np.tile(harness.bitmask([9], VOCAB), (3, DRAFTS + 1, 1))
    drafts = np.array([EDGES[5:7], [9, EDGES[2]], EDGES[:2]])
    logits = random_logits(rng, 3, DRAFTS + 1)
    expected = assert_as_reference(verify, logits, drafts, meta, grammar_bitmask=grammar)
    assert expected.token_ids.tolist() == [EDGES[5:], [9, *EDGES[2:4]], EDGES[:3]]


@pytest.mark.parametrize(
    "mode", ["raw", "processed_logprobs", *map(exhaustive, ("processed", "raw_logits", "processed_logits"))]
)
def test_listed_ids_and_greedy_rows_are_scored_in_each_mode(mode):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        logits = random_logits(rng, 5)
        logits[4] = np.where(np.isin(np.arange(VOCAB), EDGES[4:6]), np.inf, 0)  # too many ties to list
        best = np.argsort(-logits.astype(np.float32), axis=1)
        listed = [[*row[:60:2], *EDGES, row[0], *rng.integers(VOCAB, size=89)] for row in best]
        requests = [
            {"temperature": 0.7, "top_k": 40, "min_p": 0.001, "logprob_token_ids": listed[0]},
            {"temperature": 0, "min_p": 0.5, "logprobs": 40},
            {"temperature": 0, "bad_words_token_ids": [best[2, :1]], "logprob_token_ids": listed[2][:33]},
            {"temperature": 2, "logprobs": 3},
            {"temperature": 0, "logprob_token_ids": EDGES},
        ]
        meta = seeded(rng, requests, capacities=Capacities(max_logprobs=128))
        expected = assert_as_reference(sample, logits, meta, logprobs_mode=mode)
        assert expected.logprobs.top_token_ids[0].tolist() == listed[0]


def test_penalties_round_as_the_references_do_since_that_can_decide_a_tie():
    rng = np.random.default_rng(0)
    ids = rng.choice(VOCAB, 128, replace=False)
    request = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
    history = {"prompt_token_ids": [ids[:64]], "output_token_ids": [np.repeat(ids[32:], np.arange(96) % 10)]}
    meta = seeded(
        rng, [request | {"logprob_token_ids": ids}], capacities=Capacities(max_logprobs=128), **history
    )
    run = functools.partial(sample, random_logits(rng, 1), meta, logprobs_mode="processed_logits")
    ours, theirs = (run(implementation=name).logprobs.top_logprobs for name in ("triton", "reference"))
    np.testing.assert_array_equal(ours, theirs)


# The spread of the logits, the request, and the size of its kept set where that is known.
MASK_CASES = [
    (3, {"top_k": 50, "top_p": 0.95, "logprobs": 2}, None),  # a ranked list
    (3, {"top_k": 300, "logit_bias": dict.fromkeys(EDGES, 20)}, 300),  # a longer list
    (3, {"top_k": 1024}, 1024),  # too long to pair
    (3, {"top_k": 1025, "logprobs": 2}, 0),
    (0, {"top_k": 100}, 100),  # more ties than a list holds
    (3, {"top_p": 0.9}, None),
    (1, {"min_p": 0.1}, None),
    (3, {"temperature": 0}, 1),
    (3, {"allowed_token_ids": EDGES}, len(EDGES)),
    (3, {}, 0),
]


def test_masks_are_exact_up_to_the_capacity_however_the_edge_was_found():
    spreads, requests, sizes = zip(*MASK_CASES, strict=True)
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        logits = np.stack([random_logits(rng, spread=spread) for spread in spreads])
        expected = assert_as_reference(sample, logits, seeded(rng, requests), return_sampling_mask=True)
        for size, mask, status in zip(sizes, expected.sampling_mask, expected.status, strict=True):
            assert size in (None, (mask >= 0).sum())
            assert status == (Status.OK if mask[0] >= 0 else Status.SAMPLING_MASK_FULL)


@pytest.mark.parametrize("method", ["block", exhaustive("coupled"), exhaustive("rejection")])
def test_verify_masks_what_it_emits_and_stops_before_a_kept_set_that_is_too_large(method):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        logits = random_logits(rng, 3, DRAFTS + 1, spread=1)
        drafts = rng.integers(VOCAB, size=(3, DRAFTS))
        np.put_along_axis(logits[:, :DRAFTS], drafts[:, :, None], 30, axis=2)
        logits[..., EDGES] = 10
        logits[1, 1] = logits[1, 2] = np.where(np.arange(VOCAB) < 21, 10, 0)
        drafter, drafts[2, 0] = logits[:, :DRAFTS].copy(), 5
        drafter[2, 0, 5] = 40  # the target rejects this one
        requests = [{"min_p": 0.3, "frequency_penalty": 0.1, "logprobs": 1}] * 3
        meta = seeded(rng, requests, capacities=Capacities(max_sampling_mask=20))
        options = {"draft_logits": drafter, "method": method, "max_chunk_bytes": 1}
        expected = assert_as_reference(verify, logits, drafts, meta, return_sampling_mask=True, **options)
        assert expected.num_sampled.tolist() == [3, 1, 1]
        assert expected.status.tolist() == [0, Status.SAMPLING_MASK_FULL, 0]
        assert expected.sampling_mask[0, 2, :9].tolist() == [*EDGES, -1]
