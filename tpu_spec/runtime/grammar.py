"""What the engine needs of a grammar library, and how a grammar meets a request's rules for ending."""

from collections.abc import Iterable, Sequence, Set
from typing import Any, Protocol

import numpy as np


class Grammar(Protocol):
    """One request's place in its grammar. It runs on the host, so its batch makes one step per call.

    It may also have an `eos_token_id`: a token that it allows exactly where the output is complete. No stop
    token or stop string then ends the output anywhere else. And if it has a `fork()` that returns an
    independent copy, each request takes its own, so that one object serves many.
    """

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        """Writes into row i of `bitmasks`, i32[drafts + 1, V / 32], what may follow the first i drafts.

        Rows after a draft that the grammar forbids are never reached. The grammar's place must not change.
        """

    def accept(self, token_ids: Sequence[int]) -> None:
        """Moves past tokens that were emitted."""


class RequestGrammar:
    """The caller's grammar, as one output sequence follows it.

    Attributes:
        allows_stop_strings: whether the request's apply under this grammar.
    """

    def __init__(
        self, grammar: Any, stop_token_ids: Set[int], eos_token_ids: Sequence[int], vocab_size: int
    ) -> None:
        methods = [getattr(grammar, name, None) for name in ("fill_bitmasks", "accept")]
        if isinstance(grammar, type) or not all(map(callable, methods)):
            raise ValueError(
                "grammar must be an object with the methods fill_bitmasks and accept, not a"
                f" {type(grammar).__name__}. For a JSON schema, pass JsonSchemaGrammar(engine, schema)."
            )
        self._grammar: Grammar = grammar.fork() if hasattr(grammar, "fork") else grammar
        self._complete_token: int | None = getattr(grammar, "eos_token_id", None)
        self._eos_token_ids, self._vocab_size = eos_token_ids, vocab_size
        self._stop_token_ids = stop_token_ids
        self.allows_stop_strings = self._complete_token is None

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        self._grammar.fill_bitmasks(draft_token_ids, bitmasks)
        if self._complete_token is not None:
            is_complete = allows(bitmasks, self._complete_token)
            set_allowed(bitmasks, self._stop_token_ids, is_complete)

    def accept(self, token_ids: Sequence[int]) -> None:
        self._grammar.accept(token_ids)

    def can_only_end(self) -> bool:
        """Says whether the output is whole and cannot grow. It then ends, even where `min_tokens` or a ban
        holds the end token back."""
        bitmask = np.full((1, -(-self._vocab_size // 32)), -1, np.int32)
        self._grammar.fill_bitmasks([], bitmask)
        bits = np.unpackbits(bitmask.view(np.uint8), count=self._vocab_size, bitorder="little")
        return bool(bits.any() and np.isin(np.flatnonzero(bits), self._eos_token_ids).all())


def allows(bitmasks: np.ndarray, token_id: int) -> np.ndarray:  # i32[..., V / 32] -> bool[...]
    return (bitmasks[..., token_id // 32] >> token_id % 32 & 1).astype(bool)


def set_allowed(bitmasks: np.ndarray, token_ids: Iterable[int], is_allowed: np.ndarray | bool) -> None:
    words = bitmasks.view(np.uint32)
    for token_id in token_ids:
        word, bit = words[..., token_id // 32], np.uint32(1 << token_id % 32)
        word[...] = np.where(is_allowed, word | bit, word & ~bit)
