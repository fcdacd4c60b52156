"""Turns a JSON object, or the command line's one prompt, into the arguments of `Engine.add_request`."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import Grammar

_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_FIELDS = ("id", *_PROMPT_FIELDS, "raw", "json_schema", *_SAMPLING_FIELDS)


class Request(NamedTuple):
    prompt: Any
    params: SamplingParams
    grammar: Grammar | None


def with_defaults(record: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A field that is null counts as absent, as in a table that was saved as JSON."""
    return dict(defaults) | {name: value for name, value in record.items() if value is not None}


def read_request(fields: Mapping[str, Any], engine: Engine) -> Request:
    for name in fields:
        if name not in _FIELDS:
            close = difflib.get_close_matches(name.lower(), _FIELDS, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else 'Your own data can go under "id".'
            raise ValueError(f"The field {name!r} is not known. {remedy}")
    params = SamplingParams(**{name: fields[name] for name in _SAMPLING_FIELDS if name in fields})
    grammar = _grammar(engine, fields["json_schema"]) if "json_schema" in fields else None
    return Request(_prompt(fields, engine), params, grammar)


def _prompt(fields: Mapping[str, Any], engine: Engine) -> Any:
    given, is_raw = [name for name in _PROMPT_FIELDS if name in fields], fields.get("raw", False)
    if len(given) != 1:
        raise ValueError(f"It must have exactly one of the fields {', '.join(_PROMPT_FIELDS)}.")
    if not isinstance(is_raw, bool):
        raise ValueError(f"raw must be true or false, not {is_raw!r}.")
    name, prompt, tokenizer = given[0], fields[given[0]], engine.tokenizer
    if name == "prompt_token_ids":
        if not isinstance(prompt, list):
            raise ValueError("prompt_token_ids must be a list of ids.")
        return prompt
    if name == "prompt":
        if not isinstance(prompt, str):
            raise ValueError(
                'prompt must be a text. A chat goes under "messages", ids under "prompt_token_ids".'
            )
        if is_raw or not (tokenizer and tokenizer.has_chat_template):
            return prompt
    elif not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise ValueError('messages must be a list of objects, each with a text under "role" and "content".')
    if tokenizer is None:
        raise ValueError("messages needs a tokenizer.json, and the model has none.")
    return tokenizer.encode_chat(prompt, max_model_len=engine.max_model_len)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _grammar(engine: Engine, schema: Any) -> Grammar:
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object.")
    try:
        from tpu_spec.integrations.llguidance import JsonSchemaGrammar
    except ImportError:
        raise ValueError("A JSON schema needs llguidance. Install it with: pip install llguidance") from None
    return JsonSchemaGrammar(engine, schema)
