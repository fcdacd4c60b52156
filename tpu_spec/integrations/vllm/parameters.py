"""Reads vLLM's request parameters and the plug-in's settings."""

import dataclasses
from typing import Any

from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import ENGINE_PARAMETERS, PARAMETERS, SamplingParams

CONFIG_KEY = "tpu_spec"
_GREEDY_BELOW = 1e-5  # vLLM's threshold
# vLLM itself ends a request, makes its `n` copies and computes its logprobs.
_LEFT_TO_VLLM = {"max_tokens", "ignore_eos", "logprobs", *ENGINE_PARAMETERS}
_LEFT_TO_VLLM |= {"logprob_token_ids", "thinking_token_budget", "trace_decode_token_ids"}  # which are refused
# Every other parameter is read from vLLM's field of the same name.
SAMPLER_FIELDS = tuple(name for name in PARAMETERS if name not in _LEFT_TO_VLLM)
# vLLM computes the logprobs itself.
_CAPACITIES = Capacities(max_logprobs=1, max_logit_bias=1024, max_stop_token_ids=256, max_bad_word_length=255)
_SETTINGS = [field.name for field in dataclasses.fields(Capacities) if field.name != "max_logprobs"]


def convert(params: Any, vocab_size: int) -> SamplingParams:
    """Returns the part of a vLLM `SamplingParams` that bears on the draw."""
    stops = params.all_stop_token_ids if params.min_tokens else ()
    fields: dict[str, Any] = {name: getattr(params, name) for name in SAMPLER_FIELDS}
    fields |= {
        "temperature": 0 if params.temperature < _GREEDY_BELOW else params.temperature,
        "allowed_token_ids": params.allowed_token_ids or None,
        # A tokenizer may know ids that the model never gives.
        "bad_words_token_ids": [
            word for word in params.bad_words_token_ids or () if word and max(word) < vocab_size
        ],
        "stop_token_ids": [token for token in stops if 0 <= token < vocab_size],
    }
    return SamplingParams(**fields)


def capacities_of(vllm_config: Any) -> Capacities:
    """Returns the room for each request's lists, with what `--additional-config` says of it."""
    given, model = vllm_config.additional_config.get(CONFIG_KEY, {}), vllm_config.model_config
    if not isinstance(given, dict) or not given.keys() <= set(_SETTINGS):
        raise ValueError(f"{CONFIG_KEY!r} in --additional-config may set {_SETTINGS}, but is {given!r}.")
    # No output is longer than the model, and a quarter of this room is kept free.
    outputs = min(_CAPACITIES.max_distinct_output_tokens, 2 * model.max_model_len) if model else 1
    return dataclasses.replace(_CAPACITIES, **{"max_distinct_output_tokens": outputs} | given)
