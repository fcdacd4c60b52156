"""Counts XLA compilations."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def record_compiles() -> Iterator[list[str]]:
    """Yields a list that gains the function's name whenever anything in this process is compiled."""
    names: list[str] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            names.append(str(details.get("fun_name", "unknown")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
