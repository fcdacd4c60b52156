"""What `verify` emits, position by position."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.sampler import harness
from tests.sampler.harness import DRAFTS, GREEDY, NAN, ROWS, VOCAB, emitted, run_verify
from tpu_spec import SamplingParams, Status, gather_drafts, sample, verify
from tpu_spec.sampler.backends import chunks

METHODS = ["coupled", "rejection", "block"]


@pytest.fixture(params=METHODS)
def check(request, implementation):
    def run(rows, drafts, params=GREEDY, **options):
        return run_verify(rows, drafts, params, implementation, method=request.param, **options)

    return run


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def test_penalties_see_earlier_drafts_and_the_next_step_sees_the_output(check):
    result, meta = check([[2.5, 1, 0]], [0, 0, 0], greedy(frequency_penalty=1))
    assert emitted(result) == [0, 0, 1]
    assert (result.num_sampled[0], result.num_rejected[0]) == (3, 1)
    # Id 0 counts twice and id 1 once: these logits become [0.5, 0.6, 0.55], then [0.5, 0.4, 0.45].
    for row, expected in (([2.5, 1.6, 0.55], 1), ([2.5, 1.4, 0.45], 0)):
        logits = np.stack([harness.widen(row)] * ROWS)
        assert sample(logits, meta.advance(result.token_ids), [0] * ROWS).token_ids[0] == expected


def test_min_tokens_counts_earlier_drafts(check):
    assert emitted(check([[0, 1, 5]], [1, 1], greedy(min_tokens=2, stop_token_ids=[2]))[0]) == [1, 1, 2]


def test_bad_words_span_the_output_and_the_drafts(check):
    rows = [[0, 5, 1], [0, 1, 5]]
    assert emitted(check(rows, [1, 2], greedy(bad_words_token_ids=[[1, 2]]), output_token_ids=[[0]])[0]) == [
        1,
        1,
    ]
    assert emitted(
        check(rows, [1, 2], greedy(bad_words_token_ids=[[0, 1, 2]]), output_token_ids=[[0]])[0]
    ) == [1, 1]
    assert emitted(
        check(rows, [1, 2], greedy(bad_words_token_ids=[[0, 1, 2]]), prompt_token_ids=[[0]])[0]
    ) == [1, 2, 2]


def test_each_position_has_its_own_grammar_mask(check):
    assert emitted(check([[3, 2, 1]], [1, 2, 1], grammars=[{1, 2}, {2}, {0, 1}])[0]) == [1, 2, 0]


def test_output_ends_with_a_stop_token_or_at_max_tokens(check):
    rows = [[0, 5, 0], [0, 0, 5], [5, 0, 0]]
    assert emitted(check(rows, [1, 2, 0])[0]) == [1, 2, 0, 0]
    assert emitted(check(rows, [1, 2, 0], greedy(stop_token_ids=[2]))[0]) == [1, 2]
    assert emitted(check(rows, [1, 2, 0], eos_token_ids=[2])[0]) == [1, 2]
    assert emitted(check(rows, [1, 2, 0], greedy(ignore_eos=True), eos_token_ids=[2])[0]) == [1, 2, 0, 0]
    result, _ = check(rows, [1, 2, 0], greedy(max_tokens=4), output_token_ids=[[7]])
    assert (result.token_ids[0].tolist(), result.num_rejected[0]) == ([1, 2, 0, -1], 1)


def test_logprobs_are_raw_and_cover_exactly_the_emitted_tokens(check):
    result, _ = check([[2, 1, 0]], [2], greedy(logit_bias={2: 5}, logprobs=1))
    assert emitted(result) == [2, 2]
    np.testing.assert_allclose(result.logprobs.sampled[0], [-2.408, -2.408, -np.inf, -np.inf], atol=1e-3)
    assert result.logprobs.rank[0].tolist() == [3, 3, 0, 0]
    assert result.logprobs.top_token_ids[0, :, 0].tolist() == [0, 0, -1, -1]


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(seed=0)])
def test_only_a_position_that_is_reached_can_fail(check, params):
    good, bad = [0, 50, 0, 0, 0], [NAN] * 5
    for rows, drafts, tokens, status in [
        ([bad], [2], [], Status.NAN_LOGITS),
        ([good, bad], [1, 1], [1], Status.NAN_LOGITS),
        ([good, bad], [2, 1], [1], Status.OK),
        ([good, bad], [], [1], Status.OK),
        ([good, [-np.inf]], [1, 1], [1], Status.NO_TOKEN_LEFT),
    ]:
        result, _ = check(rows, drafts, params)
        assert (result.token_ids[0].tolist(), result.status[0]) == (harness.padded(tokens, -1, 4), status)


@pytest.mark.parametrize("params", [greedy(presence_penalty=0.1), SamplingParams(seed=0)])
def test_drafts_end_at_the_first_gap_and_may_lie_outside_the_vocabulary(check, params):
    for drafts, tokens, num_rejected in [
        ([1, -1, 1], [1, 1], 0),
        ([1, 10**9, 1], [1, 1], 2),
        ([-1, 1], [1], 0),
    ]:
        result, _ = check([[0, 50]], drafts, params)
        assert (emitted(result), result.num_rejected[0]) == (tokens, num_rejected)


def test_padding_rows_emit_nothing(check):
    result, _ = check([[NAN]], [1, 1])
    assert (result.token_ids[1:] == -1).all()
    assert not np.any([result.num_sampled[1:], result.num_rejected[1:], result.status[1:]])


def test_coupled_emits_what_sample_would_with_every_parameter_on(implementation):
    rng, num_accepted = np.random.default_rng(0), 0
    for _ in range(4):
        params = [harness.random_request(rng, VOCAB, logprobs=3, stop_token_ids=[]) for _ in range(ROWS)]
        logits = np.array(
            [[harness.widen(rng.normal(0, 2, VOCAB)) for _ in range(DRAFTS + 1)] for _ in params]
        )
        masks, positions = np.full((ROWS, DRAFTS + 1, 1), -1, np.int32), rng.integers(0, 1000, ROWS)
        meta = advanced = harness.metadata(params, prompt_token_ids=rng.integers(0, VOCAB, (ROWS, 3)))
        steps = []
        for i in range(DRAFTS + 1):
            steps.append(sample(logits[:, i], advanced, positions + i, implementation="reference"))
            advanced = advanced.advance(steps[-1].token_ids)
        expected = jax.tree.map(lambda *values: np.stack(values, axis=1), *steps)
        first_wrong = rng.integers(0, DRAFTS + 1, ROWS)
        drafts = (expected.token_ids[:, :-1] + (np.arange(DRAFTS) == first_wrong[:, None])) % VOCAB
        result = verify(logits, drafts, meta, positions, grammar_bitmask=masks, implementation=implementation)
        is_emitted = np.arange(DRAFTS + 1) <= first_wrong[:, None]
        np.testing.assert_array_equal(result.token_ids, np.where(is_emitted, expected.token_ids, -1))
        for actual, wanted in zip(
            jax.tree.leaves(result.logprobs), jax.tree.leaves(expected.logprobs), strict=True
        ):
            np.testing.assert_allclose(actual[is_emitted], wanted[is_emitted], atol=1e-5)
        num_accepted += first_wrong.sum()
    assert num_accepted > 20


@pytest.mark.parametrize("method", METHODS)
def test_flat_rows_in_small_chunks_give_the_dense_result(method):
    rng = np.random.default_rng(1)
    for _ in range(6):
        params = [harness.random_request(rng, VOCAB) for _ in range(ROWS - 1)]
        meta, positions = harness.metadata(params), rng.integers(0, 1000, ROWS)
        logits = np.array(
            [[harness.widen(rng.normal(0, 3, VOCAB)) for _ in range(DRAFTS + 1)] for _ in range(ROWS)]
        )
        num_rows = np.append(rng.integers(1, DRAFTS + 2, ROWS - 1), 0)
        is_row = np.arange(DRAFTS + 1) < num_rows[:, None]
        drafts = logits[:, :-1, :VOCAB].argmax(axis=2)
        masks = rng.integers(-(2**31), 2**31, (ROWS, DRAFTS + 1, 1), np.int32) | 0b11011011011
        shared = {"method": method, "draft_logits": 2 * logits[:, :-1]}
        dense = verify(
            logits, np.where(is_row[:, 1:], drafts, -1), meta, positions, grammar_bitmask=masks, **shared
        )

        def flat(array, is_row=is_row):
            return np.concatenate([array[is_row], array[~is_row]])

        cu_num_logits = np.append(0, num_rows.cumsum())
        ragged = verify(
            flat(logits),
            drafts,
            meta,
            positions,
            grammar_bitmask=flat(masks),
            cu_num_logits=cu_num_logits,
            max_chunk_bytes=330_000,
            **shared,
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ragged, dense)
    assert chunks.rows_per_chunk(330_000, VOCAB, meta, DRAFTS + 1) == 8


@pytest.mark.parametrize(
    ("needed", "starts"), [([], []), ([4, 5, 8, 9], [3, 3, 3, 9]), ([0, 7, 12, 17], [0, 6, 12, 12])]
)
def test_a_chunk_starts_at_the_request_of_the_first_row_that_is_still_needed(needed, starts):
    is_needed = np.isin(np.arange(18), needed)
    found = chunks.map_chunks(lambda start, size: jnp.full(size, start), jnp.full(18, -1), is_needed, 6, 3)
    assert found[is_needed].tolist() == starts
    assert (found[~is_needed] == -1).all()


def test_drafts_are_gathered_from_a_serving_engines_flat_step():
    # Decoding with two drafts; mid-prompt; the prompt's last token with a placeholder; decoding with none.
    input_ids = np.array([4, 1, 1, 7, 7, 7, 9, 1, 5])
    positions = np.array([10, 11, 12, 0, 1, 2, 5, 6, 20])
    logits_indices = np.array([0, 1, 2, 5, 6, 7, 8, 0])
    cu_num_logits = np.array([0, 3, 4, 6, 7, 7, 7, 7, 7])
    prefill_lens = np.array([10, 9, 6, 3, 0, 0, 0, 0])
    drafts = gather_drafts(
        input_ids, positions, logits_indices, cu_num_logits, prefill_lens, num_speculative_tokens=2
    )
    assert drafts.draft_token_ids[:4].tolist() == [[1, 1], [-1, -1], [-1, -1], [-1, -1]]
    assert drafts.positions[:4].tolist() == [11, 3, 6, 21]

    def run(cu_num_logits):
        logits, meta = np.stack([harness.widen([0, 5])] * 8), harness.metadata([GREEDY] * 4)
        return verify(
            logits,
            drafts.draft_token_ids,
            meta,
            drafts.positions,
            cu_num_logits=cu_num_logits,
            in_prefill=drafts.in_prefill,
        )

    result = run(cu_num_logits)
    assert result.num_sampled.tolist() == [3, 0, 1, 1, 0, 0, 0, 0]
    assert not result.num_rejected.any()
    result = run(np.array([0, 4, 5, 6, 9, 9, 9, 9, 9]))
    assert result.status.tolist()[:4] == [Status.TOO_MANY_ROWS, 0, 0, Status.TOO_MANY_ROWS]
    assert result.num_sampled.tolist()[:4] == [0, 0, 1, 0]


@pytest.mark.parametrize("method", ["coupled", "rejection"])
def test_a_stream_selects_independent_noise(method):
    meta = harness.metadata([SamplingParams(seed=3)] * harness.ROWS)
    logits, positions = np.zeros((harness.ROWS, 2, harness.VOCAB), np.float32), np.zeros(harness.ROWS, int)
    drafts, streams = np.full((harness.ROWS, 1), -1), np.arange(harness.ROWS)

    def first_tokens(**options):
        return verify(logits, drafts, meta, positions, method=method, **options).token_ids[:, 0].tolist()

    by_stream = first_tokens(stream=streams)
    assert len(set(by_stream)) > 3
    assert first_tokens() == [by_stream[0]] * harness.ROWS
    assert first_tokens(stream=5) == [by_stream[5]] * harness.ROWS
    if method == "coupled":
        assert by_stream == sample(logits[:, 0], meta, positions, stream=streams).token_ids.tolist()
