"""Lends the KV cache's blocks to the engine's slots."""

from collections.abc import Sequence

import numpy as np

from tpu_spec.runtime.config import EngineConfig


class BlockAllocator:
    """A block may be lent again while a call that uses it is still running: calls run in order."""

    def __init__(self, config: EngineConfig) -> None:
        self._block_size = config.block_size
        self._free = list(reversed(range(config.pool_size)))
        # Unused entries are 0, a block that exists, since attention may fetch them before it masks them.
        self._tables = np.zeros((config.max_num_seqs, config.blocks_per_sequence), np.int32)
        self._counts = [0] * config.max_num_seqs

    @property
    def num_free(self) -> int:
        return len(self._free)

    def tables(self, slots: Sequence[int]) -> np.ndarray:  # i32[len(slots), P], a copy
        return self._tables[list(slots)]

    def reserve(self, slot: int, num_tokens: int) -> bool:
        """Gives the slot room for this many tokens in all, or changes nothing and returns False."""
        have, need = self._counts[slot], -(-num_tokens // self._block_size)
        if need - have > len(self._free):
            return False
        if need > have:
            self._tables[slot, have:need], self._counts[slot] = self._free[have - need :], need
            del self._free[have - need :]
        return True

    def release(self, slot: int) -> None:
        blocks = self._tables[slot, : self._counts[slot]]
        self._free += blocks.tolist()
        blocks[:], self._counts[slot] = 0, 0
