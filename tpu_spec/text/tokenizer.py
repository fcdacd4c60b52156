"""A checkpoint's tokenizer and end tokens."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tpu_spec.models.checkpoint import read_json, read_text
from tpu_spec.models.settings import Settings, is_integer
from tpu_spec.text.chat_template import ChatTemplates, read_chat

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Turns text and chats into token ids, and back, from the files in a checkpoint's folder."""

    def __init__(self, folder: Path) -> None:
        text = read_text(path := folder / "tokenizer.json")
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} could not be read: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        config = read_json(folder / "tokenizer_config.json", required=False)
        legacy = read_json(folder / "special_tokens_map.json", required=False)
        # As in `transformers`, the older file takes precedence only beside a config of the older kind.
        tokens = legacy | config if "added_tokens_decoder" in config else config | legacy
        self._named_tokens = _named_tokens(tokens)
        self.chat_templates = ChatTemplates(folder, config, self._named_tokens)
        self.has_chat_template = self.chat_templates.has_default
        self.whole_tokens: set[int] = (
            set()
        )  # the ordinary ids that detokenizers have found to split no character
        _add_tokens(self.backend, Settings(tokens, str(folder / "tokenizer_config.json")))

    def encode(
        self, text: str, *, max_model_len: int | None = None, add_special_tokens: bool = True
    ) -> list[int]:
        """Returns the ids of plain text, by default with the start token if the model has one.

        A text with more characters than `max_model_len` tokens can hold is refused before it is read.
        """
        limit = max_model_len
        if limit and len(text) > limit and len(text) > limit * self._longest_token:
            raise ValueError(
                f"The prompt has {len(text)} characters, more than max_model_len={limit} tokens can hold."
                " Shorten it, or raise the limit."
            )
        return self._encoding("The prompt", text, add_special_tokens).ids

    def encode_end(self, text: str, max_tokens: int) -> list[int]:
        """Drops a text's first tokens so that it fits. As in `transformers`, the start token stays."""
        encoding = self._encoding("The prompt", text, add_special_tokens=True)
        own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        dropped = set(own[: max(len(encoding) - max_tokens, 0)])
        return [token for index, token in enumerate(encoding.ids) if index not in dropped][-max_tokens:]

    def encode_bad_word(self, word: str) -> list[list[int]]:
        """Returns the spellings that vLLM bans: bare, and after a space if that takes as many tokens."""
        bare, spaced = (
            self._encoding("A text in bad_words", x + word.lstrip(), False).ids for x in ("", " ")
        )
        if not bare:
            raise ValueError(f"bad_words holds {word!r:.80}, which has no tokens after its leading spaces.")
        return [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]

    def encode_chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        max_model_len: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> list[int]:
        """Returns the prompt for the assistant's next turn, as `transformers` renders it.

        Args:
            messages: the chat. A string stands for one user message.
            max_model_len: as in `encode`.
            tools: JSON schemas of the functions that the model may call.
            chat_template_kwargs: the template's variables, such as `enable_thinking` or `documents`. With
                `continue_final_message` the prompt breaks off inside the last message, and with
                `add_generation_prompt` false it ends after that message. `chat_template` is the name of
                one of the checkpoint's templates, or a template's text.
            **variables: the same, as keywords.
        """
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must map the template's variables to their values.")
        variables = {**(chat_template_kwargs or {}), **variables}
        variables |= {} if tools is None else {"tools": tools}
        text = self.chat_templates.render(read_chat(messages), variables)
        return self.encode(text, max_model_len=max_model_len, add_special_tokens=False)

    def encode_unfinished_message(self, text: str) -> list[int]:
        """Returns a chat that breaks off inside the user's message, for the model to complete."""
        marker = "\N{OBJECT REPLACEMENT CHARACTER}"
        chat = self.chat_templates.render(read_chat(text + marker), {})
        return self.encode(chat.partition(marker)[0], add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text, without special tokens."""
        return self.backend.decode(list(token_ids), skip_special_tokens=True)

    @property
    def eos_token_id(self) -> int | None:
        return self.backend.token_to_id(self._named_tokens.get("eos_token", ""))

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that `decode` leaves out, by id."""
        added = self.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}

    def spells_special_token(self, text: str) -> bool:
        return bool(self.special_tokens and self._special_pattern.search(text))

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Added tokens may differ: models of one family add their own."""
        return self.backend.get_vocab(False) == other.backend.get_vocab(False)

    def _encoding(self, what: str, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} is not valid Unicode at character {error.start}.") from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.special_tokens.values())))


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns `bos_token` and its like, which templates read."""
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        tokens |= extra
    return {name: text for name, token in tokens.items() if (text := _content(token)) is not None}


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text.encode(errors="replace").decode() if isinstance(text, str) else None


def _add_tokens(backend: tokenizers.Tokenizer, config: Settings) -> None:
    """A fine-tuned model may have its new tokens, or which of them are special, only in the config."""
    listed = config.nested("added_tokens_decoder")
    tokens = []
    for token_id in sorted(listed.values, key=lambda digits: (len(digits), digits)):
        entry = listed.nested(token_id)
        if text := _content(entry.values):
            flags = {name: entry.flag(name) for name in _TOKEN_FLAGS if name in entry.values}
            tokens.append(tokenizers.AddedToken(text, **flags))
    backend.add_tokens(tokens)

    # A named token is never split, even if tokenizer.json has it only as an ordinary piece.
    named = {*_named_tokens(config.values).values()}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    named.update(filter(None, map(_content, extra if isinstance(extra, list) else ())))
    plain = named - {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens(sorted(text for text in plain if backend.token_to_id(text) is not None))


def find_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None


def read_eos_token_ids(folder: Path, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns every id that the checkpoint names as an end. Chat models often have several."""
    ids = {tokenizer.eos_token_id if tokenizer else None}
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = Settings(read_json(path, required=False), str(path))
        named = settings.get("eos_token_id", [])
        named = [token for token in named if token is not None] if isinstance(named, list) else [named]
        if not all(map(is_integer, named)):
            settings.refuse("eos_token_id", "must be a token id or a list of them")
        ids.update(map(int, named))
    return tuple(sorted(token for token in ids if token is not None))
