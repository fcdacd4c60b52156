"""A request's constraint on its text: the fields that can give one, and the grammar that they make."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from tpu_spec.jobs.json_lines import without_nulls
from tpu_spec.jobs.request_keys import refuse_unknown
from tpu_spec.models.settings import Settings
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import Grammar

# By a job's own field, vLLM's name for it. That is a key of `structured_outputs`, or follows "guided_".
_VLLM_NAMES = {"json_schema": "json", "choice": "choice", "regex": "regex", "grammar": "grammar"}
_KIND_OF_FIELD = {field: kind for kind, name in _VLLM_NAMES.items() for field in (kind, f"guided_{name}")}
CONSTRAINT_FIELDS = (*_KIND_OF_FIELD, "response_format", "structured_outputs")
_ANY_OBJECT = {"type": "object"}


def read_constraint(request: Settings) -> dict[str, Any]:
    """Returns the job's own field for it. The others are None, since it replaces a flag of any kind."""
    named = {name: _constraint_under(request, name) for name in CONSTRAINT_FIELDS if name in request.values}
    given = [name for name, constraint in named.items() if constraint]
    if len(given) > 1:
        raise ValueError(f"It has both {given[0]} and {given[1]}. Keep one.")
    return dict.fromkeys(_VLLM_NAMES if named else ()) | (named[given[0]] if given else {})


def make_grammar(fields: Mapping[str, Any], engine: Engine) -> Grammar | None:
    if (kind := next(filter(fields.__contains__, _VLLM_NAMES), None)) is None:
        return None
    if kind == "json_schema" and not isinstance(fields[kind], dict):
        raise ValueError("json_schema must be a JSON object.")
    try:
        from tpu_spec.integrations import llguidance
    except ImportError:
        raise ValueError(f"{kind} needs llguidance. Install it with: pip install llguidance") from None
    classes: dict[str, Any] = {
        "json_schema": llguidance.JsonSchemaGrammar,
        "choice": llguidance.ChoiceGrammar,
        "regex": llguidance.RegexGrammar,
        "grammar": llguidance.EbnfGrammar,
    }
    return classes[kind](engine, fields[kind])


def _constraint_under(request: Settings, name: str) -> dict[str, Any]:
    """Returns nothing for plain text."""
    if name in _KIND_OF_FIELD:
        return _own_field(_KIND_OF_FIELD[name], name, request.get(name))
    wanted = request.nested(name)
    given = without_nulls(wanted.values)
    if name == "response_format":
        form = wanted.choice("type", None, ("text", "json_object", "json_schema"))
        if form == "json_schema":
            return _own_field("json_schema", name, given)
        refuse_unknown(given, ["type"], f"a {name} of the type {form}")
        return {"json_schema": _ANY_OBJECT} if form == "json_object" else {}
    # The JSON has no free whitespace either way.
    options = given.keys() - {*_VLLM_NAMES.values(), "json_object", "disable_any_whitespace"}
    wanted.require(dict.fromkeys(options, (False,)))
    found = [
        _own_field(kind, f"{name}.{key}", given[key]) for kind, key in _VLLM_NAMES.items() if key in given
    ]
    found += [{"json_schema": _ANY_OBJECT}] if wanted.flag("json_object") else []
    if len(found) != 1:
        raise ValueError(f"{name} must have exactly one of: {', '.join(_VLLM_NAMES.values())}, json_object.")
    return found[0]


def _own_field(kind: str, where: str, value: Any) -> dict[str, Any]:
    return {kind: _unwrapped(where, value) if kind == "json_schema" else value}


def _unwrapped(where: str, schema: Any) -> Any:
    """Returns the schema that a JSON text, a `response_format` or OpenAI's wrapper holds."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if (held := json.loads(schema)) is not None:
            schema = held
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "json_schema":
        schema = {key: value for key, value in schema.items() if key != "type"}
        if not schema:
            raise ValueError(f'{where} must have its schema under "json_schema".')
    for key in ("json_schema", "schema"):
        if schema.get(key) is not None:
            refuse_unknown(without_nulls(schema), (key, "name", "description", "strict"), where)
            return _unwrapped(f"{where}.{key}", schema[key])
    return schema
