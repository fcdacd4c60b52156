"""Requests with every parameter on, and a check of their answers that uses neither vLLM nor the sampler.

A request is a dict of vLLM's parameters, with `prompt` as token ids and perhaps a `regex`.
"""

import dataclasses
import functools

import numpy as np
import regex
from scipy.special import log_softmax, softmax

from tests.integrations.real_vllm import tiny_models
from tests.integrations.real_vllm.tiny_models import EOS, FREQUENT, FREQUENT_IDS, MAX_LENGTH, TOKENIZER, VOCAB
from tpu_spec.core import noise

PATTERNS = ("[0-9]{12}", "[a-c]{12}", "[A-F]{10,30}x")
# The model writes these by itself too. The end tag's last token is also its first.
REASONING = {"reasoning_start_str": "AB", "reasoning_end_str": "CDC"}
START_TAG, END_TAG = (TOKENIZER.encode(text).ids for text in REASONING.values())
TOLERANCE = 2e-4  # float32 against float64


@dataclasses.dataclass
class Answer:
    token_ids: list[int]
    logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    sampling_mask: list[list[int]] | None = None
    ranks: list[int] | None = None


def with_every_parameter(seed):
    rng = np.random.default_rng(seed)
    frequent = rng.permutation(FREQUENT_IDS).tolist()
    return {
        "prompt": rng.choice(frequent[:6], rng.integers(2, 40)).tolist(),
        "max_tokens": int(rng.integers(24, 48)),
        "seed": seed,
        "temperature": float(rng.uniform(0.7, 1.4)),
        "top_k": int(rng.choice([5, 40])),
        "top_p": float(rng.choice([0.8, 0.99])),
        "min_p": float(rng.choice([0.001, 0.2])),
        "repetition_penalty": 1.1,
        "frequency_penalty": float(rng.uniform(-0.1, 0.3)),
        "presence_penalty": 0.5,
        "logit_bias": {frequent[0]: 1.5, frequent[1]: -2.0},
        "allowed_token_ids": [*frequent[:-1], EOS, *range(300, 600)],
        "bad_words": ["".join(rng.choice(list(FREQUENT), length)) for length in [2] * 20 + [3] * 20],
        "stop_token_ids": [frequent[2]],
        "min_tokens": 20,
        "logprobs": int(rng.integers(0, 4)),
    }


def with_grammar(seed):
    request = {name: with_every_parameter(seed)[name] for name in ("prompt", "seed", "presence_penalty")}
    return request | {"regex": PATTERNS[seed % len(PATTERNS)], "max_tokens": 36, "logprobs": 1}


def with_budget(seed):
    """Its prompt has begun to think, and its bad words ban the end tag."""
    request = with_every_parameter(seed)
    prompt = request["prompt"] + START_TAG + FREQUENT_IDS[4 : 4 + seed % 2]
    return request | {"prompt": prompt, "thinking_token_budget": seed % 7, "bad_words": ["CD"]}


def with_listed_ids(seed, count=5):
    others = np.random.default_rng(seed).permutation(np.setdiff1d(range(VOCAB), FREQUENT_IDS[:3])).tolist()
    ids = [*FREQUENT_IDS[:3], *others][:count]
    return with_every_parameter(seed) | {"logprob_token_ids": ids, "logprobs": count}


def with_trace(seed, logprobs=2):
    """It holds the end token, and tokens that the request does not allow."""
    request = {
        name: with_every_parameter(seed)[name] for name in ("prompt", "seed", "top_k", "allowed_token_ids")
    }
    trace = np.random.default_rng(seed).choice([*FREQUENT_IDS, EOS, VOCAB - 1], 20).tolist()
    ends = {"max_tokens": len(trace), "ignore_eos": True}
    return request | ends | {"trace_decode_token_ids": trace, "logprobs": logprobs}


def with_prompt_logprobs(seed):
    return with_every_parameter(seed) | {"prompt_logprobs": seed % 3}


def for_reasoning_and_training(logprobs_mode="raw_logprobs"):
    trace = with_trace(1, logprobs=2 if logprobs_mode.startswith("raw") else None)
    budgets = [with_budget(seed) for seed in (0, 3, 4, 5)]
    return [*budgets, with_listed_ids(1), trace, with_prompt_logprobs(2), with_prompt_logprobs(4)]


# After its first token, which is A, nothing is allowed.
DEAD_END = {
    "prompt": FREQUENT_IDS,
    "allowed_token_ids": FREQUENT_IDS[:1],
    "bad_words": ["AA"],
    "ignore_eos": True,
}


def mixed_requests(grammars=True):
    plain = {"prompt": FREQUENT_IDS * 2, "max_tokens": 40, "ignore_eos": True}
    return [
        *(make(seed) for seed in range(8) for make in (with_every_parameter, with_grammar)[: 1 + grammars]),
        plain | {"temperature": 0},
        plain | {"seed": -(2**63)},
        plain
        | {"seed": 5, "prompt": FREQUENT_IDS * 9, "frequency_penalty": 0.2},  # ends at the model's length
        plain | {"seed": 6, "prompt": FREQUENT_IDS[:1]},  # the scheduler pads it with drafts of -1
    ]


def check_all(requests, answers, **how):
    for request, answer in zip(requests, answers, strict=True):
        check(request, answer, **how)


def check(
    request,
    answer,
    weights=tiny_models.RANDOM,
    logprobs_mode="raw_logprobs",
    is_chat=False,
    return_sampling_mask=False,
):
    """Every token, logprob, mask and the end must be right. An unseeded request's tokens must be possible."""
    prompt, output = request["prompt"], answer.token_ids
    all_logits = tiny_models.logits_of(weights, prompt + output)
    values_of = log_softmax if logprobs_mode.endswith("logprobs") else np.asarray
    for index, token in enumerate(output):
        position = len(prompt) + index
        raw = all_logits[position - 1] + _grammar_mask(request.get("regex"), TOKENIZER.decode(output[:index]))
        scores = _kept_scores(request, raw, output[:index])
        if request.get("temperature") == 0:
            assert scores[token] > scores.max() - TOLERANCE, f"token {index} is not the best"
        elif "seed" in request:
            perturbed = scores + _gumbel(request["seed"], position)
            assert perturbed[token] > perturbed.max() - TOLERANCE, f"token {index} is not the seed's"
        assert scores[token] > -np.inf, f"token {index} is banned"
        if request.get("logprobs") is not None:
            values = values_of(raw if logprobs_mode.startswith("raw") else scores)
            listed = request.get("logprob_token_ids") or _best(values, request["logprobs"], token, is_chat)
            _check_logprobs(answer.logprobs[index], values, {token, *listed})
            if answer.ranks and request["logprobs"] == 0:
                assert answer.ranks[index] == (values >= values[token]).sum(), "a rank is wrong"
        if return_sampling_mask:
            assert answer.sampling_mask[index] == np.flatnonzero(scores > -np.inf).tolist(), "a mask is wrong"
    assert len(answer.sampling_mask or ()) == len(output) * return_sampling_mask
    if request.get("prompt_logprobs") is not None:
        assert len(answer.prompt_logprobs) == len(prompt) - 1
        for given, logits, token in zip(answer.prompt_logprobs, all_logits, prompt[1:], strict=False):
            _check_logprobs(given, values_of(logits), {token, *_best(logits, request["prompt_logprobs"])})
    stops = {*request.get("stop_token_ids", ()), *([] if request.get("ignore_eos") else [EOS])}
    assert not stops & set(output[:-1])
    assert output[-1] in stops or len(output) == min(request["max_tokens"], MAX_LENGTH - len(prompt))


def _best(values, count, token=None, is_chat=False):
    best = [other for other in np.argsort(-values, kind="stable")[:count] if values[other] > -np.inf]
    # On every platform, vLLM's chat lists the drawn token among them.
    return best[:-1] if is_chat and token not in best else best


def _check_logprobs(given, values, token_ids):
    assert token_ids <= given.keys(), "the logprobs are of other tokens"
    for token, value in given.items():  # the server writes -9999 for -inf
        assert abs(max(value, -9999) - max(values[token], -9999)) < TOLERANCE, "a logprob is wrong"


def forced_token(request, output):
    if trace := request.get("trace_decode_token_ids"):
        return trace[len(output)]
    text = "".join(map(chr, request["prompt"] + output))
    start, end = ("".join(map(chr, tag)) for tag in (START_TAG, END_TAG))
    _, has_begun, thought = text.rpartition(start)
    if not has_begun or end in thought or len(thought) < request.get("thinking_token_budget", np.inf):
        return None
    return END_TAG[max(count for count in range(len(end)) if thought.endswith(end[:count]))]


def _kept_scores(request, raw, output):
    logits, counts = raw.copy(), np.bincount(output, minlength=VOCAB)
    if allowed := request.get("allowed_token_ids"):
        logits[np.setdiff1d(np.arange(VOCAB), allowed)] = -np.inf
    for word in request.get("bad_words", ()):
        *start, last = TOKENIZER.encode(word).ids
        if not start or output[-len(start) :] == start:
            logits[last] = -np.inf
    if len(output) < request.get("min_tokens", 0):
        logits[[EOS, *request.get("stop_token_ids", ())]] = -np.inf
    if (forced := forced_token(request, output)) is not None:
        logits = np.where(np.arange(VOCAB) == forced, raw, -np.inf)
    for token, bias in request.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = list({*request["prompt"], *output}), request.get("repetition_penalty", 1)
    logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    logits -= request.get("frequency_penalty", 0) * counts + request.get("presence_penalty", 0) * (counts > 0)
    scores = logits / (request.get("temperature", 1) or 1)
    scores[np.exp(scores - scores.max()) < request.get("min_p", 0)] = -np.inf
    order = np.argsort(-scores, kind="stable")
    scores[order[request.get("top_k", VOCAB) :]] = -np.inf
    mass = softmax(scores[order])
    scores[order[np.cumsum(mass) - mass >= request.get("top_p", 2)]] = -np.inf
    return scores


_TEXTS = [TOKENIZER.decode([token]) for token in range(VOCAB)]


@functools.cache
def _grammar_mask(pattern, text):
    if pattern is None:
        return 0.0
    matches = regex.compile(pattern).fullmatch
    is_allowed = [bool(more and matches(text + more, partial=True)) for more in _TEXTS]
    is_allowed[EOS] = bool(matches(text))
    return np.where(is_allowed, 0.0, -np.inf)


def _gumbel(seed, position):
    words = np.array([[seed % 2**32], [seed % 2**64 >> 32], [0], [position]], np.uint32)
    key, ids = noise.row_key(*words), np.arange(VOCAB, dtype=np.uint32)
    groups = noise.group_of(ids)

    def exponential(bits):
        return -np.log1p(-(bits + 0.5) / 2**32)

    own = np.where(ids == noise.holder_of(key, groups), 0, exponential(noise.random_bits(key, ids)))
    return -np.log(exponential(noise.minimum_bits(key, groups)) / noise.GROUP_SIZE + own)
