"""Constrains a request to a JSON schema, with llguidance (`pip install "tpu-spec[grammar]"`)."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np

from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.runtime.engine import Engine

__all__ = ["JsonSchemaGrammar"]


class JsonSchemaGrammar:
    """A grammar for one request of `Engine.generate`."""

    def __init__(self, engine: Engine, schema: Mapping[str, Any]) -> None:
        if engine.tokenizer is None or not engine.eos_token_ids:
            raise ValueError("A JSON schema needs a model with a tokenizer and an end token.")
        eos_token_id = engine.tokenizer.eos_token_id
        if eos_token_id not in engine.eos_token_ids:
            eos_token_id = engine.eos_token_ids[0]
        # Without free whitespace a model cannot pad its answer for ever.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        self._matcher = llguidance.LLMatcher(
            _convert(engine.tokenizer, engine.vocab_size, eos_token_id),
            llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=layout),
            log_level=0,
        )
        self._raise_if_failed()

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        matcher = self._matcher.deep_copy()
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmasks, 0)
        for row, token in enumerate(draft_token_ids):
            if not bitmasks[row, token // 32] >> token % 32 & 1:
                break
            matcher.consume_token(token)
            llguidance.numpy.fill_next_token_bitmask(matcher, bitmasks, row + 1)
        self._raise_if_failed(matcher)

    def accept(self, token_ids: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(token_ids))
        self._raise_if_failed()

    def _raise_if_failed(self, matcher: Any = None) -> None:
        matcher = matcher or self._matcher
        if matcher.is_error():
            raise ValueError(f"The JSON schema cannot be followed: {matcher.get_error().splitlines()[0]}")


@functools.lru_cache(maxsize=4)
def _convert(tokenizer: Tokenizer, vocab_size: int, eos_token_id: int) -> Any:
    return llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=vocab_size, eos_token=eos_token_id)
