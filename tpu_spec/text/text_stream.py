"""A request's text as its tokens arrive, up to its first stop string."""

import functools
import io
from collections.abc import Callable, Sequence

from tpu_spec.text.detokenizer import Detokenizer
from tpu_spec.text.stop_strings import StopSearch, StopStrings
from tpu_spec.text.tokenizer import Tokenizer


def text_streams(
    tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str]
) -> Callable[[], "TextStream"]:
    """Returns a maker of one request's streams, which share the tables of its stop strings."""
    with_special = StopStrings(filter(tokenizer.spells_special_token, stop_strings))
    return functools.partial(TextStream, tokenizer, prompt, StopStrings(stop_strings), with_special)


class TextStream:
    """Special tokens have no text. A stop string that spells one out is also sought with them spelt out."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: StopStrings, with_special: StopStrings
    ) -> None:
        self._detokenizer, self._special_tokens = Detokenizer(tokenizer, prompt), tokenizer.special_tokens
        self._stops = StopSearch(stops)
        self._special_stops = StopSearch(with_special) if with_special else None
        self._places: list[int] = []  # in the text, for each character that `_special_stops` has read
        self._text = io.StringIO(newline="")
        self._length = self._num_released = 0
        self._has_stopped = False

    @property
    def text(self) -> str:
        return self._text.getvalue()[: self._length]

    def add(self, token_id: int, *, may_stop: bool) -> bool:
        """Returns whether a stop string has appeared. The text then ends before it."""
        piece, old_length = self._detokenizer.add(token_id), self._length
        self._append(piece)
        starts = [self._stops.feed(piece)]
        if self._special_stops:
            spelling = self._special_tokens.get(token_id, "")
            self._places += [*range(old_length, self._length), *[self._length] * len(spelling)]
            start = self._special_stops.feed(piece + spelling)
            starts.append(None if start is None else self._places[start])
        if may_stop and (found := [start for start in starts if start is not None]):
            self._length, self._has_stopped = min(found), True
        return self._has_stopped

    def release(self, *, is_final: bool) -> str:
        """Returns the new text, but for an end that may yet turn out to start a stop string."""
        if is_final and not self._has_stopped:
            self._append(self._detokenizer.flush())
        start, self._num_released = self._num_released, self._length if is_final else self._settled_length()
        self._text.seek(start)
        return self._text.read(self._num_released - start)

    def _append(self, piece: str) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(piece)

    def _settled_length(self) -> int:
        settled = min(self._length, self._stops.settled_length)
        if self._special_stops and (index := self._special_stops.settled_length) < len(self._places):
            return min(settled, self._places[index])
        return settled
