"""Lends the KV cache's blocks to the engine's slots, and finds blocks that hold a known prefix."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np

from tpu_spec.runtime.config import EngineConfig


class PrefixKeys:
    """Names each full block of one growing sequence by all that its entries depend on.

    That is every token up to the block's end, and the one after it, which an EAGLE head reads. Sequences
    share blocks only if they have the same `scope`.
    """

    def __init__(self, scope: bytes, block_size: int) -> None:
        self._block_size, self._chain = block_size, [hashlib.sha256(scope).digest()]

    def of(self, token_ids: np.ndarray) -> list[bytes]:  # i32[T]
        size, count = self._block_size, (len(token_ids) - 1) // self._block_size
        for start in range((len(self._chain) - 1) * size, count * size, size):
            tokens = token_ids[start : start + size + 1]
            self._chain.append(hashlib.sha256(self._chain[-1] + tokens.tobytes()).digest())
        return self._chain[1 : count + 1]


class BlockAllocator:
    """Calls run in order. So a block may be lent again while a call that uses it is still running, and may
    be shared as soon as the call that fills it has been dispatched.

    A block that no slot holds counts as free. It keeps its key until it is needed for something else.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._block_size = config.block_size
        # In the order in which they are lent: those without a key, then the least recently used.
        self._free = collections.OrderedDict.fromkeys(range(config.pool_size))
        self._num_holders = [0] * config.pool_size
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # Unused entries are 0, a block that exists, since attention may fetch them before it masks them.
        self._tables = np.zeros((config.max_num_seqs, config.blocks_per_sequence), np.int32)
        self._counts = [0] * config.max_num_seqs

    @property
    def num_free(self) -> int:
        return len(self._free)

    def tables(self, slots: Sequence[int]) -> np.ndarray:  # i32[len(slots), P], a copy
        return self._tables[list(slots)]

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the blocks of the leading keys, as far as they are cached."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def reserve(self, slot: int, num_tokens: int, prefix: Sequence[int] = ()) -> bool:
        """Gives the slot room for this many tokens in all, or changes nothing and returns False.

        An empty slot may start with a `prefix` that `find` returned.
        """
        have = self._counts[slot]
        num_new = -(-num_tokens // self._block_size) - have - len(prefix)
        if num_new <= 0 and not prefix:
            return True
        if num_new + sum(block in self._free for block in prefix) > len(self._free):
            return False
        blocks = list(prefix)
        for block in prefix:
            self._free.pop(block, None)
        for _ in range(num_new):
            block, _ = self._free.popitem(last=False)
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._num_holders[block] += 1
        self._tables[slot, have : have + len(blocks)], self._counts[slot] = blocks, have + len(blocks)
        return True

    def share(self, slot: int, keys: Sequence[bytes], first: int = 0) -> None:
        """Lets `find` return the slot's blocks from the `first` on. They must never be written again."""
        for key, block in zip(keys, self._tables[slot, first : first + len(keys)].tolist(), strict=True):
            if key not in self._block_of:
                self._block_of[key], self._key_of[block] = block, key

    def forget(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key in self._block_of:
                del self._key_of[self._block_of.pop(key)]

    def release(self, slot: int) -> None:
        blocks = self._tables[slot, : self._counts[slot]]
        for block in blocks[::-1].tolist():  # a prefix outlasts its continuation
            self._num_holders[block] -= 1
            if not self._num_holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)
        blocks[:], self._counts[slot] = 0, 0
