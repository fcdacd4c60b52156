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
TOLERANCE = 2e-4  # float32 against float64


@dataclasses.dataclass
class Answer:
    token_ids: list[int]
    logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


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


def check(request, answer, weights=tiny_models.RANDOM, logprobs_mode="raw_logprobs", is_chat=False):
    """Every token, logprob and the end must be right. An unseeded request's tokens must be possible."""
    prompt, output = request["prompt"], answer.token_ids
    all_logits = tiny_models.logits_of(weights, prompt + output)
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
            described = raw if logprobs_mode == "raw_logprobs" else scores
            _check_logprobs(answer.logprobs[index], described, token, request["logprobs"], is_chat)
    if request.get("prompt_logprobs") is not None:
        assert len(answer.prompt_logprobs) == len(prompt) - 1
        for given, logits, token in zip(answer.prompt_logprobs, all_logits, prompt[1:], strict=False):
            _check_logprobs(given, logits, token, request["prompt_logprobs"])
    stops = {*request.get("stop_token_ids", ()), *([] if request.get("ignore_eos") else [EOS])}
    assert not stops & set(output[:-1])
    assert output[-1] in stops or len(output) == min(request["max_tokens"], MAX_LENGTH - len(prompt))


def _check_logprobs(given, logits, token, count, is_chat=False):
    logprobs = log_softmax(logits)
    best = [other for other in np.argsort(-logprobs)[:count] if logprobs[other] > -np.inf]
    if is_chat and token not in best:  # on every platform, vLLM's chat lists the drawn token among them
        best = best[:-1]
    assert {token, *best} <= given.keys(), "the logprobs are of other tokens"
    for other in (token, *best):
        assert abs(given[other] - logprobs[other]) < TOLERANCE, "a logprob is wrong"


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
    for token, bias in request.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = list({*request["prompt"], *output}), request.get("repetition_penalty", 1)
    logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    logits -= request.get("frequency_penalty", 0) * counts + request.get("presence_penalty", 0) * (counts > 0)
    scores = (logits - logits.max()) / (request.get("temperature", 1) or 1)
    scores[np.exp(scores) < request.get("min_p", 0)] = -np.inf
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
