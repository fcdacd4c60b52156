"""Checks on the arguments that `sample`, `verify` and `processed_logits` share. They read shapes only."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.core.call import LOGPROBS_MODES
from tpu_spec.metadata.jax_arrays import as_integers, as_numpy
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, bitmask_words
from tpu_spec.metadata.params import parse_integer
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata


def check_logits(name: str, logits: Any, leading: tuple[int | None, ...], vocab_size: int | None) -> int:
    """Checks that `logits` is [*leading, >=V], where None matches any size. Returns V."""
    if not isinstance(logits, jax.Array | np.ndarray):
        raise ValueError(f"{name} must be a JAX, NumPy or torch array, not {type(logits).__name__}.")
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"{name} must hold floats, not {logits.dtype}.")
    shape = logits.shape
    fits = len(shape) == len(leading) + 1 and 0 not in shape[-1:] and shape[-1] >= (vocab_size or 0)
    if not fits or any(size not in (None, actual) for size, actual in zip(leading, shape, strict=False)):
        expected = ", ".join("rows" if size is None else str(size) for size in leading)
        raise ValueError(f"{name} has shape {shape}, but must be ({expected}, >={vocab_size or 1}).")
    return parse_integer(f"The width of {name}", vocab_size or shape[-1], high=MAX_VOCAB_SIZE)


def check_meta(meta: Any) -> int:
    """Returns the padded number of requests."""
    if not isinstance(meta, TPUSupportedSamplingMetadata):
        raise ValueError(f"meta must be a TPUSupportedSamplingMetadata, not {type(meta).__name__}.")
    return meta.padded_num_reqs


@functools.lru_cache(maxsize=256)
def interned(static: Any) -> Any:
    """Returns one object for all equal ones, so that `jax.jit` has no need to compare them.

    It would turn a Ctrl-C in their `__eq__` into a ValueError.
    """
    return static


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {', '.join(choices)}.")


def check_logprobs_mode(logprobs_mode: str) -> None:
    check_choice("logprobs_mode", logprobs_mode, LOGPROBS_MODES)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name}={value!r} must be True or False.")
    return bool(value)


def integers(name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
    values = as_integers(name, values)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, but must be {shape}.")
    return values


def parse_word(name: str, value: Any) -> np.int32:
    """Returns the bits of a signed or unsigned 32-bit integer."""
    return np.int64(parse_integer(name, value, low=-(2**31), high=2**32 - 1)).astype(np.int32)


def one_or_per_row(name: str, values: Any, num_rows: int) -> jax.Array:  # i32[B] or i32[]
    if isinstance(values, int | np.integer):
        return _constant(parse_word(name, values), num_rows)
    return integers(name, values, () if np.ndim(values) == 0 else (num_rows,))


@functools.lru_cache(maxsize=256)
def _constant(value: np.int32, size: int) -> jax.Array:
    """Keeps a default argument from costing a host-to-device copy on every call."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.full(size, value))


def check_grammar_bitmask(bitmask: Any, leading: tuple[int, ...], vocab_size: int) -> jax.Array | None:
    if bitmask is None:
        return None
    bitmask = bitmask if isinstance(bitmask, jax.Array) else as_numpy("grammar_bitmask", bitmask)
    words = bitmask_words(vocab_size)
    if bitmask.dtype not in (np.int32, np.uint32):
        raise ValueError(f"grammar_bitmask must be int32, with 32 tokens a word, not {bitmask.dtype}.")
    if bitmask.ndim == 0 or bitmask.shape[:-1] != leading or bitmask.shape[-1] < words:
        raise ValueError(f"grammar_bitmask has shape {bitmask.shape}, but must be {(*leading, words)}.")
    return bitmask
