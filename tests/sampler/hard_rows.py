"""Random calls with every parameter, on logits that take each of a back end's paths."""

import jax
import ml_dtypes
import numpy as np

from tests.sampler import harness
from tpu_spec import Capacities, SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.sampler.api import draw_draft

DRAFTS, PADDING_COLUMNS = 2, 11
CAPACITIES = Capacities(max_logprobs=130, max_distinct_output_tokens=256, max_logit_bias=256)
USUAL_FILTERS = [
    {"top_k": 5},
    {"top_k": 50},
    {"top_k": 0, "top_p": 0.8, "temperature": 0.5},
    {"top_k": 0, "top_p": 1, "min_p": 0.02, "temperature": 1},
]


def random_logits(rng, num_requests, vocab_size, *, is_usual):  # [B, K + 1, V + padding]
    shape = (num_requests, DRAFTS + 1, vocab_size)
    ranked = 20 - rng.uniform(1.5 if is_usual else 1, 3, (num_requests, 1, 1)) * np.log(
        np.arange(1, vocab_size + 1)
    )
    # A request's positions favour the same tokens, so its drafts and its history matter at each.
    logits = rng.permuted(ranked, axis=2) + rng.normal(0, 0.7, shape)
    for rows, best_first in zip(logits, ranked, strict=True):
        kind = -1 if is_usual else rng.integers(16)
        if kind == 0:  # all the best tokens are on the first chip
            rows[:] = best_first + rng.normal(0, 0.7, rows.shape)
        elif kind == 1:
            rows[:] = rng.normal(size=rows.shape)
        elif kind in (2, 3):  # ties on every chip, with 0.0 and -0.0
            rows[:] = np.round(rng.normal(0, 3, rows.shape) / rng.choice([0.5, 4, 100]))
        elif kind == 4:
            rows[:] = np.round(rows)
        elif kind == 5:  # more than a lane of the shortlist holds
            rows[:, ::128] += 18
        elif kind == 6:
            rows[rng.random(rows.shape) < rng.choice([0.5, 0.998, 1])] = -np.inf
        elif kind == 7:
            rows[rng.integers(DRAFTS + 1), rng.choice(vocab_size, 2)] = rng.choice(
                [np.inf, np.nan, 1e30, -1e30]
            )
    padding = np.resize([np.nan, np.inf, 99], (*shape[:2], PADDING_COLUMNS))
    return np.concatenate([logits, padding], axis=2)


def random_requests(rng, logits, *, is_usual, has_ids):  # [B, V]
    """A usual request keeps few tokens, and has penalties that lower. The others have anything."""
    params, prompts, outputs = [], [], []
    for row in logits[: len(logits) - (len(logits) > 1)]:  # the last row is padding
        ranked = np.argsort(-row)

        def ids(count, ranked=ranked):
            return [*rng.choice(ranked[:30], count // 8 + 1), *rng.choice(ranked, count)]

        prompts.append(ids(100))
        output = ids(rng.choice([0, 20, 150]))
        if not is_usual and rng.random() < 0.08:  # a history that is full, or that a draft fills
            output = list(ranked[-rng.integers(255, 257) :])
        outputs.append(output)
        words = [
            [ranked[1]],
            [*output[-2:], ranked[0]],
            [ranked[0], ranked[2]],
            [output[-1], ranked[0], ranked[0]],
        ]
        fields = {
            "repetition_penalty": rng.uniform(1 if is_usual else 0.8, 1.3),
            "frequency_penalty": rng.uniform(0 if is_usual else -0.5, 1),
            "presence_penalty": rng.uniform(0, 1),
            "logit_bias": {token: rng.choice([-np.inf, -3, 1, 5, 25]) for token in ids(rng.choice([1, 6]))},
            "bad_words_token_ids": [word for word in words if rng.random() < 0.5]
            + [ids(3)] * rng.choice([1, 40]),
            "logprobs": rng.choice([0, 5, 20] if is_usual else [0, 5, 20, 130]),
        }
        if not is_usual:
            fields["logit_bias"] |= {token: rng.normal(0, 2) for token in ids(rng.choice([8, 150]))}
            fields["max_tokens"] = len(output) + rng.choice([1, 2, 99, 99])
        if rng.random() < 0.4:
            fields["allowed_token_ids"] = ids(3000 if is_usual else rng.choice([1, 3000]))
            fields["stop_token_ids"] = ranked[: rng.choice([1, 30])]
            fields["min_tokens"] = min(len(output) + rng.integers(4), fields.get("max_tokens", 999))
        if has_ids and rng.random() < 0.5:
            del fields["logprobs"]
            fields["logprob_token_ids"] = [*ranked[:2], *ids(rng.choice([1, 20, 111]))]
        filters = harness.random_filters(rng, len(row))
        if is_usual:
            filters |= USUAL_FILTERS[rng.integers(len(USUAL_FILTERS))]
        share = rng.choice([0, 0.5, 0.8])
        params.append(SamplingParams(**filters, **{k: v for k, v in fields.items() if rng.random() < share}))
    history = {"prompt_token_ids": prompts, "output_token_ids": outputs, "capacities": CAPACITIES}
    return TPUSupportedSamplingMetadata.from_params(params, *logits.shape, **history)


def random_call(
    seed, kind, num_requests, vocab_size, *, dtype=ml_dtypes.bfloat16, is_usual=False, has_ids=False
):
    """Returns a function and its arguments. `kind` is "sample", "draft", METHOD or "flat METHOD"."""
    rng = np.random.default_rng(seed)
    logits = random_logits(rng, num_requests, vocab_size, is_usual=is_usual).astype(dtype)
    real = logits[..., :vocab_size].astype(np.float32)
    call = {"meta": random_requests(rng, real[:, 0], is_usual=is_usual, has_ids=has_ids)}
    call["positions"], call["stream"] = rng.integers(99, size=(2, num_requests), dtype=np.int32)
    if kind == "draft":
        return _draft, call | {"logits": logits[:, 0, :vocab_size]}
    grammar = np.full((*logits.shape[:2], -(-vocab_size // 32)), -1, np.int32)
    has_grammar = rng.random(logits.shape[:2]) < (0 if is_usual else 0.2)
    grammar[has_grammar] = rng.integers(-(2**31), 2**31, grammar[has_grammar].shape)
    if kind == "sample":
        return sample, call | {"logits": logits[:, 0], "grammar_bitmask": grammar[:, 0]}

    drafter = logits[:, :-1].astype(np.float32) + rng.normal(0, 0.5, logits[:, :-1].shape)
    drafts = np.argmax(
        np.nan_to_num(drafter[..., :vocab_size]) + 0.3 * rng.gumbel(size=real[:, :-1].shape), axis=2
    )
    if not is_usual:
        a, b, c, d = rng.integers(num_requests, size=4)
        drafter[a, 0, 8], drafter[b, 0, drafts[b, 0]], drafts[c, 1], drafts[d, 0] = (
            np.nan,
            -np.inf,
            -1,
            vocab_size,
        )
    if kind.startswith("flat"):
        is_there = np.arange(DRAFTS + 1) < rng.choice([0, 1, 2, 3, 3, 3], (num_requests, 1))
        logits, grammar = (np.resize(x[is_there], (is_there.size, x.shape[2])) for x in (logits, grammar))
        call["cu_num_logits"] = np.cumsum([0, *is_there.sum(axis=1)])
    call |= {"target_logits": logits, "draft_token_ids": drafts, "draft_logits": drafter.astype(dtype)}
    call |= {"grammar_bitmask": grammar, "in_prefill": rng.random(num_requests) < 0.05}
    return verify, call | {"method": kind.removeprefix("flat ")}


def _draft(*, logprobs_mode=None, **arguments):
    """Draft logits count only up to a constant a row."""
    token_ids, kept = jax.device_get(_jitted_draft(**arguments, keeps_logits=True))
    best = kept.max(axis=1, keepdims=True)
    return token_ids, np.subtract(kept, best, out=np.zeros_like(kept), where=kept != best)


_jitted_draft = jax.jit(draw_draft, static_argnames=("keeps_logits", "implementation", "mesh"))


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if theirs.dtype == np.float32:
            np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=5e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)
