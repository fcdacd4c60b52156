"""Turns tokens into text one at a time, in constant time each."""

import codecs
import itertools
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

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._backend, self._whole_tokens = tokenizer.backend, tokenizer.whole_tokens
        self._special = tokenizer.special_tokens
        self._skipped = self._special if skip_special_tokens else {}
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=skip_special_tokens)
        # Byte fallback gives one U+FFFD for each stray byte, and a byte-level decoder one for each sequence.
        self._errors = "replace" if self._backend.token_to_id("<0x80>") is None else "surrogateescape"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(self._errors)
        self._stream_has_begun = self._has_begun = False
        self._prompts_unfinished = ""
        context = []
        for token_id in map(int, reversed(prompt)):
            if self._has_text(token_id):
                context.append(token_id)
            if len(context) == _MAX_CHARACTER_BYTES:
                break
        for token_id in reversed(context):
            self.add(token_id)
        unfinished = self._utf8.getstate()[0]
        self._prompts_unfinished = unfinished.decode("utf-8", self._errors).translate(_STRAY_BYTES)

    def add(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if not self._has_text(token_id):
            return ""
        follows_text, self._has_begun = self._has_begun, True
        if _REPLACEMENT in self._backend.decode([token_id]):
            return self._from_bytes(token_bytes(self._backend, token_id, follows_text), is_final=False)
        if follows_text and not self._stream_has_begun:  # the stream drops the space before its first word
            self._stream.step(self._backend, token_id)
        self._stream_has_begun = True
        if token_id not in self._special:
            self._whole_tokens.add(token_id)
        return self._from_stream(token_id)

    def extend(self, token_ids: Sequence[int]) -> str:
        """Gives what `add` would give for each, with one call of the library for a run of whole tokens."""
        pieces = []
        for are_whole, run in itertools.groupby(token_ids, self._whole_tokens.__contains__):
            if are_whole and self._stream_has_begun:
                pieces.append(self._from_stream([*run]))
            else:
                pieces += map(self.add, run)
        return "".join(pieces)

    def flush(self) -> str:
        """Returns U+FFFD for a character that was left unfinished."""
        return self._from_bytes(b"", is_final=True)

    def _has_text(self, token_id: int) -> bool:
        """False for a special token that is skipped, and for an id that pads the model's vocabulary."""
        return token_id not in self._skipped and self._backend.id_to_token(token_id) is not None

    def _from_stream(self, token_ids: int | list[int]) -> str:
        return self.flush() + (self._stream.step(self._backend, token_ids) or "")

    def _from_bytes(self, data: bytes, *, is_final: bool) -> str:
        if text := self._utf8.decode(data, is_final).translate(_STRAY_BYTES):
            text, self._prompts_unfinished = text.removeprefix(self._prompts_unfinished), ""
        return text


def token_bytes(backend: tokenizers.Tokenizer, token_id: int, follows_text: bool = True) -> bytes:
    """Returns what one token spells, which may be a part of a character."""
    alone = backend.decode([token_id], skip_special_tokens=False)
    if _REPLACEMENT in alone:
        piece = backend.id_to_token(token_id) or ""
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if {*piece} <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
    if not follows_text:
        return alone.encode()
    # Its second copy is decoded as it is in the middle of a text, where it keeps its space.
    return backend.decode([token_id] * 2, skip_special_tokens=False)[len(alone) :].encode()
