"""Rewrites OpenAI's messages and tools into what vLLM hands a chat template."""

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from tpu_spec.jobs.request_keys import refuse_unknown, warn_unused
from tpu_spec.models.settings import Settings, is_list_of_objects
from tpu_spec.text.template_features import TemplateFeatures

Message = dict[str, Any]

# The keys of a message that reach the template under one role only.
_ROLE_OF_KEY = {
    "tool_calls": "assistant",
    "reasoning": "assistant",
    "reasoning_content": "assistant",
    "tool_call_id": "tool",
    "tools": "developer",
}
_UNUSED_KEYS = ("refusal", "function_call", "audio", "annotations")
_CACHE_KEYS = ("cache_control", "prompt_cache_breakpoint")  # for a provider's billing
_MESSAGE_KEYS = ("role", "content", "name", "task", *_ROLE_OF_KEY, *_UNUSED_KEYS, *_CACHE_KEYS)
# By a part's type, the key of its text.
_TEXT_KEYS = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **{"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"},
}
_PART_NOTES = ("annotations", "cache_control", "logprobs", "signature")  # which stay with the part
_BILLING_HEADER = "x-anthropic-billing-header"  # a gateway's line, which differs in every request


def read_messages(messages: Any, template: TemplateFeatures) -> list[Message]:
    if not (messages and is_list_of_objects(messages)):
        raise ValueError('messages must be a list of objects, each with a "role" and a "content".')
    chat = [_message(f"messages[{index}]", message, template) for index, message in enumerate(messages)]
    if "developer" in template.names or all(message["role"] != "developer" for message in chat):
        return chat
    return _with_developer_as_system(chat)


def read_tools(tools: Any, template: TemplateFeatures) -> list[dict[str, Any]]:
    if not is_list_of_objects(tools):
        raise ValueError("tools must be a list of JSON objects.")
    return [_tool(f"tools[{index}]", tool, template) for index, tool in enumerate(tools)]


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI writes a tool call's arguments as a JSON text, and most templates expect the object."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _arguments(call["function"].get("arguments"))}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(x["text"] for x in content if "text" in x)


def _message(where: str, given: Mapping[str, Any], template: TemplateFeatures) -> Message:
    fields = Settings(given, "It", f"{where}.")
    if not isinstance(role := given.get("role"), str):
        raise ValueError(f'{where} must have a text under "role".')
    own_keys = _keys_of_the_template(where, given, _MESSAGE_KEYS, template)
    for key, value in given.items():
        if value and (key in _UNUSED_KEYS or _ROLE_OF_KEY.get(key, role) != role):
            warn_unused(f"The {key!r} of a message with the role {role[:50]!r}")
    message: Message = {"role": role, "content": _content(where, role, given.get("content"), template)}
    if role == "assistant":
        if calls := fields.checked("tool_calls", None, "a list of objects", is_list_of_objects):
            message["tool_calls"] = [_call(f"{where}.tool_calls[{i}]", x) for i, x in enumerate(calls)]
        reasoning = fields.text("reasoning" if fields.get("reasoning") is not None else "reasoning_content")
        if reasoning != fields.get("reasoning_content", reasoning):
            warn_unused("A 'reasoning_content' beside another 'reasoning'")
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if "thinking" in template.names:  # its name in some templates, which `transformers` fills in
            message["thinking"] = reasoning
    if role == "tool":
        message["tool_call_id"] = given.get("tool_call_id")
    message |= {"name": fields.text("name"), "task": fields.text("task")}
    message = {key: value for key, value in message.items() if value is not None}
    if role == "developer":
        tools = fields.checked("tools", None, "a list of objects", is_list_of_objects)
        message["tools"] = tools and [*map(_tool_of_a_message, tools)]
    return message | own_keys


def _content(where: str, role: str, content: Any, template: TemplateFeatures) -> str | list[dict[str, Any]]:
    if content is None and role == "assistant":
        content = []
    if not isinstance(content, str | list):
        raise ValueError(f'{where} must have a text, or a list of text parts, under "content".')
    given = [content] if isinstance(content, str) else content
    parts = []
    for index, part in enumerate(given):
        parts += _part(f"{where}.content[{index}]", part, template, is_system=role == "system")
    if not template.takes_parts:
        return "\n".join(filter(None, (part[_TEXT_KEYS[part["type"]]] for part in parts)))
    return text_of(parts) if role == "tool" and all("text" in part for part in parts) else parts


def _part(where: str, given: Any, template: TemplateFeatures, *, is_system: bool) -> list[dict[str, Any]]:
    """Returns the part, or nothing if it is only a billing header."""
    if isinstance(given, str):
        given = {"text": given}
    if not isinstance(given, dict):
        raise ValueError(f"{where} must be a text or an object.")
    kind = Settings(given, "It", f"{where}.").choice("type", "text", _TEXT_KEYS)
    if not isinstance(text := given.get(key := _TEXT_KEYS[kind]), str):
        raise ValueError(f'{where} must have a text under "{key}".')
    known = ("type", key, "closed", *_PART_NOTES, *_CACHE_KEYS)
    if not template.takes_parts:  # nothing but its text can reach the template
        template = template._replace(names=frozenset())
    own_keys = _keys_of_the_template(where, given, known, template)
    if kind == "tool_reference":
        return [{"type": kind, "name": text} | own_keys]
    if is_system and kind == "text" and text.startswith(_BILLING_HEADER):
        _, _, text = text.partition("\n")
        if not text:
            return []
    return [
        {"type": "text", "text": text} | {key: x for key, x in given.items() if key in _PART_NOTES} | own_keys
    ]


def _call(where: str, given: dict[str, Any]) -> dict[str, Any]:
    """All of it reaches the template, which may print it as JSON, so the keys come in vLLM's order."""
    function = _in_order(_function(where, given).values, "arguments", "name")
    return _in_order(given | {"function": function}, "id", "function", "type")


def _function(where: str, given: dict[str, Any]) -> Settings:
    """Returns the "function" of a tool, or of a call to one."""
    holder = Settings(given, "It", f"{where}.")
    holder.require({"type": ("function",)})
    if not isinstance((function := holder.nested("function")).get("name"), str):
        raise ValueError(f'{where} must have a "function" with a "name".')
    return function


def _arguments(value: Any) -> dict[str, Any]:
    parsed: Any = value or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        parsed = json.loads(parsed)
    if isinstance(parsed, dict):
        return parsed
    warn_unused("A tool call's 'arguments' text that holds no JSON object")
    return {}


def _tool(where: str, given: dict[str, Any], template: TemplateFeatures) -> dict[str, Any]:
    """Templates print these as JSON, so the order of the keys and the nulls are part of the prompt."""
    if given.get("function") is None and "name" in given:  # the bare form, which some templates are made for
        return given
    function, defers = _function(where, given), given.get("defer_loading")
    always = {name: function.get(name) for name in ("name", "description", "parameters")}
    optional = {"strict": function.get("strict"), "defer_loading": function.get("defer_loading", defers)}
    definition = always | {name: value for name, value in optional.items() if value is not None}
    definition |= _keys_of_the_template(f"{where}.function", function.values, [*always, *optional], template)
    own_keys = _keys_of_the_template(
        where, given, ("type", "function", "defer_loading", *_CACHE_KEYS), template
    )
    deferral = {} if defers is None else {"defer_loading": defers}
    return {"type": "function", "function": definition} | deferral | own_keys


def _tool_of_a_message(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM orders these otherwise than a request's tools, and adds no nulls."""
    if isinstance(function := given.get("function"), dict):
        given = given | {"function": _in_order(function, "name", "description", "parameters", "strict")}
    return _in_order(given, "function", "type")


def _with_developer_as_system(chat: list[Message]) -> list[Message]:
    """Many templates take one system message, and only at the start, so several become one."""
    if any(message.get("tools") for message in chat if message["role"] == "developer"):
        warn_unused("The 'tools' of a developer message that becomes the system message")
    chat = [
        {key: x for key, x in message.items() if key != "tools"} | {"role": "system"}
        if message["role"] == "developer"
        else message
        for message in chat
    ]
    if all(message["role"] != "system" for message in chat[1:]):
        return chat
    system = [message for message in chat if message["role"] == "system"]
    for key in {key for message in system for key in message} - {"role", "content"}:
        warn_unused(f"The {key!r} of a message that is merged into the system message")
    text = "\n\n".join(filter(None, (text_of(message["content"]) for message in system)))
    return [{"role": "system", "content": text}, *(x for x in chat if x["role"] != "system")]


def _keys_of_the_template(
    where: str, given: Mapping[str, Any], known: Collection[str], template: TemplateFeatures
) -> dict[str, Any]:
    """Returns the keys beyond OpenAI's that this template names, and refuses any other."""
    others = {key: value for key, value in given.items() if key not in known and value is not None}
    refuse_unknown((key for key in others if key not in template.names), known, where)
    return others


def _in_order(values: Mapping[str, Any], *first: str) -> dict[str, Any]:
    return {key: values[key] for key in (*first, *values) if key in values}
