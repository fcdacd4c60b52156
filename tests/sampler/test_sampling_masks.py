"""Sampling masks, `logprob_token_ids` and vLLM's logprobs modes, on every back end."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.sampler import hard_rows, harness
from tests.sampler.hard_rows import assert_same
from tests.sampler.harness import DRAFTS, GREEDY, INF, NAN, ROWS
from tests.sampler.real_rows import PENALTIES, RAISING
from tpu_spec import Capacities, SamplingParams, Status, TPUSupportedSamplingMetadata, sample, verify

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
ROW, SMALL = [1.0, 3.0, 0.0, 3.0, 2.0, 1.0], Capacities(max_sampling_mask=4)


@pytest.fixture(params=["reference", "xla", exhaustive("pallas"), exhaustive("triton")])
def quick_implementation(request):
    """The kernels compile for long, and the comparisons with the reference below cover them."""
    if request.param == "triton":
        request.getfixturevalue("triton")
    return request.param


def ids_of(mask):
    mask = np.asarray(mask).tolist()
    ids = [token for token in mask if token >= 0]
    assert mask == ids + [-1] * (len(mask) - len(ids))
    return ids


def small_sample(rows, params, implementation, **options):
    logits = np.stack([harness.widen(row) for row in harness.padded(rows, [0])])
    meta = harness.metadata(params, capacities=SMALL)
    return jax.device_get(sample(logits, meta, implementation=implementation, **options))


def test_a_mask_is_the_kept_set_or_its_row_fails(quick_implementation):
    cases = [
        (ROW, SamplingParams(top_k=4), [0, 1, 3, 4], Status.OK),  # of two that tie, the lower id
        (ROW, SamplingParams(top_k=5, top_p=0.8), [1, 3, 4], Status.OK),
        (ROW, SamplingParams(top_k=2, logit_bias={2: 9.0, 1: -INF}), [2, 3], Status.OK),
        (ROW, SamplingParams(allowed_token_ids=[5, 2]), [2, 5], Status.OK),
        (ROW, GREEDY, [1], Status.OK),
        ([0, INF, INF], SamplingParams(), [1], Status.OK),
        (ROW, SamplingParams(top_k=5, logprobs=1), [], Status.SAMPLING_MASK_FULL),
        ([*ROW, NAN], SamplingParams(), [], Status.NAN_LOGITS),
    ]
    rows, params, masks, statuses = map(list, zip(*cases, strict=True))
    out = small_sample(rows, params, quick_implementation, return_sampling_mask=True)
    assert out.sampling_mask.shape == (ROWS, 4)
    assert list(map(ids_of, out.sampling_mask)) == masks
    assert out.status.tolist() == statuses
    assert all(token in (mask or [-1]) for token, mask in zip(out.token_ids, masks, strict=True))
    assert out.logprobs.sampled[6] == -INF


def test_verify_stops_before_a_position_that_keeps_too_many(quick_implementation):
    rows = [[0, 40], [0, 0, 40], [0] * 5, [40]]
    logits = np.stack([[harness.widen(row) for row in rows]] * ROWS)
    meta = harness.metadata([SamplingParams(seed=0)], capacities=SMALL)
    drafts = np.full((ROWS, DRAFTS), [1, 2, 0])
    out = verify(logits, drafts, meta, return_sampling_mask=True, implementation=quick_implementation)
    assert (harness.emitted(out), out.status[0]) == ([1, 2], Status.SAMPLING_MASK_FULL)
    assert list(map(ids_of, out.sampling_mask[0])) == [[0, 1], [0, 1, 2], [], []]
    assert (out.sampling_mask[1:] == -1).all()


def log_softmax(logits):
    return np.subtract(logits, np.logaddexp.reduce(logits))


BIASED = np.array([1.0, 3.0, 4.0, 3.0, 2.0, 1.0])
KEPT = np.array([-INF, 1.5, 2.0, -INF, -INF, -INF])


@pytest.mark.parametrize(
    ("mode", "random", "greedy"),
    [
        ("raw", log_softmax(ROW), log_softmax(ROW)),
        ("raw_logits", np.array(ROW), np.array(ROW)),
        ("processed", log_softmax(KEPT), np.array([-INF, -INF, 0, -INF, -INF, -INF])),
        ("processed_logprobs", log_softmax(KEPT), log_softmax(BIASED)),
        ("processed_logits", KEPT, BIASED),
    ],
)
def test_each_mode_gives_its_values_for_the_best_tokens_or_the_asked_ones(
    quick_implementation, mode, random, greedy
):
    asked = [5, 2, 2, 1]
    params = [
        SamplingParams(temperature=temperature, top_k=2, logit_bias={2: 4.0}, **fields)
        for temperature in (2, 0)
        for fields in ({"logprob_token_ids": asked}, {"logprobs": 3})
    ]
    out = small_sample([ROW] * 4, params, quick_implementation, logprobs_mode=mode)
    assert out.sampling_mask is None
    for row, values in enumerate([random, random, greedy, greedy]):
        best = [token for token in np.argsort(-values, kind="stable")[:3] if values[token] > -INF]
        ids, chosen = best if row % 2 else asked, values[out.token_ids[row]]
        assert ids_of(out.logprobs.top_token_ids[row]) == ids
        np.testing.assert_allclose(out.logprobs.top_logprobs[row, : len(ids)], values[ids], atol=1e-5)
        np.testing.assert_allclose(out.logprobs.sampled[row], chosen, atol=1e-5)
        assert out.logprobs.rank[row] == (values >= chosen).sum()


def test_the_flag_must_be_one():
    with pytest.raises(ValueError, match="return_sampling_mask='no'"):
        small_sample([ROW], [GREEDY], "xla", return_sampling_mask="no")


def is_slow_triton(implementation):
    return implementation == "triton" and jax.default_backend() != "gpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("sample", "processed_logits"),
        exhaustive("sample", "raw_logits"),
        exhaustive("block", "processed_logprobs"),
        exhaustive("flat coupled", "raw"),
        exhaustive("flat rejection", "processed"),
    ],
)
@pytest.mark.parametrize("implementation", ["xla", "pallas", "triton"], indirect=True)
def test_a_back_end_equals_the_reference_on_hard_rows(implementation, kind, mode):
    num_seeds, num_requests, vocab_size = (1, 4, 700) if is_slow_triton(implementation) else (12, 11, 4501)
    statuses = set()
    for seed in range(num_seeds):
        function, call = hard_rows.random_call(
            seed, kind, num_requests, vocab_size, is_usual=seed % 3 == 2, has_ids=True
        )
        run = functools.partial(function, **call, logprobs_mode=mode, return_sampling_mask=True)
        expected = run(implementation="reference")
        assert_same(run(implementation=implementation), expected)
        statuses |= set(expected.status.tolist())
    assert num_seeds == 1 or {Status.OK, Status.SAMPLING_MASK_FULL} <= statuses


REAL_REQUESTS = [
    {"top_k": 128},
    {"top_k": 128, "top_p": 0.95} | PENALTIES,
    {"top_k": 50, "top_p": 0.95, "temperature": 0.7},
    {"top_k": 128, "logit_bias": {198: 1.5}} | RAISING,
    {"top_k": 20, "bad_words_token_ids": [[28], [260]]} | PENALTIES,
    {"temperature": 0} | PENALTIES,
    {"top_k": 1024, "temperature": 1.2},
    {"top_k": 100, "min_p": 0.001},
    {"top_k": 1000, "top_p": 0.98} | PENALTIES,
]


def real_call(logits, method, turn):
    """Each turn gives every row another request. Every position has the same row, so drafts often stand."""
    rng, (num_rows, vocab_size) = np.random.default_rng(turn), logits.shape
    best_first = np.argsort(-logits.astype(np.float32), axis=1)
    params = [
        SamplingParams(**REAL_REQUESTS[(row + turn) % len(REAL_REQUESTS)], seed=row)
        for row in range(num_rows)
    ]
    for row in range(0, num_rows, 2):
        ids = [*best_first[row, :200:20], *rng.integers(vocab_size, size=10)]
        params[row] = dataclasses.replace(
            params[row], **{"logprob_token_ids": ids} if row % 4 else {"logprobs": 20}
        )
    history = {"prompt_token_ids": best_first[:, 1:512:4], "output_token_ids": best_first[:, :256:3]}
    meta = TPUSupportedSamplingMetadata.from_params(params, num_rows, vocab_size, **history)
    if method is None:
        return functools.partial(sample, logits, meta)
    target = np.repeat(logits[:, None], 3, axis=1)
    drafter = (target[:, 1:] + rng.normal(0, 0.5, target[:, 1:].shape)).astype(logits.dtype)
    return functools.partial(
        verify, target, drafter.argmax(axis=2), meta, draft_logits=drafter, method=method
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mode", "num_rows", "num_turns"),
    [
        ("coupled", "processed_logprobs", 16, 1),
        exhaustive(None, "processed", 64, len(REAL_REQUESTS)),
        exhaustive("coupled", "raw", 64, 2),
        exhaustive("rejection", "processed_logprobs", 64, 1),
        exhaustive("block", "processed_logits", 64, 2),
    ],
)
@pytest.mark.parametrize("implementation", ["xla", "pallas", "triton"], indirect=True)
def test_on_real_logits_masks_are_the_references_with_no_fallback_row(
    implementation, real_logits, method, mode, num_rows, num_turns
):
    is_slow = is_slow_triton(implementation)
    logits, num_split_ties, num_accepted = real_logits[: 2 if is_slow else num_rows], 0, 0
    for turn in range(num_turns):
        run = functools.partial(
            real_call(logits, method, turn), logprobs_mode=mode, return_sampling_mask=True
        )
        expected = jax.device_get(run(implementation="reference"))
        actual, num_fallbacks = run(implementation=implementation, count_fallbacks=True)
        assert_same(actual, expected)
        assert not num_fallbacks.any()
        assert not expected.status.any()
        for row, mask in zip(
            logits, expected.sampling_mask[:, 0] if method else expected.sampling_mask, strict=True
        ):
            kept = row[ids_of(mask)]
            num_split_ties += (row == kept.min()).sum() > (kept == kept.min()).sum()
        num_accepted += (expected.num_sampled > 1).sum() if method else 0
    assert is_slow or min(num_split_ties, num_accepted if method else num_rows) >= num_rows / 8


def test_no_row_is_sorted():
    function, call = hard_rows.random_call(0, "block", 8, 300)
    method = call.pop("method")
    options = {"logprobs_mode": "processed", "return_sampling_mask": True, "implementation": "xla"}
    text = jax.jit(functools.partial(function, method=method, **options)).lower(**call).as_text()
    assert not [name for name in ("stablehlo.sort", "top_k") if name in text]
