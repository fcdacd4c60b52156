"""Appends tokens to the history that penalties, bad words, budgets, limits and noise read, on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.metadata.layout import (
    COLUMN,
    FIRST_STOP_COLUMN,
    NO_LIMIT,
    Tables,
    unpack_settings,
    with_settings,
)
from tpu_spec.metadata.thinking import Progress

Arrays = tuple[Any, Tables]  # a batch's settings, i32[B, columns], and its tables
_History = tuple[jax.Array, jax.Array, jax.Array, jax.Array, Progress]  # ids, counts, how many, recent
_CHANGING = [Tables._fields.index(name) for name in ("output_ids", "output_counts", "recent_outputs")]


def advance(arrays: Arrays, token_ids: Any, append: Callable[..., list[Any]]) -> Arrays:
    """`append` is `append_tokens`, or what stands for it on the arrays' device."""
    packed, tables = arrays[0], list(arrays[1])
    _check_tokens(token_ids, packed.shape[0])
    changing = [packed, *(tables[place] for place in _CHANGING)]
    packed, *changed = append(changing, token_ids, arrays[1].thinking_tags)
    # Not `_replace`, which gives an empty tuple under torch 2.11's `torch.compile`.
    for place, table in zip(_CHANGING, changed, strict=True):
        tables[place] = table
    return packed, Tables(*tables)


def finished(packed: Any, token_ids: Any) -> Any:  # i32[B] or i32[B, n] -> bool[B]
    """Written in operators that every array library has."""
    _check_tokens(token_ids, packed.shape[0])
    tokens = token_ids[:, None, None] if token_ids.ndim == 1 else token_ids[:, :, None]
    has_stopped = ((tokens == packed[:, None, FIRST_STOP_COLUMN:]) & (tokens >= 0)).any(2).any(1)
    return has_stopped | (packed[:, COLUMN["max_tokens_left"]] == 0) | (packed[:, COLUMN["is_request"]] == 0)


def _check_tokens(token_ids: Any, rows: int) -> None:
    if token_ids.ndim not in (1, 2) or token_ids.shape[0] != rows:
        raise ValueError(f"token_ids.shape={tuple(token_ids.shape)} must be ({rows},) or ({rows}, n).")
    if "int" not in str(token_ids.dtype):
        raise ValueError(f"token_ids must hold integers, not {token_ids.dtype}.")


@jax.jit
@in_32_bits
def append_tokens(
    changing: list[jax.Array],
    token_ids: jax.Array,  # i32[B] or i32[B, n]
    thinking_tags: jax.Array,
) -> list[jax.Array]:
    """Takes and returns the settings and the tables that change. Negative ids are skipped."""
    packed, ids, counts, recent = changing
    settings = unpack_settings(packed)
    token_ids = token_ids.astype(jnp.int32)
    token_ids = token_ids[:, None] if token_ids.ndim == 1 else token_ids
    is_counted, is_remembered = settings.has_penalties != 0, settings.num_bad_word_tokens > 0

    @jax.jit  # so that both platforms share one trace
    def append(history: _History, token: jax.Array) -> tuple[_History, None]:
        ids, counts, num_distinct, recent, progress = history
        counted = is_counted & (token >= 0)
        is_match = (ids == token[:, None]) & (counts > 0) & counted[:, None]
        is_new = counted & ~is_match.any(axis=1)
        # A full table has no entry at `num_distinct`. That still grows, so the overflow shows.
        is_next_free = (jnp.arange(ids.shape[1]) == num_distinct[:, None]) & is_new[:, None]
        shifted = jnp.concatenate([token[:, None] + 1, recent[:, :-1]], axis=1)
        return (
            jnp.where(is_next_free, token[:, None], ids),
            counts + (is_match | is_next_free),
            num_distinct + is_new,
            jnp.where((is_remembered & (token >= 0))[:, None], shifted, recent),
            progress.appended(token, thinking_tags),
        ), None

    def append_all(history: _History, unroll: bool = False) -> _History:
        return lax.scan(append, history, token_ids.T, unroll=unroll)[0]

    def append_if_read(history: _History) -> _History:
        is_read = is_counted | is_remembered | (settings.has_thinking_tags != 0)
        return lax.cond(is_read.any(), append_all, lambda history: history, history)

    # On a GPU a condition or a loop costs more than appending a few tokens does.
    on_cuda = functools.partial(append_all, unroll=True) if 0 < token_ids.shape[1] <= 16 else append_if_read
    history = (ids, counts, settings.num_distinct_outputs, recent, Progress.of(settings))
    ids, counts, num_distinct, recent, progress = lax.platform_dependent(
        history, cuda=on_cuda, default=append_if_read
    )
    num_added = (token_ids >= 0).sum(axis=1, dtype=jnp.int32)
    max_left = settings.max_tokens_left
    packed = with_settings(
        packed,
        num_distinct_outputs=num_distinct,
        min_tokens_left=jnp.maximum(settings.min_tokens_left - num_added, 0),
        max_tokens_left=jnp.where(max_left == NO_LIMIT, NO_LIMIT, jnp.maximum(max_left - num_added, 0)),
        position=settings.position + num_added,
        **progress._asdict(),
    )
    return [packed, ids, counts, recent]
