"""Records the target's states over the corpus, on disk, and cuts them into training windows."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import tqdm

from tpu_spec.models.interface import Model, PagedBatch
from tpu_spec.training.files import write_atomically

WINDOW = 256
_ROWS, _CHUNK, _BLOCK_SIZE = 8, 32, 16
_CONVERSATIONS_PER_FILE = 64
# Conversations are short. Gaps of up to this many positions between them teach the head long distances.
_MAX_GAP = 768


class Windows(NamedTuple):
    """Stretches of conversations laid end to end. A row's later tokens and states follow its own."""

    token_ids: Any  # i32[B, T]
    conversation: Any  # i32[B, T]
    positions: Any  # i32[B, T]
    states: Any  # bf16[B, T, aux + 1, H]: the auxiliary states, then the final one


def record_states(model: Model, conversations: Sequence[Sequence[int]], folder: Path) -> list[np.ndarray]:
    """Returns each conversation's states, mapped from files. Files of an earlier run are kept."""
    blocks_per_row = -(-max(map(len, conversations)) // _BLOCK_SIZE)
    block_tables = np.arange(_ROWS * blocks_per_row).reshape(_ROWS, -1)
    cache = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), model.cache_shape(block_tables.size, _BLOCK_SIZE)
    )

    @functools.partial(jax.jit, donate_argnums=1)
    def forward(
        params: Any, cache: Any, token_ids: jax.Array, start: int, lengths: jax.Array
    ) -> tuple[jax.Array, Any]:
        counts = jnp.clip(lengths - start, 0, _CHUNK)
        batch = PagedBatch.of(
            jnp.full(_ROWS, start), counts, jnp.asarray(block_tables), width=_CHUNK, block_size=_BLOCK_SIZE
        )
        output, cache = model.forward(
            params, cache, jnp.take_along_axis(token_ids, batch.positions, axis=1), batch
        )
        return jnp.stack([*output.aux, output.hidden], axis=2).astype(jnp.bfloat16), cache

    def states_of(group: Sequence[Sequence[int]]) -> list[np.ndarray]:
        nonlocal cache
        token_ids, lengths, chunks = (
            np.zeros((_ROWS, blocks_per_row * _BLOCK_SIZE), np.int32),
            np.zeros(_ROWS, np.int32),
            [],
        )
        for row, conversation in enumerate(group):
            token_ids[row, : len(conversation)], lengths[row] = conversation, len(conversation)
        for start in range(0, lengths.max(), _CHUNK):
            chunk, cache = forward(model.params, cache, token_ids, start, lengths)
            chunks.append(chunk)
        return [
            row[:length]
            for row, length in zip(np.concatenate(chunks, axis=1), lengths[: len(group)], strict=False)
        ]

    # Conversations of like length share a pass, so that little of it is padding.
    order = sorted(range(len(conversations)), key=lambda index: len(conversations[index]))
    states: dict[int, np.ndarray] = {}
    for first in tqdm.trange(0, len(order), _CONVERSATIONS_PER_FILE, desc="Recording states"):
        indices, path = order[first : first + _CONVERSATIONS_PER_FILE], folder / f"states-{first:07}.npy"
        members = [conversations[index] for index in indices]
        if not path.exists():
            rows = [
                row
                for start in range(0, len(members), _ROWS)
                for row in states_of(members[start : start + _ROWS])
            ]
            with write_atomically(path) as file:
                np.save(file, np.concatenate(rows).view(np.uint16))
        mapped = np.load(path, mmap_mode="r").view(ml_dtypes.bfloat16)
        states.update(
            zip(indices, np.split(mapped, np.cumsum([len(member) for member in members])[:-1]), strict=True)
        )
    return [states[index] for index in range(len(conversations))]


def cut_windows(
    conversations: Sequence[Sequence[int]],
    states: Sequence[np.ndarray],
    order: np.ndarray,
    starts: np.ndarray,
    width: int,
) -> Windows:
    """Lays the conversations in a ring, in `order`, and cuts `width` tokens from each of `starts`."""
    ends = np.cumsum([len(conversations[index]) for index in order])
    offsets = (starts[:, None] + np.arange(width)) % ends[-1]
    ranks = np.searchsorted(ends, offsets, side="right")
    indices, places = order[ranks], offsets - np.append(0, ends)[ranks]
    gaps = np.random.default_rng(starts).integers(0, _MAX_GAP, places.shape) * (places == 0)
    pairs = list(zip(indices.flat, places.flat, strict=True))
    return Windows(
        token_ids=np.array([conversations[index][place] for index, place in pairs], np.int32).reshape(
            places.shape
        ),
        conversation=np.cumsum(places == 0, axis=1, dtype=np.int32),
        positions=np.cumsum(1 + gaps, axis=1, dtype=np.int32),
        states=np.stack([states[index][place] for index, place in pairs]).reshape(
            *places.shape, *states[0].shape[1:]
        ),
    )
