"""Lays conversations end to end in rows of one width."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

WIDTH_MULTIPLE = 64
_MIN_WIDTH = 256
# Conversations are short. Gaps of up to this many positions between them teach a head long distances.
_MAX_GAP = 768


class Conversation(NamedTuple):
    token_ids: Sequence[int]
    prompt_length: int


class PackedBatch(NamedTuple):
    """Each conversation is there from its start, so that the target's states can be computed from the row."""

    token_ids: Any  # i32[B, T]
    places: Any  # i32[B, T]: each token's index in its conversation
    positions: Any  # i32[B, T]: ascending along the row, with gaps between conversations
    is_answer: Any  # bool[B, T]


def row_width(conversations: Sequence[Conversation]) -> int:
    longest = max(_MIN_WIDTH, *(len(conversation.token_ids) for conversation in conversations))
    return -(-longest // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def shuffled_rows(
    conversations: Sequence[Conversation], width: int, seed: int
) -> Iterator[list[Conversation]]:
    """Yields each row's conversations, epoch after epoch. One that a row cuts short also starts the next."""
    row: list[Conversation] = []
    length = 0
    for epoch in itertools.count():
        for index in np.random.default_rng([seed, epoch]).permutation(len(conversations)):
            size = len(conversations[index].token_ids)
            row, length = [*row, conversations[index]], length + size
            while length >= width:
                yield row
                row, length = (row[-1:], size) if length > width else ([], 0)


def lay_out(rows: Sequence[Sequence[Conversation]], width: int, rng: np.random.Generator) -> PackedBatch:
    """Where a row is not full, its padding has the place 0."""
    token_ids, places, prompt_lengths = np.zeros((3, len(rows), width), np.int32)
    for index, row in enumerate(rows):
        start = 0
        for conversation in row:
            kept = conversation.token_ids[: width - start]
            span = (index, slice(start, start + len(kept)))
            token_ids[span], places[span] = kept, range(len(kept))
            prompt_lengths[span] = conversation.prompt_length
            start += len(kept)
    gaps = rng.integers(0, _MAX_GAP, places.shape) * (places == 0)
    is_answer = (places >= prompt_lengths) & (places > 0)
    return PackedBatch(token_ids, places, np.cumsum(1 + gaps, axis=1, dtype=np.int32), is_answer)
