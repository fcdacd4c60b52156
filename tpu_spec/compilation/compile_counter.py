"""Watches XLA compilations. A program that is loaded from the persistent cache counts as one."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_logger = logging.getLogger("tpu_spec")


@contextlib.contextmanager
def recompile_guard(action: str = "raise") -> Iterator[list[str]]:
    """Reports every JAX compile in this process, on any thread. Enter it after warm-up.

    Args:
        action: "raise" raises a `RuntimeError` out of the call that compiled. "log" lets that call go on,
            and logs a warning with its stack to the logger "tpu_spec".

    Yields:
        A list that gains the name of each function that is compiled.
    """
    if action not in ("raise", "log"):
        raise ValueError(f"{action=} must be 'raise' or 'log'.")

    def report(name: str, seconds: float) -> None:
        message = (
            f"{name} was compiled after warm-up, which took {seconds:.2f} s. It is new, or an argument has a"
            " new shape, dtype, sharding or static value. JAX_EXPLAIN_CACHE_MISSES=1 says which."
        )
        if action == "raise":
            raise RuntimeError(message)
        _logger.warning(message, stack_info=True)

    with record_compiles(report) as names:
        yield names


@contextlib.contextmanager
def record_compiles(report: Callable[[str, float], None] | None = None) -> Iterator[list[str]]:
    """Yields a list that gains the function's name whenever anything in this process is compiled."""
    names: list[str] = []
    renewal: Any = None

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            names.append(str(details.get("fun_name", "unknown")))
            if report:
                report(names[-1], duration_secs)

    def subscribe() -> None:
        """Tunix clears JAX's listeners when a logger closes. Only JAX holds this one, so it then dies."""
        nonlocal renewal
        listener = functools.partial(listen)
        jax.monitoring.register_event_duration_secs_listener(listener)
        renewal = weakref.finalize(listener, subscribe)
        renewal.atexit = False

    subscribe()
    try:
        yield names
    finally:
        listener, *_ = renewal.detach()
        with contextlib.suppress(AssertionError):  # cleared while the traceback of a report kept it alive
            jax.monitoring.unregister_event_duration_listener(listener)
