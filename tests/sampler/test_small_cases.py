"""Small inputs that break samplers, on every back end."""

import jax
import numpy as np
import pytest

from tests.sampler.harness import GREEDY, INF, NAN, distribution, run_sample, tokens
from tpu_spec import SamplingParams, Status, TPUSupportedSamplingMetadata, sample

EVERY_PATH = [
    GREEDY,
    SamplingParams(seed=1),
    SamplingParams(seed=2, top_k=2),
    SamplingParams(seed=3, top_p=0.5, temperature=1e30),
    SamplingParams(seed=4, min_p=0.5, temperature=1e-30),
]


def test_a_nan_fails_its_row_alone(implementation):
    rows = [[1, NAN, 0]] * 5 + [[0, 3, 1], [INF, NAN]]
    out = run_sample(rows, [*EVERY_PATH, GREEDY, GREEDY], implementation)
    assert out.token_ids.tolist() == [-1] * 5 + [1, -1, 0]
    assert out.status.tolist() == [Status.NAN_LOGITS] * 5 + [0, Status.NAN_LOGITS, 0]


def test_no_mask_hides_a_nan(implementation):
    params = [
        SamplingParams(allowed_token_ids=[0]),
        SamplingParams(bad_words_token_ids=[[1]]),
        SamplingParams(logit_bias={1: -INF}),
        SamplingParams(min_tokens=1, stop_token_ids=[1]),
    ]
    assert tokens([[1, NAN, 0]] * 4, params, implementation) == [-1] * 4


def test_the_lowest_infinite_logit_wins(implementation):
    assert tokens([[1, INF, 7, INF]] * 5, EVERY_PATH, implementation) == [1] * 5


def test_a_banned_infinite_logit_is_just_banned(implementation):
    params = [
        SamplingParams(allowed_token_ids=[0, 2]),
        SamplingParams(bad_words_token_ids=[[1]]),
        SamplingParams(logit_bias={1: -INF}),
    ]
    assert tokens([[1, INF, INF]] * 3, params, implementation) == [2] * 3


def test_a_row_with_nothing_left_fails(implementation):
    rows, params = [[-INF]] * 5 + [[0, 3, 1]], [*EVERY_PATH, SamplingParams(allowed_token_ids=[0])]
    out = run_sample(rows, params, implementation, grammars=[None] * 5 + [{1}])
    assert out.token_ids.tolist()[:6] == [-1] * 6
    assert out.status.tolist()[:6] == [Status.NO_TOKEN_LEFT] * 6


def test_min_tokens_yields_only_when_nothing_else_is_left(implementation):
    params = [SamplingParams(temperature=0, min_tokens=4, stop_token_ids=[2])] * 2
    assert tokens([[0, 1, 2]] * 2, params, implementation, grammars=[{2}, {0, 2}]) == [2, 0]


def test_ignore_eos_frees_the_end_token_from_min_tokens(implementation):
    params = [SamplingParams(temperature=0, min_tokens=4, ignore_eos=flag) for flag in (False, True)]
    assert tokens([[0, 1, 2]] * 2, params, implementation, eos_token_ids=[2]) == [1, 2]


def test_padding_columns_are_never_picked_or_counted(implementation):
    params = [SamplingParams(temperature=0, logprobs=4)] + [SamplingParams(seed=s) for s in range(7)]
    meta = TPUSupportedSamplingMetadata.from_params(params, 8, 3)
    out = sample(np.float32([[-3, -1, -2, 9]] * 8), meta, np.arange(8), implementation=implementation)
    assert out.token_ids[0] == 1
    assert set(out.token_ids.tolist()) <= {0, 1, 2}
    assert out.logprobs.top_token_ids[0, :4].tolist() == [1, 2, 0, -1]
    np.testing.assert_allclose(np.exp(out.logprobs.top_logprobs[0]).sum(), 1, atol=1e-6)


CUT_OFFS = [
    *[([0, 0, 0, 0], {"top_k": k}, [1 / 4] * 4) for k in (0, -1, 4, 9, 12, 2**40)],
    ([1, 2, 1, 1], {"top_k": 2}, [0.269, 0.731, 0, 0]),
    ([1, 4, 4], {"temperature": 0}, [0, 1, 0]),
    ([1, 4, 4], {"top_k": 1}, [0, 1, 0]),
    ([1, 4, 4], {"top_p": 1e-300}, [0, 1, 0]),
    ([1, 4, 4], {"min_p": 1}, [0, 1 / 2, 1 / 2]),
    ([0, 0, 0, 0], {"top_p": 0.5}, [1 / 2, 1 / 2, 0, 0]),
    ([0, 0, 0, 0], {"top_p": 0.51}, [1 / 3, 1 / 3, 1 / 3, 0]),
    ([0, 0, 0, 0], {"top_p": 1}, [1 / 4] * 4),
    ([0] * 10, {"top_p": 0.3}, [1 / 3] * 3 + [0] * 7),
    ([0, 0, 0, 0, 0], {"top_k": 4, "top_p": 0.5}, [1 / 2, 1 / 2, 0, 0, 0]),
    ([0, 0, -1, -1, -1], {"min_p": 0.5, "top_p": 0.5}, [1, 0, 0, 0, 0]),
    ([-0.0, 0.0, -0.0], {"top_k": 2}, [1 / 2, 1 / 2, 0]),
    ([0, 1e-6], {"temperature": 1e-6}, [0.269, 0.731]),
    ([20, 30, 30], {"temperature": 1e-7}, [0, 1 / 2, 1 / 2]),
    ([20, 30, 30], {"temperature": 1e-38}, [0, 1 / 2, 1 / 2]),
    ([20, -INF, 30], {"temperature": 1e300}, [1 / 2, 0, 1 / 2]),
]


@pytest.mark.parametrize(("row", "fields", "expected"), CUT_OFFS)
def test_processed_logits_at_cut_offs(row, fields, expected):
    np.testing.assert_allclose(distribution(row, SamplingParams(**fields)), expected, atol=1e-3)


@pytest.mark.parametrize(("row", "fields", "expected"), CUT_OFFS)
def test_draws_at_cut_offs_cover_the_kept_set_and_no_more(implementation, row, fields, expected):
    params = [SamplingParams(**fields, seed=seed) for seed in range(8)]
    drawn = {t for position in range(2) for t in tokens([row] * 8, params, implementation, position=position)}
    assert drawn == set(np.flatnonzero(expected))


def test_float16_does_not_overflow_at_tiny_temperatures(implementation):
    params = [SamplingParams(temperature=t, seed=s) for t in (1e-5, 1e-30) for s in range(4)]
    assert tokens([[20, 30, 29]] * 8, params, implementation, dtype=np.float16) == [1] * 8


def test_a_seed_gives_its_token_in_any_row_beside_any_requests(implementation):
    row, seeded = [0.0] * 12, SamplingParams(seed=7, top_p=0.9)
    others = [
        SamplingParams(),
        SamplingParams(top_k=3),
        GREEDY,
        SamplingParams(logprobs=1, presence_penalty=1),
    ]
    for position in range(4):
        alone = tokens([row], [seeded], implementation, position=position)
        crowded = tokens([row] * 8, [*others, GREEDY, seeded, *others[:2]], implementation, position=position)
        assert crowded[5] == alone[0]


def test_a_subnormal_logit_counts_as_zero_except_on_a_gpu(implementation):
    is_on_gpu = implementation != "reference" and jax.default_backend() == "gpu"
    assert tokens([[0, 1e-40]], [GREEDY], implementation) == [1 if is_on_gpu else 0]
