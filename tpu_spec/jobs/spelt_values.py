"""Like vLLM, reads numbers and truth values that are spelt as texts, as spreadsheets export them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from tpu_spec.metadata.params import PARAMETERS

_NUMBER_FIELDS = {
    *(name for name, parameter in PARAMETERS.items() if parameter.value_type not in (bool, str)),
    "best_of", "length_penalty", "max_completion_tokens", "routed_experts_prompt_start",
    "thinking_token_budget", "top_logprobs",
}  # fmt: skip
_FLAG_FIELDS = {
    *(name for name, parameter in PARAMETERS.items() if parameter.value_type is bool),
    "add_generation_prompt", "add_special_tokens", "continue_final_message", "echo", "include_reasoning",
    "include_stop_str_in_output", "logprobs", "parallel_tool_calls", "raw", "return_prompt_text",
    "return_token_offsets", "skip_special_tokens", "spaces_between_special_tokens", "stream",
    "use_beam_search", "watermarking",
}  # fmt: skip
_TRUTH = {
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
    **dict.fromkeys(["0", "off", "f", "false", "n", "no"], False),
}


def with_spelt_values_read(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A text that spells no such value stays, for its field's own check to refuse."""
    return {name: _read(name, value) for name, value in fields.items()}


def _read(name: str, value: Any) -> Any:
    if name in _NUMBER_FIELDS:
        if isinstance(value, dict):
            return {key: _number(item) for key, item in value.items()}
        value = [*map(_number, value)] if isinstance(value, list) else _number(value)
    return _TRUTH.get(value.lower(), value) if name in _FLAG_FIELDS and isinstance(value, str) else value


def _number(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():  # a float would round a long seed
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
