"""Rewrites a request in OpenAI's form, bare or as a line of a Batch file, with a job's own fields."""

import math
from collections.abc import Mapping
from typing import Any

from tpu_spec.jobs.json_lines import without_nulls
from tpu_spec.jobs.request_keys import warn_unused
from tpu_spec.jobs.spelt_values import read_spelt
from tpu_spec.jobs.structured_outputs import CONSTRAINT_FIELDS, read_constraint
from tpu_spec.metadata.params import PARAMETERS
from tpu_spec.models.settings import Settings, is_integer

_BATCH_FIELDS = ("method", "url", "body")
_CHAT_URL = "/v1/chat/completions"
# For the provider's routing, speed, billing and records, or for the form of the result.
_INERT_FIELDS = (
    "metadata", "model", "prediction", "priority", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "return_mm_kwargs", "return_token_ids",
    "return_tokens_as_token_ids", "safety_identifier", "service_tier", "session_id", "store",
    "stream_interval", "stream_options", "user",
)  # fmt: skip
_OLDER_TOOL_FIELDS = ("functions", "function_call")
# Not supported, but for the values that ask for what a job does anyway.
_FIXED_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["audio", "chat_template", "moderation", "prompt_embeds", "web_search_options"], ()),
    **dict.fromkeys(["guided_decoding_backend", "guided_whitespace_pattern"], ()),
    **dict.fromkeys(["structural_tag", "truncation_side"], ()),
    **dict.fromkeys(["ec_transfer_params", "kv_transfer_params", "vllm_xargs"], ({},)),
    **dict.fromkeys(["media_io_kwargs", "mm_processor_kwargs"], ({},)),
    **dict.fromkeys(["early_stopping", "echo", "stream", "use_beam_search", "watermarking"], (False,)),
    **dict.fromkeys(["return_prompt_text", "return_token_offsets"], (False,)),
    **dict.fromkeys(["include_reasoning", "parallel_tool_calls", "spaces_between_special_tokens"], (True,)),
    "best_of": (1,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "routed_experts_prompt_start": (0,),
    "suffix": ("",),
    "tool_choice": ("auto", "none"),
    "verbosity": ("medium",),
}
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort")
_REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
OPENAI_FIELDS = (
    *_BATCH_FIELDS, *_INERT_FIELDS, *_OLDER_TOOL_FIELDS, *_FIXED_FIELDS, *_TEMPLATE_FIELDS,
    *CONSTRAINT_FIELDS, "extra_body", "max_completion_tokens", "top_logprobs",
)  # fmt: skip
_VALUE_TYPES = {
    **{name: type(x) for name, values in _FIXED_FIELDS.items() for x in values if isinstance(x, int)},
    **{name: parameter.value_type for name, parameter in PARAMETERS.items()},
    **dict.fromkeys(["max_completion_tokens", "top_logprobs"], int),
    **dict.fromkeys(["add_generation_prompt", "add_special_tokens", "continue_final_message", "raw"], bool),
}
_MIN_TEMPERATURE, _MAX_BIAS = 0.01, 100


def from_openai(record: Mapping[str, Any]) -> dict[str, Any]:
    """Other fields pass as they are. A value of None turns off the flag of that name."""
    fields = without_nulls(record)
    if is_batch_line(record):
        fields = _from_batch_line(fields)
    fields = {
        name: read_spelt(value, _VALUE_TYPES.get(name, str))
        for name, value in _with_inner(fields, "extra_body").items()
    }
    # To vLLM these say "none".
    fields = {name: x for name, x in fields.items() if (name, x) not in (("seed", -1), ("tools", []))}
    if "tools" not in fields:
        fields.pop("parallel_tool_calls", None)
    request = Settings(fields, "It")
    request.require(_FIXED_FIELDS)
    for name in filter(fields.get, _OLDER_TOOL_FIELDS):
        warn_unused(f"'tools' has replaced the field {name!r}, which")
    own = {name: value for name, value in fields.items() if name not in OPENAI_FIELDS}
    if "max_completion_tokens" in fields:
        own["max_tokens"] = request.integer("max_completion_tokens")
    if is_batch_line(record) or "messages" in fields:
        own |= _within_vllms_bounds(fields)
    return own | _template_variables(request) | _logprobs(request) | read_constraint(request)


def is_batch_line(record: Mapping[str, Any]) -> bool:
    return any(record.get(name) is not None for name in _BATCH_FIELDS)


def is_chat_line(line: Mapping[str, Any]) -> bool:
    return (line.get("url") or _CHAT_URL).rstrip("/").endswith("/chat/completions")


def _from_batch_line(line: dict[str, Any]) -> dict[str, Any]:
    batch = Settings(line, "It")
    batch.require({"method": ("POST", "post")})
    url = batch.get("url", _CHAT_URL)
    if not (isinstance(url, str) and url.rstrip("/").endswith("/completions")):
        batch.refuse("url", "is not supported. Use /v1/chat/completions or /v1/completions")
    if "body" not in line:
        raise ValueError('A line of a Batch file must have its request under "body".')
    fields = _with_inner({name: x for name, x in line.items() if name not in ("method", "url")}, "body")
    if is_chat_line(line) or "prompt" not in fields:
        return fields
    prompt = fields["prompt"]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"prompt holds {len(prompt)} prompts. Give each a line of its own.")
        prompt = prompt[0]
    if isinstance(prompt, list) and "prompt_token_ids" not in fields:
        return without_nulls(fields | {"prompt": None, "prompt_token_ids": prompt})
    return {"raw": True} | fields | {"prompt": prompt}


def _with_inner(fields: dict[str, Any], name: str) -> dict[str, Any]:
    inner = without_nulls(Settings(fields, "It").nested(name).values)
    outer = {key: value for key, value in fields.items() if key != name}
    if twice := inner.keys() & outer.keys():
        raise ValueError(f"It gives {min(twice)!r} twice, in {name} and beside it.")
    if misplaced := inner.keys() & {"id", "custom_id", name, *_BATCH_FIELDS}:
        raise ValueError(f"{min(misplaced)!r} belongs at the top of the line, not in {name}.")
    return outer | inner


def _within_vllms_bounds(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Values that are not valid stay as they are, for `SamplingParams` to refuse."""

    def is_finite(value: Any) -> bool:
        return type(value) in (int, float) and -math.inf < value < math.inf

    bounded: dict[str, Any] = {}
    if is_finite(fields.get("temperature")) and 0 < fields["temperature"] < _MIN_TEMPERATURE:
        bounded["temperature"] = _MIN_TEMPERATURE
    if isinstance(biases := fields.get("logit_bias"), dict):
        bounded["logit_bias"] = {
            token: max(-_MAX_BIAS, min(x, _MAX_BIAS)) if is_finite(x) else x for token, x in biases.items()
        }
    return bounded


def _template_variables(request: Settings) -> dict[str, Any]:
    given = request.nested("chat_template_kwargs").values
    variables = {name: value for name, value in given.items() if value not in (None, "auto")}  # as in vLLM
    if "tools" in variables and "tools" in request.values:
        raise ValueError("It gives 'tools' twice, in chat_template_kwargs and beside it.")
    variables |= {name: request.get(name) for name in _TEMPLATE_FIELDS if name in request.values}
    if "reasoning_effort" in request.values:
        effort = request.choice("reasoning_effort", None, _REASONING_EFFORTS)
        variables |= {} if "enable_thinking" in given else {"enable_thinking": effort != "none"}
    return {"chat_template_kwargs": variables}


def _logprobs(request: Settings) -> dict[str, Any]:
    """`logprob_token_ids` takes the place of the likeliest tokens. Each replaces the other's flag."""
    wanted, count = read_spelt(request.get("logprobs"), bool), request.integer("top_logprobs", 0, low=0)
    if count and wanted != 1:
        request.refuse("top_logprobs", 'needs "logprobs": true')
    if request.get("logprob_token_ids"):
        request.checked(
            "logprobs", None, "true or a number beside logprob_token_ids", lambda _: _asks(wanted)
        )
        return {"logprobs": None}
    if wanted is None:
        return {}
    if count or isinstance(wanted, bool):
        wanted = count if wanted else None
    return {"logprobs": wanted, "logprob_token_ids": None}


def _asks(logprobs: Any) -> bool:
    return logprobs is True or (is_integer(logprobs) and logprobs >= 0)
