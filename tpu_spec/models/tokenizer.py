"""A checkpoint's tokenizer, chat template and end tokens."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from tpu_spec.models.checkpoint import read_json


class Tokenizer:
    """Turns text and chats into token ids, and back, from the files in a checkpoint's folder."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} could not be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._folder = folder
        self._config = read_json(folder / "special_tokens_map.json", required=False)
        self._config |= read_json(folder / "tokenizer_config.json", required=False)

    def encode(self, text: str, *, max_model_len: int | None = None) -> list[int]:
        """Returns the ids of plain text, with the start token if the model has one.

        A text with more characters than `max_model_len` tokens can hold is refused before it is read.
        """
        return self._encode(text, max_model_len, add_special_tokens=True)

    def encode_chat(
        self, messages: str | Sequence[Mapping[str, Any]], *, max_model_len: int | None = None
    ) -> list[int]:
        """Returns the prompt for the assistant's next turn. A string stands for one user message."""
        return self._encode(self._render(messages), max_model_len, add_special_tokens=False)

    def encode_unfinished_message(self, text: str) -> list[int]:
        """Returns a chat that breaks off inside the user's message, for the model to complete."""
        marker = "\N{OBJECT REPLACEMENT CHARACTER}"
        return self._encode(self._render(text + marker).partition(marker)[0], None, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text, without special tokens."""
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=True)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def eos_token_id(self) -> int | None:
        return self._tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))

    def to_json(self) -> str:
        """Returns the tokenizer in the format of `tokenizer.json`."""
        return self._tokenizer.to_str()

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Added tokens may differ: models of one family add their own."""
        return self._tokenizer.get_vocab(False) == other._tokenizer.get_vocab(False)

    def _render(self, messages: str | Sequence[Mapping[str, Any]]) -> str:
        if self._template is None:
            raise ValueError(f"{self._folder} has no chat template.")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self._special_tokens()
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"The chat template refused these messages: {error}") from None

    def _encode(self, text: str, limit: int | None, *, add_special_tokens: bool) -> list[int]:
        if limit and len(text) > limit and len(text) > limit * self._longest_token:
            raise ValueError(
                f"The prompt has {len(text)} characters, more than max_model_len={limit} tokens can hold."
                " Shorten it, or raise the limit."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The prompt is not valid Unicode at character {error.start}.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _special_tokens(self) -> dict[str, str]:
        tokens = {name: value for name, value in self._config.items() if name.endswith("_token")}
        contents = {
            name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()
        }
        return {name: content for name, content in contents.items() if isinstance(content, str)}

    @functools.cached_property
    def _template(self) -> jinja2.Template | None:
        path = self._folder / "chat_template.jinja"
        source = path.read_text(encoding="utf-8-sig") if path.is_file() else self._config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if source is None:
            return None
        # Templates come with downloads, so they run sandboxed, with the helpers that their authors count on.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        try:
            return environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ValueError(f"The chat template in {self._folder} could not be read: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def find_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None


def read_eos_token_ids(folder: Path, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns every id that the checkpoint names as an end. Chat models often have several."""
    configs = (read_json(folder / name, required=False) for name in ("config.json", "generation_config.json"))
    named = [config.get("eos_token_id") for config in configs] + [
        tokenizer.eos_token_id if tokenizer else None
    ]
    return tuple(
        sorted(
            {
                token
                for ids in named
                for token in (ids if isinstance(ids, list) else [ids])
                if token is not None
            }
        )
    )
