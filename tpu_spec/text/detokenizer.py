"""Turns tokens into text one at a time, in constant time each."""

import codecs
import re
from collections.abc import Sequence

import tokenizers.decoders

from tpu_spec.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_BYTES = 4
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells printable bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)


class Detokenizer:
    """Gives the text of the whole sequence, less the prompt's.

    Tokens of whole characters go through the library's `DecodeStream`, which knows the rules for spaces.
    Tokens that split a character go through a UTF-8 decoder instead. `DecodeStream` would raise on a stray
    byte after a whole character, take quadratic time over a run of them, and keep an unfinished end.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._backend, self._special = tokenizer.backend, tokenizer.special_tokens
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        # Byte fallback gives one U+FFFD for each stray byte, and a byte-level decoder one for each sequence.
        self._errors = "replace" if self._backend.token_to_id("<0x80>") is None else "surrogateescape"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(self._errors)
        self._stream_has_begun = self._has_begun = False
        self._prompts_unfinished = ""
        context = []
        for token_id in map(int, reversed(prompt)):
            if self._piece(token_id) is not None:
                context.append(token_id)
            if len(context) == _MAX_CHARACTER_BYTES:
                break
        for token_id in reversed(context):
            self.add(token_id)
        unfinished = self._utf8.getstate()[0]
        self._prompts_unfinished = unfinished.decode("utf-8", self._errors).translate(_STRAY_BYTES)

    def add(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if (piece := self._piece(token_id)) is None:
            return ""
        follows_text, self._has_begun = self._has_begun, True
        if _REPLACEMENT in self._backend.decode([token_id]):
            return self._from_bytes(self._bytes(token_id, piece, follows_text), is_final=False)
        if follows_text and not self._stream_has_begun:  # the stream drops the space before its first word
            self._stream.step(self._backend, token_id)
        self._stream_has_begun = True
        return self.flush() + (self._stream.step(self._backend, token_id) or "")

    def flush(self) -> str:
        """Returns U+FFFD for a character that was left unfinished."""
        return self._from_bytes(b"", is_final=True)

    def _piece(self, token_id: int) -> str | None:
        """None for a token without text: a special one, or an id that pads the model's vocabulary."""
        return None if token_id in self._special else self._backend.id_to_token(token_id)

    def _bytes(self, token_id: int, piece: str, follows_text: bool) -> bytes:
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if {*piece} <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
        # The piece holds a real U+FFFD. Its second copy is decoded as it is in the middle of a text.
        first = self._backend.decode([token_id])
        return (self._backend.decode([token_id] * 2)[len(first) :] if follows_text else first).encode()

    def _from_bytes(self, data: bytes, *, is_final: bool) -> str:
        if text := self._utf8.decode(data, is_final).translate(_STRAY_BYTES):
            text, self._prompts_unfinished = text.removeprefix(self._prompts_unfinished), ""
        return text
