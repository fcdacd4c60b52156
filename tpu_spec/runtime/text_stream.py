"""Turns a request's tokens into text as they arrive, and finds its stop strings."""

from collections.abc import Sequence

from tpu_spec.models.tokenizer import Tokenizer

_PROMPT_CONTEXT = 4
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Decodes each token with its neighbours, on which leading spaces and split characters depend."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str]) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        if tokenizer.decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._num_pending_chars = 0  # how much of the pending tokens' text is in `text` already
        self._num_released = 0

    def add(self, token_id: int, *, may_stop: bool) -> bool:
        """Returns whether a stop string has appeared. The text then ends before it."""
        self._pending.append(token_id)
        piece = self._pending_text()
        whole_chars = piece.rstrip(_UNFINISHED)
        old_length = len(self.text)
        self.text += whole_chars[self._num_pending_chars :]
        self._num_pending_chars = max(len(whole_chars), self._num_pending_chars)
        if piece and piece == whole_chars:
            self._context, self._pending, self._num_pending_chars = self._pending, [], 0
        found = [self.text.find(stop, max(old_length - len(stop) + 1, 0)) for stop in self._stop_strings]
        if not may_stop or max(found, default=-1) < 0:
            return False
        self.text, self._pending = self.text[: min(index for index in found if index >= 0)], []
        return True

    def release(self, *, is_final: bool) -> str:
        """Returns the new text, but for an end that may yet turn out to start a stop string."""
        if is_final:
            self.text += self._pending_text()[self._num_pending_chars :]
            self._pending = []
        end = len(self.text) - (0 if is_final else self._unsettled_length())
        released, self._num_released = self.text[self._num_released : end], end
        return released

    def _pending_text(self) -> str:
        known = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._pending)[len(known) :]

    def _unsettled_length(self) -> int:
        prefixes = (stop[:length] for stop in self._stop_strings for length in range(1, len(stop)))
        return max((len(prefix) for prefix in prefixes if self.text.endswith(prefix)), default=0)
