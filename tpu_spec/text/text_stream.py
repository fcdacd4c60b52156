"""A request's text as its tokens arrive, up to its first stop string."""

import functools
import io
from collections.abc import Callable, Sequence

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.text.detokenizer import Detokenizer
from tpu_spec.text.stop_strings import Match, StopSearch, StopStrings
from tpu_spec.text.tokenizer import Tokenizer


def text_streams(
    tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams
) -> Callable[[], "TextStream"]:
    """Returns a maker of one request's streams, which share the tables of its stop strings."""
    stops = params.stop or ()
    with_special = StopStrings(
        filter(tokenizer.spells_special_token, stops if params.skip_special_tokens else ())
    )
    return functools.partial(TextStream, tokenizer, prompt, params, StopStrings(stops), with_special)


class TextStream:
    """Where special tokens have no text, a stop string that spells one is also sought with them spelt out.

    Attributes:
        stop_string: the one that has ended the text, if any.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        stops: StopStrings,
        with_special: StopStrings,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._special_tokens, self._includes_stop = (
            tokenizer.special_tokens,
            params.include_stop_str_in_output,
        )
        self._stops = StopSearch(stops)
        self._special_stops = StopSearch(with_special) if with_special else None
        # In the text, for each character that `_special_stops` has read, and for the next.
        self._places = [0]
        self._text = io.StringIO(newline="")
        self._length = self._num_released = 0
        # Without stop strings nothing reads the text token by token, so it is decoded in runs.
        self._undecoded: list[int] | None = None if stops else []
        self.stop_string: str | None = None

    @property
    def text(self) -> str:
        self._catch_up()
        return self._text.getvalue()[: self._length]

    def add(self, token_id: int, *, may_stop: bool) -> bool:
        """Returns whether a stop string has appeared. The text then ends before it, or with it."""
        if self._undecoded is not None:
            self._undecoded.append(token_id)
            return False
        piece, old_length = self._detokenizer.add(token_id), self._length
        self._append(piece)
        matches = self._stops.feed(piece)
        if self._special_stops:
            spelling = self._special_tokens.get(token_id, "")
            self._places += [*range(old_length + 1, self._length + 1), *[self._length] * len(spelling)]
            for start, end, stop in self._special_stops.feed(piece + spelling):
                matches.append(Match(self._places[start], self._places[end], stop))
        if may_stop and matches:
            cuts = [(x.end if self._includes_stop else x.start, x.stop_string) for x in matches]
            self._length, self.stop_string = min(cuts)
        return self.stop_string is not None

    def add_stop_token(self, token_id: int) -> None:
        if self._includes_stop:
            self.add(token_id, may_stop=False)

    def release(self, *, is_final: bool) -> str:
        """Returns the new text, but for an end that may yet turn out to start a stop string."""
        self._catch_up()
        if is_final and self.stop_string is None:
            self._append(self._detokenizer.flush())
        start, self._num_released = self._num_released, self._length if is_final else self._settled_length()
        self._text.seek(start)
        return self._text.read(self._num_released - start)

    def _catch_up(self) -> None:
        if self._undecoded:
            self._append(self._detokenizer.extend(self._undecoded))
            self._undecoded.clear()

    def _append(self, piece: str) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(piece)

    def _settled_length(self) -> int:
        if self._includes_stop or self._undecoded is not None:  # no text is ever taken back
            return self._length
        settled = min(self._length, self._stops.settled_length)
        if self._special_stops:
            return min(settled, self._places[self._special_stops.settled_length])
        return settled
