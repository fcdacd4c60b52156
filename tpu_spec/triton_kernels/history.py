"""`metadata.history.append_tokens` for torch tensors, one program per request."""

from typing import Any

import triton
import triton.language as tl

from tpu_spec.metadata import layout
from tpu_spec.triton_kernels.batch import Matrix, column, row_of
from tpu_spec.triton_kernels.thinking import appended, load_progress, store_progress

_NO_LIMIT = tl.constexpr(layout.NO_LIMIT)
_ENTRIES = tl.constexpr(1024)
_RECENT = tl.constexpr(256)  # `Capacities.max_bad_word_length` is below this


def append_tokens(changing: list[Any], token_ids: Any, thinking_tags: Any) -> list[Any]:
    copies = [array.contiguous().clone() for array in changing]
    tokens = (token_ids[:, None] if token_ids.ndim == 1 else token_ids).contiguous()
    if tokens.numel():
        arrays = (*copies, tokens, thinking_tags.contiguous())
        _append[(len(tokens),)](*(Matrix(array, array.shape[1]) for array in arrays))
    return copies


@triton.jit
def _append(
    packed: Matrix, ids: Matrix, counts: Matrix, recent: Matrix, tokens: Matrix, tags: Matrix
) -> None:
    request = tl.program_id(0).to(tl.int64)
    settings = row_of(packed, request)
    num_distinct = tl.load(settings + column("num_distinct_outputs"))
    min_left = tl.load(settings + column("min_tokens_left"))
    max_left = tl.load(settings + column("max_tokens_left"))
    position, place = tl.load(settings + column("position")), tl.zeros([], tl.int32)
    progress = load_progress(settings)
    while place < tokens.stride:
        token = tl.load(row_of(tokens, request) + place).to(tl.int32)
        if token >= 0:
            if tl.load(settings + column("has_penalties")) != 0:
                num_distinct += _count(
                    row_of(ids, request), row_of(counts, request), ids.stride, num_distinct, token
                )
            if tl.load(settings + column("num_bad_word_tokens")) > 0:
                ages = tl.arange(0, _RECENT)
                older = tl.load(row_of(recent, request) + ages - 1, (ages > 0) & (ages < recent.stride), 0)
                tl.debug_barrier()
                tl.store(
                    row_of(recent, request) + ages, tl.where(ages > 0, older, token + 1), ages < recent.stride
                )
            if tl.load(settings + column("has_thinking_tags")) != 0:
                progress = appended(progress, row_of(tags, request), token)
            position += 1
            min_left = tl.maximum(min_left - 1, 0)
            max_left = tl.where(max_left == _NO_LIMIT, max_left, tl.maximum(max_left - 1, 0))
        tl.debug_barrier()
        place += 1
    tl.store(settings + column("num_distinct_outputs"), num_distinct)
    tl.store(settings + column("min_tokens_left"), min_left)
    tl.store(settings + column("max_tokens_left"), max_left)
    tl.store(settings + column("position"), position)
    store_progress(settings, progress)


@triton.jit
def _count(
    ids: tl.tensor, counts: tl.tensor, capacity: tl.tensor, length: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """Returns 1 if the token is new. A full table takes no entry, but its length grows, which shows it."""
    found, start = length, tl.zeros([], tl.int32)
    while start < tl.minimum(length, capacity):
        entries = start + tl.arange(0, _ENTRIES)
        is_match = tl.load(ids + entries, entries < tl.minimum(length, capacity), -1) == token
        found = tl.minimum(found, tl.min(tl.where(is_match, entries, length)))
        start += _ENTRIES
    count = tl.load(counts + found, found < tl.minimum(length, capacity), 0)
    tl.debug_barrier()
    tl.store(ids + found, token, found < capacity)
    tl.store(counts + found, count + 1, found < capacity)
    return (found == length).to(tl.int32)
