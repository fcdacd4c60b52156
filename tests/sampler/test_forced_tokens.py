"""The thinking budget and traces, which leave a row one token."""

import jax
import numpy as np
import pytest

from tests import oracle
from tests.sampler import harness
from tests.sampler.harness import DRAFTS, ROWS, TAGS, VOCAB
from tpu_spec import (
    SamplingParams,
    ThinkingTags,
    TPUSupportedSamplingMetadata,
    processed_logits,
    sample,
    verify,
)
from tpu_spec.metadata.sampling_metadata import packed_of, settings_of

NO_GRAMMAR = np.full((ROWS, DRAFTS + 1, 1), -1, np.int32)
RISING = np.arange(VOCAB) / 4  # a greedy request picks 11


def random_sequence(rng, tags, num_pieces):
    """Whole tags, their beginnings and other tokens."""
    pieces = [tags.start] * 3 + [tags.end, tags.forced_end, [0], [1], [7]]
    chosen = [pieces[index] for index in rng.integers(len(pieces), size=num_pieces)]
    return [token for piece in chosen for token in piece[: rng.choice([rng.integers(32), 1, 32, 32])]]


def random_batch(rng, **fixed):
    params = [harness.random_request(rng, VOCAB, may_force=True, **fixed) for _ in range(ROWS)]
    return params, [random_sequence(rng, TAGS, rng.integers(4)) for _ in params]


@pytest.mark.parametrize(
    "tags",
    [
        TAGS,
        ThinkingTags(start=[2], end=[3]),
        ThinkingTags(start=[2] * 31 + [3], end=[4] * 32, forced_end=[5, 4] * 16),
    ],
)
def test_the_device_counts_what_the_host_and_the_oracle_count(tags):
    rng, params, num_open = np.random.default_rng(0), [SamplingParams(seed=0)] * ROWS, 0
    for _ in range(12):
        sequences = [random_sequence(rng, tags, 4) for _ in params]
        cuts = [rng.integers(len(sequence) + 1) for sequence in sequences]
        prompts = [sequence[:cut] for sequence, cut in zip(sequences, cuts, strict=True)]
        outputs = [sequence[cut:] for sequence, cut in zip(sequences, cuts, strict=True)]
        advanced = harness.metadata(params, prompt_token_ids=prompts, thinking_tags=tags).advance(
            np.insert([harness.padded(output, -1, 128) for output in outputs], 1, -1, axis=1)
        )
        whole = harness.metadata(
            params, prompt_token_ids=prompts, output_token_ids=outputs, thinking_tags=tags
        )
        np.testing.assert_array_equal(packed_of(advanced), packed_of(whole))
        expected = [oracle.num_thinking_tokens(sequence, tags) for sequence in sequences]
        assert settings_of(advanced).num_thinking_tokens.tolist() == [
            -1 if n is None else n for n in expected
        ]
        assert advanced.is_thinking.tolist() == [count is not None for count in expected]
        num_open += advanced.is_thinking.sum()
    assert 20 < num_open < 80


def test_processed_logits_match_the_oracle():
    rng, num_forced = np.random.default_rng(1), 0
    for _ in range(25):
        (params, prompts), logits = random_batch(rng), rng.normal(0, 2, (ROWS, VOCAB)).astype(np.float32)
        outputs = [random_sequence(rng, TAGS, rng.integers(3)) for _ in params]
        meta = harness.metadata(
            params, prompt_token_ids=prompts, output_token_ids=outputs, thinking_tags=TAGS
        )
        actual = np.asarray(processed_logits(logits, meta))
        for row, x, request, prompt, output in zip(actual, logits, params, prompts, outputs, strict=True):
            history = {"prompt": prompt, "output": output, "tags": TAGS}
            either = [oracle.probabilities(x, request, **history, slack=slack) for slack in (-1e-6, 1e-6)]
            assert min(np.abs(np.exp(oracle.log_softmax(row)) - expected).max() for expected in either) < 1e-5
            num_forced += oracle.forced_token(request, prompt, output, TAGS) is not None
    assert num_forced > 50


@pytest.mark.parametrize("method", ["coupled", pytest.param("rejection", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("budget", "prompt", "drafts", "expected"),
    [
        (2, [2, 3], [11, 11, 11], [11, 11, 5]),  # it runs out inside the drafts
        (1, [2, 3], [11, 5, 5], [11, 5, 5, 4]),
        (0, [2, 3, 5, 5], [4, 3, 11], [4, 3, 11, 11]),  # the end tag has begun, and then the block is closed
        (0, [2, 3, 5, 5, 5], [4, 3, 11], [4, 3, 11, 11]),
        (0, [2, 3, 4, 3], [11, 11, 11], [11, 11, 11, 11]),
        (3, [2, 3], [11, 11, 11], [11, 11, 11, 5]),
    ],
)
def test_the_budget_counts_drafts(implementation, method, budget, prompt, drafts, expected):
    params = SamplingParams(top_k=1, thinking_token_budget=budget)
    history = {"prompt_token_ids": [prompt], "thinking_tags": TAGS}
    result, _ = harness.run_verify([RISING], drafts, params, implementation, method=method, **history)
    assert harness.emitted(result) == expected


@pytest.mark.parametrize(
    "implementation",
    [
        "reference",
        "xla",
        pytest.param("pallas", marks=pytest.mark.slow),
        pytest.param("triton", marks=[pytest.mark.slow, pytest.mark.exhaustive]),  # 40 s, interpreted
    ],
    indirect=True,
)
def test_speculation_writes_the_tokens_of_a_run_without_it(implementation):
    rng, length, rows, slots = np.random.default_rng(2), 12, np.arange(ROWS)[:, None], np.arange(DRAFTS + 1)
    num_forced = num_closed_in_drafts = 0
    for _ in range(2):
        params, prompts = random_batch(rng, stop_token_ids=[], max_tokens=length)
        # The model likes to write tags, so blocks open, close and open again among the drafts.
        liked = [np.resize(random_sequence(rng, TAGS, 20), length + DRAFTS + 1) for _ in params]
        logits = rng.normal(size=(ROWS, length + DRAFTS + 1, VOCAB)) + 6 * np.eye(VOCAB)[np.array(liked)]
        logits = np.apply_along_axis(harness.widen, 2, logits)
        meta = plain = harness.metadata(params, prompt_token_ids=prompts, thinking_tags=TAGS)
        expected = np.full(logits.shape[:2], -1, np.int32)
        for step in range(length):
            token_ids = sample(logits[:, step], plain, implementation="reference").token_ids
            expected[:, step] = np.where([step < each.max_tokens for each in params], token_ids, -1)
            plain = plain.advance(expected[:, step])

        outputs = [[] for _ in params]
        while sum(map(len, outputs)) < (expected >= 0).sum():
            places = np.array([*map(len, outputs)])[:, None] + slots
            is_wrong = rng.random((ROWS, DRAFTS)) < 0.1
            drafts = (expected[rows, places[:, :-1]] + is_wrong) % VOCAB
            arguments = {"grammar_bitmask": NO_GRAMMAR, "implementation": implementation}
            result = jax.device_get(verify(logits[rows, places], drafts, meta, meta.positions, **arguments))
            assert result.num_sampled.any()
            meta = meta.advance(result.token_ids)
            for row, output in enumerate(outputs):
                for slot, token in enumerate(harness.emitted(result, row)):
                    forced = oracle.forced_token(params[row], prompts[row], output, TAGS)
                    assert forced in (None, token)
                    num_forced += forced is not None
                    num_closed_in_drafts += (
                        slot > 0 and forced == 3 and not params[row].trace_decode_token_ids
                    )
                    output.append(token)
        assert outputs == [row[row >= 0].tolist() for row in expected]
    assert num_forced > 40
    assert num_closed_in_drafts > 3


@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("pallas", marks=pytest.mark.exhaustive)], indirect=True
)
@pytest.mark.slow
def test_flat_rows_in_small_pieces_are_forced_as_in_the_reference(implementation):
    rng, count, vocab_size = np.random.default_rng(3), 19, 4501
    tags = ThinkingTags(start=[31], end=[4500], forced_end=[4096, 63, 4500])
    params = [SamplingParams(seed=seed, thinking_token_budget=seed % 3) for seed in range(count - 4)]
    params += [SamplingParams(trace_decode_token_ids=[4096, 63, 4500, 7][:n]) for n in (1, 2, 3, 4)]
    history = {"prompt_token_ids": [[31, 0]] * count, "thinking_tags": tags}
    meta = TPUSupportedSamplingMetadata.from_params(params, count, vocab_size, **history)
    starts = np.cumsum([0, *rng.choice([1, 3, 4, 4], count)])
    arguments = rng.normal(size=(4 * count, vocab_size)).astype("f"), [tags.forced_end] * count, meta
    actual, expected = (
        verify(*arguments, cu_num_logits=starts, max_chunk_bytes=1, implementation=name).token_ids
        for name in (implementation, "reference")
    )
    np.testing.assert_array_equal(actual, expected)
    assert (expected[:, 2] == 4500).sum() > 5


def test_a_budget_needs_tags_that_fit():
    params, meta = SamplingParams(thinking_token_budget=3), harness.metadata([])
    for tags, message in [
        (None, "thinking_token_budget needs thinking_tags"),
        (([1], [2]), "must be a ThinkingTags"),
        (ThinkingTags(start=[1], end=[VOCAB]), "thinking_tags.end holds the id 12"),
    ]:
        with pytest.raises(ValueError, match=message):
            meta.replace_row(0, params, prompt_token_ids=[], thinking_tags=tags)
    for fields in ({"start": []}, {"end": [1] * 33}, {"forced_end": "</think>"}, {"start": [2]}):
        with pytest.raises(ValueError, match=f"thinking_tags.{next(iter(fields))}"):
            ThinkingTags(**{"start": [1], "end": [2]} | fields)
    joined = meta.replace_row(1, params, prompt_token_ids=[2], output_token_ids=[3], thinking_tags=TAGS)
    assert joined.is_thinking.tolist() == harness.padded([False, True], False)
