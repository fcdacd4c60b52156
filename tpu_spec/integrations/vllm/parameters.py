"""Reads vLLM's request parameters and the plug-in's settings."""

import dataclasses
from typing import Any

from tpu_spec.integrations.vllm.histories import Tiers, tiers_of
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import ENGINE_PARAMETERS, MAX_LOGPROB_TOKEN_IDS, PARAMETERS, SamplingParams
from tpu_spec.metadata.thinking import ThinkingTags

CONFIG_KEY = "tpu_spec"
_GREEDY_BELOW = 1e-5  # vLLM's threshold
# vLLM itself ends a request, and does all that needs text. Every other parameter of the sampler is read from
# vLLM's field of the same name.
SAMPLER_FIELDS = tuple(
    name for name in PARAMETERS if name not in ("max_tokens", "ignore_eos", *ENGINE_PARAMETERS)
)
# These two sets list every field of vLLM's that a request may set. Any other is refused.
HONOURED_FIELDS = frozenset({*SAMPLER_FIELDS, "bad_words", "prompt_logprobs"})
FIELDS_LEFT_TO_VLLM = frozenset({
    # The scheduler's.
    "max_tokens", "ignore_eos", "repetition_detection", "structured_outputs", "skip_reading_prefix_cache",
    "routed_experts_prompt_start", "extra_args",
    # The front end's. It only warns of `watermarking`, as --watermark-config is refused.
    "n", "stop", "detokenize", "skip_special_tokens", "spaces_between_special_tokens", "flat_logprobs",
    "include_stop_str_in_output", "output_kind", "stream_interval", "output_text_buffer_length", "skip_clone",
    "watermarking",
})  # fmt: skip
_CAPACITIES = Capacities(max_logit_bias=1024, max_stop_token_ids=256, max_bad_word_length=255)
# vLLM's own flags set the other two.
_SETTINGS = [name for name in vars(_CAPACITIES) if name not in ("max_logprobs", "max_trace_tokens")]


def convert(params: Any, vocab_size: int) -> SamplingParams:
    """Returns the part of a vLLM `SamplingParams` that bears on the draw."""
    stops = params.all_stop_token_ids if params.min_tokens else ()
    fields: dict[str, Any] = {name: getattr(params, name) for name in SAMPLER_FIELDS}
    fields |= {
        "temperature": 0 if params.temperature < _GREEDY_BELOW else params.temperature,
        "logprobs": vocab_size if params.logprobs == -1 else params.logprobs,
        "allowed_token_ids": params.allowed_token_ids or None,
        # A tokenizer may know ids that the model never gives.
        "bad_words_token_ids": [
            word for word in params.bad_words_token_ids or () if word and max(word) < vocab_size
        ],
        "stop_token_ids": [token for token in stops if 0 <= token < vocab_size],
    }
    return SamplingParams(**fields)


def thinking_tags(params: SamplingParams, vllm_config: Any) -> ThinkingTags | None:
    """Returns the server's tags for a request with a budget. vLLM refuses one where there are none."""
    if params.thinking_token_budget is None:
        return None
    tags = vllm_config.reasoning_config
    return ThinkingTags(
        start=tags.reasoning_start_token_ids,
        end=tags.natural_reasoning_end_token_ids,
        forced_end=tags.reasoning_end_token_ids,
    )


def tiers(vllm_config: Any) -> Tiers:
    """Returns the room for each request's lists, with what `--additional-config` says of it."""
    given, model = vllm_config.additional_config.get(CONFIG_KEY, {}), vllm_config.model_config
    if not isinstance(given, dict) or not given.keys() <= set(_SETTINGS):
        raise ValueError(f"{CONFIG_KEY!r} in --additional-config may set {_SETTINGS}, but is {given!r}.")
    first = dataclasses.replace(
        _CAPACITIES,
        max_logprobs=max(model.max_logprobs, MAX_LOGPROB_TOKEN_IDS),
        max_trace_tokens=model.max_model_len if model.enable_trace_replay else 1,
        **given,
    )
    return tiers_of(first, min(model.max_model_len, model.get_vocab_size()))
