"""The requests that a shortlist alone cannot decide, on a model's own logits."""

import numpy as np

from tests.sampler.hard_rows import assert_same
from tpu_spec import Capacities, SamplingParams, TPUSupportedSamplingMetadata, sample, verify

PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
RAISING = {"repetition_penalty": 0.9, "frequency_penalty": -0.2, "presence_penalty": -0.3}
TOP_K, TOP_P = {"top_k": 50}, {"top_p": 0.95}
REQUESTS = [
    {},
    TOP_P,
    PENALTIES,
    PENALTIES | TOP_K,
    PENALTIES | TOP_P,
    RAISING,
    RAISING | TOP_K,
    RAISING | TOP_P,
    {"logit_bias": {198: 1.5}},
    {"logit_bias": {198: 1.5}} | TOP_K,
    {"logit_bias": {198: 1.5}} | TOP_P | PENALTIES,
    {"min_tokens": 9000, "stop_token_ids": [2, 30, 198]},
    {"bad_words_token_ids": [[28], [260]]} | PENALTIES,
]


def assert_all_stay_in_the_kernel(logits, num_drafts, mode, rounds=range(2), **placement):
    """Each round gives every row another request, so 13 give each row all. Odd ones have 8,000 outputs."""
    num_rows, vocab_size = logits.shape
    best_first = np.argsort(-logits.astype(np.float32), axis=1)
    for turn in rounds:
        rng = np.random.default_rng(turn)

        def likely_and_other(count, rng=rng):
            likely = best_first[:, :count:4]
            others = [rng.choice(row[count:], count - likely.shape[1], replace=False) for row in best_first]
            return np.concatenate([likely, others], axis=1)

        params = [
            SamplingParams(**REQUESTS[(row + turn) % len(REQUESTS)], seed=row, logprobs=5)
            for row in range(num_rows)
        ]
        outputs = likely_and_other(8000 if turn % 2 else 256)
        meta = TPUSupportedSamplingMetadata.from_params(
            params,
            num_rows,
            vocab_size,
            prompt_token_ids=likely_and_other(512),
            output_token_ids=np.concatenate([outputs, outputs[:, :20]], axis=1),
            capacities=Capacities(max_distinct_output_tokens=8192),
        )
        grammar = np.full((num_rows, num_drafts + 1, vocab_size // 32), -1, np.int32)
        grammar[::5] = rng.integers(-(2**31), 2**31, grammar[::5].shape)
        if num_drafts:  # every position has the same row, so the same drafts stand more than once
            target = np.repeat(logits[:, None], num_drafts + 1, axis=1)
            drafts = np.take_along_axis(best_first, rng.choice([0, 0, 0, 1], (num_rows, num_drafts)), axis=1)
            call, arguments = verify, (target, drafts, meta)
        else:
            call, arguments, grammar = sample, (logits, meta), grammar[:, 0]
        options = {"grammar_bitmask": grammar, "logprobs_mode": mode}
        actual, num_fallbacks = call(
            *arguments, **options, **placement, implementation="pallas", count_fallbacks=True
        )
        assert not num_fallbacks.any()
        assert_same(actual, call(*arguments, **options, implementation="reference"))
        assert not num_drafts or actual.num_sampled.max() > 3
