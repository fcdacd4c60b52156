"""Reads the values of a checkpoint's JSON files, each with its type and range checked."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

REQUIRED: Any = object()
MAX_SIZE = 2**31 - 1
_MAX_NUMBER = 1e30  # well inside float32


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object. Null counts as absent, and every error names the file and the key."""

    values: Mapping[str, Any]
    file: str = "config.json"
    prefix: str = ""  # the path of a nested object, as in "rope_scaling."

    def get(self, name: str, default: Any = None) -> Any:
        if self.values.get(name) is not None:
            return self.values[name]
        if default is REQUIRED:
            raise ValueError(f"{self.file} lacks {self.prefix}{name}.")
        return default

    def refuse(self, name: str, reason: str = "is not supported") -> NoReturn:
        shown = json.dumps(self.values.get(name), default=repr)
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        key = name if str(name).isprintable() else repr(name)
        raise ValueError(f"{self.file} has {self.prefix}{key}={shown}, which {reason}.")

    def checked(self, name: str, default: Any, rule: str, holds: Callable[[Any], bool]) -> Any:
        if self.values.get(name) is not None and not holds(self.values[name]):
            self.refuse(name, f"must be {rule}")
        return self.get(name, default)

    def integer(self, name: str, default: Any = REQUIRED, *, low: int = 1, high: int = MAX_SIZE) -> Any:
        rule = f"an integer from {low} to {high}"
        value = self.checked(name, default, rule, lambda x: is_integer(x) and low <= x <= high)
        return value if value is None else int(value)

    def number(self, name: str, default: Any = REQUIRED, *, above: float = 0) -> Any:
        rule = f"a finite number above {above:g}"
        value = self.checked(name, default, rule, lambda x: _is_number(x) and above < x <= _MAX_NUMBER)
        return value if value is None else float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.checked(name, default, "true or false", lambda x: x in (0, 1)))

    def choice(self, name: str, default: Any, choices: Any) -> Any:
        if (value := self.get(name, default)) not in list(choices):
            self.refuse(name, f"is not supported. Use one of: {', '.join(choices)}")
        return value

    def text(self, name: str) -> str | None:
        return self.checked(name, None, "a text", lambda x: isinstance(x, str))

    def texts(self, name: str) -> list[str]:
        return list(self.checked(name, (), "a list of texts", _list_of(lambda x: isinstance(x, str))))

    def integers(self, name: str) -> list[int]:
        return [*map(int, self.checked(name, (), "a list of integers", _list_of(is_integer)))]

    def nested(self, name: str) -> "Settings":
        values = self.checked(name, {}, "a JSON object", lambda x: isinstance(x, Mapping))
        return Settings(values, self.file, f"{self.prefix}{name}.")

    def require(self, implemented: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses an option that has another value than those which the code implements."""
        for name, values in implemented.items():
            if self.get(name) not in (None, *values):
                self.refuse(name)


def is_integer(value: Any) -> bool:
    """JSON writers turn 50 into 50.0, so that counts."""
    return _is_number(value) and (isinstance(value, int) or value.is_integer())


def is_list_of_objects(value: Any) -> bool:
    return _list_of(lambda x: isinstance(x, dict))(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _list_of(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(holds, value))
