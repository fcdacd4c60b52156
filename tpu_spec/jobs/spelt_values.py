"""Like vLLM, reads numbers and truth values that are spelt as texts, as spreadsheets export them."""

import contextlib
from typing import Any

_TRUTH = {
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
    **dict.fromkeys(["0", "off", "f", "false", "n", "no"], False),
}


def read_spelt(value: Any, value_type: Any) -> Any:
    """A text that spells no such value stays, for its field's own check to refuse."""
    if value_type is str:
        return value
    if value_type is bool:
        return _TRUTH.get(value.lower(), value) if isinstance(value, str) else value
    if isinstance(value, dict):
        return {key: _number(item) for key, item in value.items()}
    return [*map(_number, value)] if isinstance(value, list) else _number(value)


def _number(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():  # a float would round a long seed
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
