"""What the engine needs of a grammar library, and how a grammar meets a request's rules for ending."""

from collections.abc import Iterable, Sequence, Set
from typing import Any, Protocol

import numpy as np

from tpu_spec.text.thinking import ThinkingBlock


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
        self,
        grammar: Any,
        stop_token_ids: Set[int],
        eos_token_ids: Sequence[int],
        vocab_size: int,
        thinking: ThinkingBlock | None,
    ) -> None:
        methods = [getattr(grammar, name, None) for name in ("fill_bitmasks", "accept")]
        if isinstance(grammar, type) or not all(map(callable, methods)):
            raise ValueError(
                "grammar must be an object with the methods fill_bitmasks and accept, not a"
                f" {type(grammar).__name__}. For a JSON schema, pass JsonSchemaGrammar(engine, schema)."
            )
        self._grammar: Grammar = grammar.fork() if hasattr(grammar, "fork") else grammar
        self._complete_token: int | None = getattr(grammar, "eos_token_id", None)
        if thinking and not thinking.closed_in_prompt:
            self._grammar = AfterThinking(self._grammar, thinking, self._complete_token)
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


class AfterThinking:
    """Leaves a thinking block free, and gives a grammar the answer that follows it.

    Where the prompt has opened no block, the output may start with one or with the answer. So a model that
    has the tags and does not think is still bound.
    """

    def __init__(self, grammar: Grammar, thinking: ThinkingBlock, complete_token: int | None) -> None:
        self._grammar, self._complete_token = grammar, complete_token
        self._thinking: ThinkingBlock | None = thinking  # None once the answer has started

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        if (thinking := self._thinking) is None:
            self._grammar.fill_bitmasks(draft_token_ids, bitmasks)
            return
        tokens = [*thinking.held, *draft_token_ids]
        rows = np.full((len(tokens) + 1, bitmasks.shape[1]), -1, np.int32)  # row i follows tokens[:i]
        if not thinking.is_open:
            self._fill_for_answer_or_tag(tokens, thinking.start_tag, rows)
        thoughts, answer = thinking.locate(draft_token_ids)
        if thoughts is not None:
            rows[thoughts:] = -1
            if self._complete_token is not None:
                set_allowed(rows[thoughts:answer], [self._complete_token], False)
            if answer is not None:
                self._grammar.fill_bitmasks(tokens[answer:], rows[answer:])
        bitmasks[:] = rows[len(thinking.held) :]

    def accept(self, token_ids: Sequence[int]) -> None:
        answer = self._thinking.advance(token_ids) if self._thinking else token_ids
        if answer is not None:
            self._thinking = None
        if answer:
            self._grammar.accept(answer)

    def _fill_for_answer_or_tag(self, tokens: list[int], tag: list[int], rows: np.ndarray) -> None:
        self._grammar.fill_bitmasks(tokens, rows)
        # The tag may lead through a token that the grammar forbids, after which it has written nothing.
        forbidden = (index for index, token in enumerate(tokens) if not allows(rows[index], token))
        rows[next(forbidden, len(tokens)) + 1 :] = 0
        for index, token in enumerate(tag):
            if tokens[:index] == tag[:index]:
                set_allowed(rows[index], [token], True)


def allows(bitmasks: np.ndarray, token_id: int) -> np.ndarray:  # i32[..., V / 32] -> bool[...]
    return (bitmasks[..., token_id // 32] >> token_id % 32 & 1).astype(bool)


def set_allowed(bitmasks: np.ndarray, token_ids: Iterable[int], is_allowed: np.ndarray | bool) -> None:
    words = bitmasks.view(np.uint32)
    for token_id in token_ids:
        word, bit = words[..., token_id // 32], np.uint32(1 << token_id % 32)
        word[...] = np.where(is_allowed, word | bit, word & ~bit)
