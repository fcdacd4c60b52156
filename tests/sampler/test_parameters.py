"""Masks, bias, penalties and logprobs against the oracle and against `transformers`."""

import numpy as np
import pytest

from tests import oracle
from tests.sampler import harness
from tests.sampler.harness import ROWS, TAGS, VOCAB
from tpu_spec import (
    Capacities,
    SamplingParams,
    Status,
    TPUSupportedSamplingMetadata,
    processed_logits,
    sample,
)


def random_batch(rng, vocab_size, **fixed):
    params = [harness.random_request(rng, vocab_size, **fixed) for _ in range(ROWS)]
    prompts, outputs = (
        [rng.integers(0, vocab_size, rng.integers(0, n)).tolist() for _ in params] for n in (6, 9)
    )
    grammars = [
        rng.choice(vocab_size, vocab_size - 2, replace=False) if rng.random() < 0.5 else None for _ in params
    ]
    histories = [
        {"prompt": prompt, "output": output, "grammar": grammar, "eos": [1]}
        for prompt, output, grammar in zip(prompts, outputs, grammars, strict=True)
    ]
    return rng.normal(0, 2, (ROWS, vocab_size)).astype(np.float32), params, histories


def run(logits, params, histories, implementation, **options):
    return harness.run_sample(
        list(logits),
        params,
        implementation,
        grammars=[history["grammar"] for history in histories],
        eos_token_ids=[1],
        prompt_token_ids=[history["prompt"] for history in histories],
        output_token_ids=[history["output"] for history in histories],
        **options,
    )


def test_any_mix_of_parameters_draws_as_if_the_logits_had_been_adjusted(implementation):
    rng = np.random.default_rng(0)
    for _ in range(10):
        logits, params, histories = random_batch(rng, VOCAB)
        adjusted = [
            oracle.adjusted_logits(x, p, **h) for x, p, h in zip(logits, params, histories, strict=True)
        ]
        filters = ("temperature", "top_k", "top_p", "min_p", "seed")
        plain = [SamplingParams(**{name: getattr(request, name) for name in filters}) for request in params]
        expected = harness.tokens(adjusted, plain, "reference")
        assert run(logits, params, histories, implementation).token_ids.tolist() == expected


@pytest.mark.parametrize("vocab_size", [VOCAB, 300])
def test_processed_logits_match_the_oracle_however_the_history_arrived(vocab_size):
    rng = np.random.default_rng(1)
    for _ in range(25):
        logits, params, histories = random_batch(rng, vocab_size)
        outputs = [history["output"] for history in histories]
        meta = TPUSupportedSamplingMetadata.from_params(
            params,
            ROWS,
            vocab_size,
            eos_token_ids=[1],
            prompt_token_ids=[history["prompt"] for history in histories],
            output_token_ids=[output[:2] for output in outputs],
        )
        rest = np.array([harness.padded(output[2:], -1, 6) for output in outputs])
        meta = meta.advance(rest[:, 0]).advance(np.insert(rest[:, 1:], 2, -1, axis=1))
        masks = np.stack([harness.bitmask(history["grammar"], vocab_size) for history in histories])
        actual = np.asarray(processed_logits(logits, meta, grammar_bitmask=masks))
        for row, x, request, history in zip(actual, logits, params, histories, strict=True):
            # float32 may decide a near tie at the edge of the kept set either way.
            either = [oracle.probabilities(x, request, **history, slack=slack) for slack in (-1e-6, 1e-6)]
            assert min(np.abs(np.exp(oracle.log_softmax(row)) - expected).max() for expected in either) < 1e-5


def test_lists_filled_to_their_capacity_all_count():
    rng, vocab_size = np.random.default_rng(2), 5000
    output = [*rng.permutation(vocab_size)[:4096].tolist(), *range(40)]
    output = [token for token in output if token in set(output[:4096])]
    request = SamplingParams(
        logit_bias=dict(enumerate(rng.normal(size=512))),
        bad_words_token_ids=[[token] for token in range(600, 1592)] + [[*output[-31:], 4999]],
        stop_token_ids=range(2000, 2064),
        min_tokens=10**6,
        frequency_penalty=0.5,
        repetition_penalty=1.5,
    )
    logits, prompt = (
        rng.normal(size=(1, vocab_size)).astype(np.float32),
        rng.integers(0, 3000, 100_000).tolist(),
    )
    meta = TPUSupportedSamplingMetadata.from_params(
        [request], 1, vocab_size, prompt_token_ids=[prompt], output_token_ids=[output]
    )
    expected = oracle.adjusted_logits(logits[0], request, prompt=prompt, output=output)
    assert expected[4999] == -np.inf
    np.testing.assert_allclose(processed_logits(logits, meta)[0], expected, atol=1e-5)


def test_a_history_that_overflows_fails_only_the_request_that_needs_it():
    params = [SamplingParams(temperature=0, presence_penalty=1), harness.GREEDY]
    meta = TPUSupportedSamplingMetadata.from_params(
        params, 2, 5, capacities=Capacities(max_distinct_output_tokens=2)
    )
    logits, meta = np.zeros((2, 5), np.float32), meta.advance([[0, 1, 0, 1]] * 2)
    assert sample(logits, meta, [0, 0]).token_ids.tolist() == [2, 0]
    out = sample(logits, meta.advance([2, 2]), [0, 0])
    assert (out.token_ids.tolist(), out.status.tolist()) == ([-1, 0], [Status.HISTORY_FULL, 0])


def test_a_forced_token_overrides_every_mask_and_leaves_raw_logprobs_alone(implementation):
    rising = np.arange(VOCAB) / 4
    obstacles = [
        {},
        {"allowed_token_ids": [1]},
        {"bad_words_token_ids": [[5]]},
        {"min_tokens": 9, "stop_token_ids": [5]},
        {"logit_bias": {5: -np.inf, 1: 100}},
        {"top_k": 1, "top_p": 0.1, "min_p": 1, "repetition_penalty": 9},
        {"temperature": 0},
    ]
    params = [SamplingParams(thinking_token_budget=1, logprobs=1, **fields) for fields in obstacles]
    params.append(SamplingParams(trace_decode_token_ids=[0, 5], logit_bias={5: -np.inf}, logprobs=1))
    history = {
        "prompt_token_ids": [[5, 2, 3]] * ROWS,
        "output_token_ids": [[0]] * ROWS,
        "thinking_tags": TAGS,
    }
    out = harness.run_sample([rising] * ROWS, params, implementation, grammars=[[1]] * ROWS, **history)
    assert out.token_ids.tolist() == [5] * ROWS
    np.testing.assert_allclose(out.logprobs.sampled, oracle.log_softmax(rising)[5], atol=1e-5)
    assert (out.logprobs.rank.tolist(), out.logprobs.top_token_ids[:, 0].tolist()) == (
        [7] * ROWS,
        [11] * ROWS,
    )


def test_a_forced_token_that_the_model_rules_out_fails_its_row(implementation):
    params = [SamplingParams(trace_decode_token_ids=[1])] * 2
    out = harness.run_sample([[0, -np.inf], [np.nan, 0]], params, implementation)
    assert out.status.tolist()[:2] == [Status.NO_TOKEN_LEFT, Status.NAN_LOGITS]


def assert_logprobs(actual, row, token, expected, request):
    best = np.lexsort((np.arange(len(expected)), -expected))[: request.logprobs]
    order = list(request.logprob_token_ids or best[expected[best] > -np.inf])
    width = actual.top_token_ids.shape[1]
    assert actual.top_token_ids[row].tolist() == harness.padded(order, -1, width)
    np.testing.assert_allclose(
        actual.top_logprobs[row], harness.padded(expected[order], -np.inf, width), atol=1e-4
    )
    np.testing.assert_allclose(actual.sampled[row], expected[token], atol=1e-4)
    assert actual.rank[row] == (expected >= expected[token]).sum()


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_logprobs_match_the_oracle(implementation, mode):
    rng = np.random.default_rng(3)
    for _ in range(4):
        logits, params, histories = random_batch(rng, VOCAB)
        out = run(logits, params, histories, implementation, mode=mode)
        for row, (request, history) in enumerate(zip(params, histories, strict=True)):
            if request.logprobs is None:
                assert (out.logprobs.rank[row], out.logprobs.top_token_ids[row].max()) == (0, -1)
                continue
            with np.errstate(divide="ignore"):
                processed = np.log(oracle.probabilities(logits[row], request, **history))
            expected = oracle.log_softmax(logits[row]) if mode == "raw" else processed
            assert_logprobs(out.logprobs, row, int(out.token_ids[row]), expected, request)


def test_top_logprobs_of_a_wide_row_break_ties_by_id():
    rng = np.random.default_rng(4)
    logits = np.round(rng.normal(size=(3, 9001))).astype(np.float32)
    logits[1, 256:300], logits[2, 3:] = 7, -np.inf
    params = [SamplingParams(logprobs=count, seed=0) for count in (32, 20, 5)]
    out = sample(logits, TPUSupportedSamplingMetadata.from_params(params, 3), [0, 0, 0])
    for row, request in enumerate(params):
        assert_logprobs(out.logprobs, row, int(out.token_ids[row]), oracle.log_softmax(logits[row]), request)


def test_logprobs_of_an_infinite_logit_are_not_nan():
    out = harness.run_sample([[1, np.inf, 7, np.inf]], [SamplingParams(logprobs=2)], "xla")
    assert (out.logprobs.sampled[0], out.logprobs.top_token_ids[0, 0]) == (0, 1)
    assert not np.isnan(out.logprobs.top_logprobs).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.05}, {"min_p": 0.001, "top_k": 200, "top_p": 0.95}],
)
def test_processed_logits_equal_those_of_transformers(real_logits, filters):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    # The two break ties differently, so a slope far below bfloat16's spacing removes those near the top.
    logits = real_logits.astype(np.float32) - np.arange(49152, dtype=np.float32) * 4e-6
    for row in logits[::4]:
        best = np.argsort(-row)[:12].tolist()
        prompt, output = [best[0], best[5], 17], [best[1], 30, best[2]]
        request = SamplingParams(
            temperature=0.8,
            repetition_penalty=1.3,
            logit_bias={best[3]: 1.5, best[0]: -0.5},
            bad_words_token_ids=[[best[4]], [30, best[2], best[6]], [31, best[7]]],
            allowed_token_ids=sorted({*range(0, 49152, 2), *best}),
            min_tokens=5,
            **filters,
        )
        processors = [
            hf.SequenceBiasLogitsProcessor({(token,): bias for token, bias in request.logit_bias.items()}),
            hf.NoBadWordsLogitsProcessor([list(word) for word in request.bad_words_token_ids]),
            hf.PrefixConstrainedLogitsProcessor(lambda *_, ids=request.allowed_token_ids: list(ids), 1),
            hf.MinNewTokensLengthLogitsProcessor(len(prompt), 5, best[8]),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(0.8),
            hf.MinPLogitsWarper(request.min_p),
            hf.TopKLogitsWarper(request.top_k or 49152),
            *([hf.TopPLogitsWarper(request.top_p)] if request.top_p < 1 else []),
        ]
        expected = hf.LogitsProcessorList(processors)(
            torch.tensor([prompt + output]), torch.tensor(row)[None].double()
        )
        meta = TPUSupportedSamplingMetadata.from_params(
            [request], 1, 49152, eos_token_ids=[best[8]], prompt_token_ids=[prompt], output_token_ids=[output]
        )
        np.testing.assert_allclose(processed_logits(row[None], meta), expected.numpy(), rtol=1e-6, atol=1e-6)
