"""Turns a JSON object, or the command line's one prompt, into the arguments of `Engine.add_request`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpu_spec.jobs.json_lines import without_nulls
from tpu_spec.jobs.openai_chat import chat_prompt
from tpu_spec.jobs.openai_request import OPENAI_FIELDS
from tpu_spec.jobs.request_keys import refuse_unknown
from tpu_spec.jobs.structured_outputs import make_grammar
from tpu_spec.metadata.params import PARAMETERS, SamplingParams
from tpu_spec.models.settings import Settings
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import Grammar

_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_CHAT_FIELDS = ("tools", "chat_template_kwargs")
_OTHER_FIELDS = ("id", "custom_id", "raw", "cache_salt", "add_special_tokens")
FIELDS = (*_OTHER_FIELDS, *_PROMPT_FIELDS, *_CHAT_FIELDS, *PARAMETERS, *OPENAI_FIELDS)


def read_request(
    own: Mapping[str, Any], defaults: Mapping[str, Any], engine: Engine
) -> tuple[Any, SamplingParams, Grammar | None]:
    """`own`, from `from_openai`, takes precedence over the flags' `defaults`, and those over the model's."""
    refuse_unknown(own, FIELDS)
    fields = without_nulls({**defaults, **own})
    sampling = {name: fields[name] for name in PARAMETERS if name in fields}
    params = dataclasses.replace(engine.default_sampling_params, **sampling)
    grammar = make_grammar(fields, engine)
    prompt = _plain_prompt(fields, engine)
    if not isinstance(prompt, list):  # a text gets the start token, and a chat what its template writes
        Settings(own, "It").require({"add_special_tokens": (prompt is not None,)})
    if prompt is None:
        if own.get("raw"):
            raise ValueError("raw is for a prompt. messages always go through the chat template.")
        prompt = _chat_prompt(fields, defaults, engine)
    elif unused := [name for name in _CHAT_FIELDS if own.get(name)]:
        raise ValueError(f"{unused[0]} is for the chat template, which this prompt does not go through.")
    return prompt, params, grammar


def _plain_prompt(fields: Mapping[str, Any], engine: Engine) -> Any:
    """Returns None for a chat."""
    request = Settings(fields, "It")
    given, is_raw = [name for name in _PROMPT_FIELDS if name in fields], request.flag("raw")
    if len(given) != 1:
        raise ValueError(f"It must have exactly one of the fields {', '.join(_PROMPT_FIELDS)}.")
    name, prompt, tokenizer = given[0], fields[given[0]], engine.tokenizer
    if name == "messages":
        return None
    if name == "prompt_token_ids":
        return request.checked(name, None, "a list of ids", lambda x: isinstance(x, list))
    if not isinstance(prompt, str):
        raise ValueError('prompt must be a text. A chat goes under "messages", ids under "prompt_token_ids".')
    return prompt if is_raw or not (tokenizer and tokenizer.has_chat_template) else None


def _chat_prompt(fields: Mapping[str, Any], defaults: Mapping[str, Any], engine: Engine) -> list[int]:
    messages = fields.get("messages", [{"role": "user", "content": fields.get("prompt")}])
    if engine.tokenizer is None:
        raise ValueError("messages needs a tokenizer.json, and the model has none.")
    variables, shared = (source.get("chat_template_kwargs", {}) for source in (fields, defaults))
    if variables.get("chat_template", shared.get("chat_template")) != shared.get("chat_template"):
        # A template is a program, and one that never ends would hold up the other lines.
        raise ValueError("A line may not set chat_template. Put it in --chat-template-kwargs.")
    limit = None if "truncate_prompt_tokens" in fields else engine.max_model_len
    return chat_prompt(engine.tokenizer, messages, fields.get("tools"), shared | variables, limit)
