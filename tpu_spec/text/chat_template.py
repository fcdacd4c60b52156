"""A checkpoint's chat templates, rendered with the variables, filters and tags of `transformers`."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tpu_spec.models.checkpoint import read_text
from tpu_spec.models.settings import Settings, is_list_of_objects
from tpu_spec.text.template_features import TemplateFeatures, features_of

MAX_LIST_ITEMS = 4096  # some templates take time in the square of a list's length
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CUT = "\N{OBJECT REPLACEMENT CHARACTER}end of the message\N{OBJECT REPLACEMENT CHARACTER}"


class ChatTemplates:
    """Most checkpoints have one template, "default". Some name more, such as "tool_use"."""

    def __init__(self, folder: Path, config: Mapping[str, Any], named_tokens: dict[str, str]) -> None:
        files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        if (default := folder / "chat_template.jinja").is_file():
            files = {"default": default} | files
        self._folder, self._defaults = folder, named_tokens | {"tools": None, "documents": None}
        self._sources = {name: read_text(path) for name, path in files.items()} or _sources_in(
            config.get("chat_template"), folder / "tokenizer_config.json"
        )
        self.has_default = "default" in self._sources

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Returns the template's text for these very messages. `tools` is one of the variables."""
        chat = as_json(messages, "messages")
        variables = self._defaults | as_json(variables, "chat_template_kwargs")
        options = Settings(variables, "The request")
        continues = options.flag("continue_final_message")
        opens_turn = options.flag("add_generation_prompt", not continues)
        if opens_turn and continues:
            raise ValueError("add_generation_prompt and continue_final_message cannot both be true.")
        template, _ = self._template(variables)
        for name in ("continue_final_message", "chat_template"):
            variables.pop(name, None)
        for name in ("tools", "documents"):
            if variables[name] is not None and not is_list_of_objects(variables[name]):
                raise ValueError(f"{name} must be a list of JSON objects.")
        if "messages" in variables:
            raise ValueError("chat_template_kwargs must not replace messages.")
        if continues:
            _mark_end(chat[-1])
        try:
            text = template.render(variables, messages=chat, add_generation_prompt=opens_turn)
        except Exception as error:  # a template is a program, and can raise anything
            kind = "" if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: "
            raise ValueError(f"The chat template refused these messages: {kind}{error}") from None
        return _up_to_mark(text) if continues else text

    def features(self, variables: Mapping[str, Any]) -> TemplateFeatures:
        """Describes the template that `render` would choose."""
        return self._template(variables)[1]

    def _template(self, variables: Mapping[str, Any]) -> tuple[jinja2.Template, TemplateFeatures]:
        options, has_tools = Settings(variables, "The request"), variables.get("tools") is not None
        chosen = options.text("chat_template")
        name = chosen or ("tool_use" if has_tools and "tool_use" in self._sources else "default")
        is_own = name in self._sources
        if not is_own and "{" not in name:
            raise ValueError(
                f"{self._folder} has no {f'{name} ' * bool(self._sources or chosen)}chat template."
            )
        try:
            return _compiled(self._sources.get(name, name))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            place = f"in {self._folder}" if is_own else "of the request"
            raise ValueError(f"The chat template {place} could not be read: {error}") from None


def _sources_in(value: Any, path: Path) -> dict[str, str]:
    if value is None or isinstance(value, str):
        return {} if value is None else {"default": value}
    if is_list_of_objects(value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise ValueError(f"{path}: chat_template must be a text, or a list of names and templates.")
    return value


def read_chat(messages: Any) -> list[dict[str, Any]]:
    """Like `transformers`, drops the nulls that APIs write, and gives reasoning each of its usual names."""
    chat = as_json(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages, "messages"
    )
    if not chat or not is_list_of_objects(chat):
        raise ValueError("messages must be a text, or a list of at least one message.")
    chat = [{name: value for name, value in message.items() if value is not None} for message in chat]
    for index, message in enumerate(chat):
        if reasoning := [message[name] for name in _REASONING_FIELDS if name in message]:
            chat[index] = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
    return chat


def as_json(value: Any, name: str) -> Any:
    """Copies a value as JSON's types. The sandbox would let a template call any other object's methods."""
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {key: as_json(item, key) for key, item in value.items()}
    if isinstance(value, Sequence):
        if len(value) > MAX_LIST_ITEMS:
            raise ValueError(f"{name} has {len(value)} items, more than the limit of {MAX_LIST_ITEMS}.")
        return (tuple if isinstance(value, tuple) else list)(as_json(item, name) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_json(dataclasses.asdict(value), name)
    for method in ("model_dump", "tolist"):  # the OpenAI client's objects, and NumPy's
        if hasattr(value, method):
            return as_json(getattr(value, method)(), name)
    raise ValueError(f"A chat, its tools and its variables hold JSON values, not a {type(value).__name__}.")


def _mark_end(message: dict[str, Any]) -> None:
    """The space after the mark shows whether the template trims the message."""
    holder, key = message, "content"
    if is_list_of_objects(parts := message.get("content", ())):
        holder, key = next((part for part in reversed(parts) if "text" in part), {}), "text"
    if not isinstance(holder.get(key), str):
        raise ValueError("continue_final_message needs a last message with a text.")
    holder[key] += f"{_CUT} "


def _up_to_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CUT)
    if not mark:
        raise ValueError("continue_final_message cannot be honoured: the template drops the last message.")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for a trainer. Its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> tuple[jinja2.Template, TemplateFeatures]:
    """Templates come with downloads, so they run sandboxed."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment.from_string(source), features_of(environment.parse(source))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    options = {"indent": indent, "separators": separators}
    return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
