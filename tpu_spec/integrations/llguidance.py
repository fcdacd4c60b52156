"""Constrains a request to a schema, choices, a regex or a grammar (`pip install "tpu-spec[grammar]"`)."""

import copy
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import llguidance
import llguidance.numpy
import numpy as np

from tpu_spec.metadata.params import parse_list
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import allows, set_allowed
from tpu_spec.text.tokenizer import Tokenizer

__all__ = ["ChoiceGrammar", "EbnfGrammar", "JsonSchemaGrammar", "RegexGrammar"]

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
_QUOTED_SOURCE = re.compile(r"^ +(\d+ \|.*|\^+)$", re.MULTILINE)  # in llguidance's errors


class _Grammar:
    """A grammar for `Engine.generate`. One object serves any number of requests.

    Attributes:
        eos_token_id: the token that is allowed exactly where the output is complete.
    """

    def __init__(self, engine: Engine, name: str, definition: str) -> None:
        if engine.tokenizer is None or not engine.eos_token_ids:
            raise ValueError(f"{name} needs a model with a tokenizer and an end token.")
        own = engine.tokenizer.eos_token_id
        special = [token for token in engine.eos_token_ids if token in engine.tokenizer.special_tokens]
        self.eos_token_id = own if own in engine.eos_token_ids else (special or engine.eos_token_ids)[0]
        vocabulary = _convert(engine.tokenizer, engine.vocab_size, self.eos_token_id)
        self._name, self._matcher = name, llguidance.LLMatcher(vocabulary, definition, log_level=0)
        self._raise_if_failed(self._matcher)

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
        self._raise_if_failed(matcher)

    def accept(self, token_ids: Sequence[int]) -> None:
        # Under `ignore_eos` the end token repeats, which llguidance takes only one token at a time.
        for token in token_ids:
            self._matcher.consume_token(token)
        self._raise_if_failed(self._matcher)

    def _fill_row(self, matcher: Any, bitmasks: np.ndarray, row: int) -> None:
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmasks, row)
        # llguidance would also allow an end token that is an ordinary one, as text inside a string.
        set_allowed(bitmasks[row], [self.eos_token_id], matcher.is_accepting())

    def _raise_if_failed(self, matcher: Any) -> None:
        if matcher.is_error():
            reason = _QUOTED_SOURCE.sub("", matcher.get_error().partition("\n<state>")[0])
            raise ValueError(f"{self._name} cannot be followed: {' '.join(reason.split())}")


class JsonSchemaGrammar(_Grammar):
    """JSON that follows a schema, which may be in OpenAI's wrapper: `{"name": ..., "schema": {...}}`."""

    def __init__(self, engine: Engine, schema: Mapping[str, Any]) -> None:
        definition = llguidance.LLMatcher.grammar_from_json_schema(_schema_text(schema), defaults=_LAYOUT)
        super().__init__(engine, "The JSON schema", definition)


class ChoiceGrammar(_Grammar):
    """Exactly one of these texts."""

    def __init__(self, engine: Engine, choices: Sequence[str]) -> None:
        literals = [json.dumps(_text("Each choice", choice)) for choice in parse_list("choice", choices)]
        if not literals:
            raise ValueError("choice must hold at least one text.")
        # As one terminal. With a terminal each, some thousands of choices would pass the parser's limits.
        definition = llguidance.LLMatcher.grammar_from_lark(f"start: ONE\nONE: {' | '.join(literals)}")
        super().__init__(engine, "The choice", definition)


class RegexGrammar(_Grammar):
    """A text that matches a regular expression as a whole, in the syntax of Rust's `regex`."""

    def __init__(self, engine: Engine, pattern: str) -> None:
        super().__init__(engine, "The regex", llguidance.grammar_from("regex", _text("regex", pattern)))


class EbnfGrammar(_Grammar):
    """A text of a context-free grammar, in GBNF (`root ::= ...`) or in Lark (`start: ...`)."""

    def __init__(self, engine: Engine, source: str) -> None:
        super().__init__(engine, "The grammar", llguidance.grammar_from("grammar", _text("grammar", source)))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name} must be a text of valid Unicode, not {value!r:.80}.")
    return value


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
