"""Constrains a request to a JSON schema, with llguidance (`pip install "tpu-spec[grammar]"`)."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import llguidance
import llguidance.numpy
import numpy as np

from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import allows, set_allowed
from tpu_spec.text.tokenizer import Tokenizer

__all__ = ["JsonSchemaGrammar"]

# Without free whitespace a model cannot pad its answer for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANNOTATIONS = {
    "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "examples",
    "readOnly", "title", "writeOnly",
}  # fmt: skip
_CONSTRAINTS = {
    "$ref", "additionalItems", "additionalProperties", "allOf", "anyOf", "const", "enum", "exclusiveMaximum",
    "exclusiveMinimum", "format", "items", "maxItems", "maxLength", "maxProperties", "maximum", "minItems",
    "minLength", "minProperties", "minimum", "multipleOf", "oneOf", "pattern", "patternProperties",
    "prefixItems", "properties", "required", "type",
}  # fmt: skip


class JsonSchemaGrammar:
    """A grammar for `Engine.generate`. One object serves any number of requests.

    `schema` may be in OpenAI's wrapper, `{"name": ..., "strict": ..., "schema": {...}}`.

    Attributes:
        eos_token_id: the token that is allowed exactly where the JSON is complete.
    """

    def __init__(self, engine: Engine, schema: Mapping[str, Any]) -> None:
        if engine.tokenizer is None or not engine.eos_token_ids:
            raise ValueError("A JSON schema needs a model with a tokenizer and an end token.")
        own = engine.tokenizer.eos_token_id
        special = [token for token in engine.eos_token_ids if token in engine.tokenizer.special_tokens]
        self.eos_token_id = own if own in engine.eos_token_ids else (special or engine.eos_token_ids)[0]
        self._matcher = llguidance.LLMatcher(
            _convert(engine.tokenizer, engine.vocab_size, self.eos_token_id),
            llguidance.LLMatcher.grammar_from_json_schema(_schema_text(schema), defaults=_LAYOUT),
            log_level=0,
        )
        _raise_if_failed(self._matcher)

    def fork(self) -> Self:
        """Returns a copy that moves on its own."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        matcher = self._matcher.deep_copy()
        self._fill_row(matcher, bitmasks, 0)
        for row, token in enumerate(draft_token_ids):
            if not allows(bitmasks[row], token):
                break
            matcher.consume_token(token)
            self._fill_row(matcher, bitmasks, row + 1)
        _raise_if_failed(matcher)

    def accept(self, token_ids: Sequence[int]) -> None:
        # Under `ignore_eos` the end token repeats, which llguidance takes only one token at a time.
        for token in token_ids:
            self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)

    def _fill_row(self, matcher: Any, bitmasks: np.ndarray, row: int) -> None:
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmasks, row)
        # llguidance would also allow an end token that is an ordinary one, as text inside a string.
        set_allowed(bitmasks[row], [self.eos_token_id], matcher.is_accepting())


def _schema_text(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"The JSON schema must be an object, not a {type(schema).__name__}.")
    if schema.get("type") == "json_schema":  # a whole `response_format`
        schema = {name: value for name, value in schema.items() if name != "type"}
    if not schema.keys() & _CONSTRAINTS:
        if wrapped := schema.keys() & {"schema", "json_schema"}:
            return _schema_text(schema[min(wrapped)])
        if unknown := [
            name for name in schema if name not in _ANNOTATIONS and not f"{name}".startswith("x-")
        ]:
            raise ValueError(
                f"The JSON schema would constrain nothing: {unknown[0]!r} is no keyword that is supported."
                ' An object\'s fields go under "properties".'
            )
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The JSON schema is not JSON: {error}") from None


def _raise_if_failed(matcher: Any) -> None:
    if matcher.is_error():
        raise ValueError(f"The JSON schema cannot be followed: {matcher.get_error().splitlines()[0]}")


@functools.lru_cache(maxsize=4)
def _convert(tokenizer: Tokenizer, vocab_size: int, eos_token_id: int) -> Any:
    layout = json.loads(tokenizer.backend.to_str())
    _drop_tokens_from(vocab_size, layout)
    return llguidance.LLTokenizer(json.dumps(layout), n_vocab=vocab_size, eos_token=eos_token_id)


def _drop_tokens_from(first_id: int, layout: dict[str, Any]) -> None:
    """Takes what the model cannot write out of a `tokenizer.json`.

    Masking it would not do: for a text that the schema fixes, llguidance allows only its usual tokens.
    """
    model = layout["model"]
    layout["added_tokens"] = [token for token in layout["added_tokens"] if token["id"] < first_id]
    if isinstance(model["vocab"], list):
        del model["vocab"][first_id:]
    elif dropped := {text for text, token_id in model["vocab"].items() if token_id >= first_id}:
        model["vocab"] = {text: token_id for text, token_id in model["vocab"].items() if text not in dropped}
        model["merges"] = [pair for pair in model.get("merges", ()) if not dropped & {*pair, "".join(pair)}]
