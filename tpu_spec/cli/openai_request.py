"""Rewrites a request in OpenAI's form, bare or as a line of a Batch file, with a job's own fields."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from tpu_spec.models.settings import Settings

_BATCH_FIELDS = ("method", "url", "body")
# For the provider's routing, speed, billing and records.
_INERT_FIELDS = (
    "cache_salt", "metadata", "model", "prediction", "priority", "prompt_cache_key", "prompt_cache_retention",
    "request_id", "safety_identifier", "service_tier", "store", "stream_options", "user",
)  # fmt: skip
# With the values that ask for what a job does anyway. The last five are vLLM's.
_FIXED_FIELDS: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "stream": (False,),
    "suffix": ("",),
    "tool_choice": ("auto", "none"),
    "verbosity": ("medium",),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "use_beam_search": (False,),
}
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort")
_SCHEMA_FIELDS = ("json_schema", "response_format", "guided_json", "structured_outputs")
OPENAI_FIELDS = (
    *_BATCH_FIELDS, *_INERT_FIELDS, *_FIXED_FIELDS, *_TEMPLATE_FIELDS, *_SCHEMA_FIELDS[1:], "extra_body",
    "max_completion_tokens", "top_logprobs",
)  # fmt: skip


def from_openai(record: Mapping[str, Any]) -> dict[str, Any]:
    """Other fields pass as they are. A value of None turns off the flag of that name."""
    fields = _without_nulls(record)
    if fields.keys() & _BATCH_FIELDS:
        fields = _from_batch_line(fields)
    fields = _with_inner(fields, "extra_body")
    request = Settings(fields, "It")
    if not fields.get("tools"):
        fields.pop("parallel_tool_calls", None)
    request.require(_FIXED_FIELDS)
    own = {name: value for name, value in fields.items() if name not in OPENAI_FIELDS}
    if "max_completion_tokens" in fields:
        own["max_tokens"] = request.integer("max_completion_tokens")
    if variables := {name: fields[name] for name in _TEMPLATE_FIELDS if name in fields}:
        own["chat_template_kwargs"] = {**request.nested("chat_template_kwargs").values, **variables}
    return own | _logprobs(request) | _json_schema(request)


def with_text_content(messages: Any) -> list[dict[str, Any]]:
    """Joins each message's text parts by line breaks, as vLLM does."""
    if not (isinstance(messages, list) and messages and all(isinstance(x, dict) for x in messages)):
        raise ValueError('messages must be a list of objects, each with a "role" and a "content".')
    return [_with_text(f"messages[{index}]", message) for index, message in enumerate(messages)]


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes a tool call's arguments as a JSON text, and most templates expect the object."""

    def parsed(call: Any) -> Any:
        with contextlib.suppress(KeyError, TypeError):
            arguments = _parsed(call["function"]["arguments"] or "{}")
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(parsed, calls)]} if isinstance(calls, list) else message


def _from_batch_line(line: dict[str, Any]) -> dict[str, Any]:
    batch = Settings(line, "It")
    batch.require({"method": ("POST", "post")})
    url = batch.get("url", "/v1/chat/completions")
    if not (isinstance(url, str) and url.rstrip("/").endswith("/completions")):
        batch.refuse("url", "is not supported. Use /v1/chat/completions or /v1/completions")
    if "body" not in line:
        raise ValueError('A line of a Batch file must have its request under "body".')
    fields = _with_inner({name: x for name, x in line.items() if name not in ("method", "url")}, "body")
    if url.rstrip("/").endswith("/chat/completions") or "prompt" not in fields:
        return fields
    prompt = fields.pop("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"prompt holds {len(prompt)} prompts. Give each a line of its own.")
        prompt = prompt[0]
    return {"raw": True, "prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt} | fields


def _with_inner(fields: dict[str, Any], name: str) -> dict[str, Any]:
    inner = _without_nulls(Settings(fields, "It").nested(name).values)
    outer = {key: value for key, value in fields.items() if key != name}
    if twice := inner.keys() & outer.keys():
        raise ValueError(f"It gives {min(twice)!r} twice, in {name} and beside it.")
    return outer | inner


def _logprobs(request: Settings) -> dict[str, Any]:
    wanted, count = request.get("logprobs"), request.integer("top_logprobs", 0, low=0)
    if count and wanted is not True:
        request.refuse("top_logprobs", 'needs "logprobs": true')
    return {"logprobs": count if wanted else None} if isinstance(wanted, bool) else {}


def _json_schema(request: Settings) -> dict[str, Any]:
    given = [name for name in _SCHEMA_FIELDS if name in request.values]
    if len(given) > 1:
        raise ValueError(f"It has both {given[0]} and {given[1]}. Keep one.")
    if given == ["response_format"]:
        wanted = request.nested("response_format")
        kind = wanted.choice("type", None, ("text", "json_object", "json_schema"))
        schemas = {"text": None, "json_object": {"type": "object"}, "json_schema": wanted.values}
        return {"json_schema": schemas[kind]}
    if given == ["structured_outputs"]:
        wanted = request.nested("structured_outputs")
        wanted.require({name: (False,) for name in wanted.values if name != "json"})
        return {"json_schema": _parsed(wanted.get("json"))}
    return {"json_schema": _parsed(request.get(given[0]))} if given else {}


def _parsed(value: Any) -> Any:
    """Returns the value that a JSON text holds, and anything else as it is."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if (held := json.loads(value)) is not None:
            return held
    return value


def _with_text(name: str, message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(message.get("role"), str):
        raise ValueError(f'{name} must have a text under "role".')
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if not isinstance(content, list):
        raise ValueError(f'{name} must have a text, or a list of text parts, under "content".')
    texts = []
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        Settings(part, f"A part of {name}").require({"type": ("text", "input_text", "output_text")})
        if not isinstance(part.get("text"), str):
            raise ValueError(f'Each part of {name} must have a text under "text".')
        texts.append(part["text"])
    return message | {"content": "\n".join(texts)}


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
