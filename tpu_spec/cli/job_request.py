"""Turns a JSON object, or the command line's one prompt, into the arguments of `Engine.add_request`."""

import contextlib
import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_spec.cli.openai_request import OPENAI_FIELDS, from_openai, with_parsed_arguments, with_text_content
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import Grammar

_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_CHAT_FIELDS = ("tools", "chat_template_kwargs")
_SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_OTHER_FIELDS = ("id", "custom_id", "raw", "json_schema")
FIELDS = (*_OTHER_FIELDS, *_PROMPT_FIELDS, *_CHAT_FIELDS, *_SAMPLING_FIELDS, *OPENAI_FIELDS)


class Request(NamedTuple):
    prompt: Any
    params: SamplingParams
    grammar: Grammar | None


def read_request(record: Mapping[str, Any], defaults: Mapping[str, Any], engine: Engine) -> Request:
    """A field that is null counts as absent, as in a table that was saved as JSON."""
    own = from_openai(record)
    for name in own:
        if name not in FIELDS:
            close = difflib.get_close_matches(name.lower(), FIELDS, n=1, cutoff=0.8)
            remedy = f"Did you mean {close[0]!r}?" if close else 'Your own data can go under "id".'
            raise ValueError(f"The field {name!r} is not known. {remedy}")
    fields = {name: value for name, value in {**defaults, **own}.items() if value is not None}
    params = SamplingParams(**{name: fields[name] for name in _SAMPLING_FIELDS if name in fields})
    grammar = _grammar(engine, fields["json_schema"]) if "json_schema" in fields else None
    prompt = _plain_prompt(fields, engine)
    if prompt is None:
        return Request(_chat_prompt(fields, defaults, engine), params, grammar)
    if unused := [name for name in _CHAT_FIELDS if own.get(name)]:
        raise ValueError(f"{unused[0]} is for the chat template, which this prompt does not go through.")
    return Request(prompt, params, grammar)


def _plain_prompt(fields: Mapping[str, Any], engine: Engine) -> Any:
    """Returns None for a chat."""
    given, is_raw = [name for name in _PROMPT_FIELDS if name in fields], fields.get("raw", False)
    if len(given) != 1:
        raise ValueError(f"It must have exactly one of the fields {', '.join(_PROMPT_FIELDS)}.")
    if not isinstance(is_raw, bool):
        raise ValueError(f"raw must be true or false, not {is_raw!r}.")
    name, prompt, tokenizer = given[0], fields[given[0]], engine.tokenizer
    if name == "messages":
        return None
    if name == "prompt_token_ids":
        if not isinstance(prompt, list):
            raise ValueError("prompt_token_ids must be a list of ids.")
        return prompt
    if not isinstance(prompt, str):
        raise ValueError('prompt must be a text. A chat goes under "messages", ids under "prompt_token_ids".')
    return prompt if is_raw or not (tokenizer and tokenizer.has_chat_template) else None


def _chat_prompt(fields: Mapping[str, Any], defaults: Mapping[str, Any], engine: Engine) -> list[int]:
    messages = with_text_content(fields.get("messages", [{"role": "user", "content": fields.get("prompt")}]))
    if engine.tokenizer is None:
        raise ValueError("messages needs a tokenizer.json, and the model has none.")
    if not isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        raise ValueError("chat_template_kwargs must be a JSON object.")
    shared = defaults.get("chat_template_kwargs", {})
    if variables.get("chat_template", shared.get("chat_template")) != shared.get("chat_template"):
        # A template is a program, and one that never ends would hold up the other lines.
        raise ValueError("A line may not set chat_template. Put it in --chat-template-kwargs.")
    options = {
        "max_model_len": engine.max_model_len,
        "tools": fields.get("tools"),
        "chat_template_kwargs": shared | variables,
    }
    if (parsed := [*map(with_parsed_arguments, messages)]) != messages:
        with contextlib.suppress(ValueError):  # a few templates need the arguments as a text
            return engine.tokenizer.encode_chat(parsed, **options)
    return engine.tokenizer.encode_chat(messages, **options)


def _grammar(engine: Engine, schema: Any) -> Grammar:
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object.")
    try:
        from tpu_spec.integrations.llguidance import JsonSchemaGrammar
    except ImportError:
        raise ValueError("A JSON schema needs llguidance. Install it with: pip install llguidance") from None
    return JsonSchemaGrammar(engine, schema)
