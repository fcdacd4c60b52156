"""The one way in which the plug-in changes vLLM."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a function of a class or module call `wrapper(original, ...)`. A missing one raises at once."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)


def switch_off(owner: Any, name: str) -> None:
    around(owner, name, lambda *args, **kwargs: None)
