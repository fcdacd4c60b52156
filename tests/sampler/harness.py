"""Runs small cases at one shape, so that each back end compiles once for all of them."""

import numpy as np

from tpu_spec import (
    SamplingParams,
    ThinkingTags,
    TPUSupportedSamplingMetadata,
    processed_logits,
    sample,
    verify,
)

ROWS, VOCAB, WIDTH, DRAFTS = 8, 12, 16, 3
INF, NAN = np.inf, np.nan
GREEDY = SamplingParams(temperature=0)
# They share tokens, and the forced end holds the natural one and repeats its own first token.
TAGS = ThinkingTags(start=[2, 3], end=[4, 3], forced_end=[5, 5, 4, 3])


def widen(row, dtype=np.float32):
    """Adds impossible tokens, then padding columns that would win or fail the row if they counted."""
    return np.array([*row, *[-INF] * (VOCAB - len(row)), 99, NAN, INF, 99], dtype)


def bitmask(allowed, vocab_size=VOCAB):
    bits = np.isin(np.arange(-(-vocab_size // 32) * 32), list(allowed)) if allowed is not None else None
    words = np.full(-(-vocab_size // 32), -1, np.int32)
    return words if bits is None else np.packbits(bits, bitorder="little").view(np.int32)


def padded(items, filler, size=ROWS):
    return [*items, *[filler] * (size - len(items))]


def metadata(params, rows=ROWS, **history):
    history = {"prompt_token_ids": [[]] * len(params)} | history
    return TPUSupportedSamplingMetadata.from_params(params, rows, VOCAB, **history)


def run_sample(
    rows, params, implementation, *, grammars=(), position=0, dtype=np.float32, mode="raw", **history
):
    return sample(
        np.stack([widen(row, dtype) for row in padded(rows, [0])]),
        metadata(params, **history),
        np.full(ROWS, position),
        grammar_bitmask=np.stack([bitmask(allowed) for allowed in padded(grammars, None)]),
        logprobs_mode=mode,
        implementation=implementation,
    )


def tokens(rows, params, implementation, **options):
    return run_sample(rows, params, implementation, **options).token_ids.tolist()[: len(rows)]


def distribution(row, params, dtype=np.float32, **history):
    logits = np.stack([widen(row, dtype)] * ROWS)
    processed = np.asarray(processed_logits(logits, metadata([params], **history)), np.float64)[0, : len(row)]
    return np.exp(processed - processed.max()) / np.exp(processed - processed.max()).sum()


def run_verify(rows, drafts, params, implementation, *, method="coupled", grammars=(), **history):
    """Verifies one request in row 0. Its last row of logits repeats as needed."""
    logits = np.stack([[widen(row) for row in padded(rows, rows[-1], DRAFTS + 1)]] * ROWS)
    masks = np.stack([[bitmask(allowed) for allowed in padded(grammars, None, DRAFTS + 1)]] * ROWS)
    meta = metadata([params], **history)
    result = verify(
        logits,
        np.array([padded(drafts, -1, DRAFTS)] * ROWS),
        meta,
        np.zeros(ROWS, np.int32),
        draft_logits=None if method == "coupled" else np.zeros((ROWS, DRAFTS, VOCAB), np.float32),
        method=method,
        grammar_bitmask=masks,
        implementation=implementation,
    )
    return result, meta


def emitted(result, row=0):
    return result.token_ids[row].tolist()[: int(result.num_sampled[row])]


def random_filters(rng, vocab_size):
    return {
        "temperature": rng.choice([0, 0.3, 0.8, 0.8, 1, 1.5, 4]),
        "top_k": rng.choice([0, 0, 0, 1, 3, 50, 250, 1000, vocab_size - 1]),
        "top_p": rng.choice([1, 0.999, 0.95, 0.95, 0.5]),
        "min_p": rng.choice([0, 0, 0, 0.001, 0.1]),
        "seed": rng.integers(-(2**63), 2**63 - 1),
    }


def random_request(rng, vocab_size, *, may_force=False, **fixed):
    """A request in which each parameter is on about half of the time. `may_force` needs thinking tags."""

    def ids(count):
        return rng.choice(vocab_size, count, replace=False)

    extras = {
        "repetition_penalty": rng.uniform(0.7, 2),
        "frequency_penalty": rng.uniform(-1, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "logit_bias": dict(zip(ids(3), rng.normal(0, 3, 3), strict=True)),
        "allowed_token_ids": ids(vocab_size * 3 // 4),
        "bad_words_token_ids": [ids(length) for length in (1, 2, 2, 2, 3)],
        "min_tokens": rng.integers(1, 8),
        "stop_token_ids": ids(1),
        "ignore_eos": True,
        "logprobs": rng.integers(0, 6),
    }
    chosen = {name: value for name, value in extras.items() if rng.random() < 0.5}
    fields = random_filters(rng, vocab_size) | chosen
    if fields.get("logprobs") and fields["seed"] % 2 and "logprobs" not in fixed:
        fields["logprob_token_ids"] = (fields["seed"] // 2 - np.arange(fields["logprobs"])) % vocab_size
    if may_force and rng.random() < 0.2:
        fields |= {
            "trace_decode_token_ids": rng.choice(vocab_size, 9),
            "min_tokens": 0,
            "stop_token_ids": None,
        }
    elif may_force:
        fields["thinking_token_budget"] = rng.integers(-1, 4)
    return SamplingParams(**fields | fixed)
