"""The token rules in plain float64 Python. It shares no code with the package."""

from collections import Counter

import numpy as np
from scipy import stats


def num_thinking_tokens(tokens, tags):
    """The tokens since the last start tag that no end tag has closed, or None."""
    for length in range(len(tokens), 0, -1):
        if ends_with(tokens[:length], tags.end) or ends_with(tokens[:length], tags.forced_end):
            return None
        if ends_with(tokens[:length], tags.start):
            return len(tokens) - length
    return None


def ends_with(tokens, tail):
    return len(tail) <= len(tokens) and list(tokens[len(tokens) - len(tail) :]) == list(tail)


def forced_token(params, prompt, output, tags):
    if params.trace_decode_token_ids and len(output) < params.max_tokens:
        return params.trace_decode_token_ids[len(output)]
    tokens, budget = [*prompt, *output], params.thinking_token_budget
    if budget is None or (count := num_thinking_tokens(tokens, tags)) is None or count < budget:
        return None
    closing = tags.forced_end
    return closing[max(n for n in range(len(closing)) if ends_with(tokens, closing[:n]))]


def adjusted_logits(logits, params, *, prompt=(), output=(), eos=(), grammar=None, tags=None):
    x = np.array(logits, np.float64)
    ids, output = np.arange(len(x)), list(output)
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    for allowed in (grammar, params.allowed_token_ids):
        if allowed is not None:
            x[~np.isin(ids, list(allowed))] = -np.inf
    for *prefix, last in params.bad_words_token_ids or ():
        if ends_with(output, prefix):
            x[last] = -np.inf
    if len(output) < params.min_tokens:
        held_back = np.where(np.isin(ids, stop_tokens(params, eos)), -np.inf, x)
        x = held_back if held_back.max() > -np.inf else x
    if (forced := forced_token(params, prompt, output, tags)) is not None:
        bias = (params.logit_bias or {}).get(forced, 0)
        x = np.where(ids == forced, np.float64(logits[forced]) + (bias if bias > -np.inf else 0), -np.inf)
    for token in {*prompt, *output}:
        x[token] = (
            x[token] / params.repetition_penalty if x[token] > 0 else x[token] * params.repetition_penalty
        )
    for token, count in Counter(output).items():
        x[token] -= params.frequency_penalty * count + params.presence_penalty
    return x


def stop_tokens(params, eos=()):
    return [*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos)]


def probabilities(logits, params, *, slack=0.0, **history):
    """The exact distribution of the next token. `slack` widens the kept set by a rounding error."""
    x = adjusted_logits(logits, params, **history)
    order = np.lexsort((np.arange(len(x)), -x))
    mass = np.zeros(len(x))
    if params.temperature == 0:
        mass[order[0]] = 1
        return mass
    ranked = np.exp((x[order] - x[order[0]]) / params.temperature)
    ranked[ranked < params.min_p * (1 - slack)] = 0
    if params.top_k > 0:
        ranked[params.top_k :] = 0
    if params.top_p < 1:
        ranked[(np.cumsum(ranked) - ranked) / ranked.sum() >= params.top_p + slack] = 0
    mass[order] = ranked
    return mass / mass.sum()


def log_softmax(x):
    x = np.asarray(x, np.float64) - np.max(x)
    return x - np.log(np.exp(x).sum())


def chi_square_p(observed, probabilities):
    """The p-value of counts against probabilities. Rare outcomes are pooled; an impossible one gives 0."""
    observed, expected = np.asarray(observed, float), np.asarray(probabilities) * np.sum(observed)
    if observed[expected == 0].any():
        return 0.0
    is_common, is_rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = [[x[is_rare].sum()] if is_rare.any() else [] for x in (observed, expected)]
    observed, expected = np.append(observed[is_common], pooled[0]), np.append(expected[is_common], pooled[1])
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), max(len(expected) - 1, 1))
