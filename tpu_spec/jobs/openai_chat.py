"""Turns a request's chat into the prompt that vLLM would make of it, and lets no message vanish."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from tpu_spec.jobs.openai_messages import Message, read_messages, read_tools, text_of, with_parsed_arguments
from tpu_spec.jobs.request_keys import warn_unused
from tpu_spec.text.chat_template import ChatTemplates, as_json
from tpu_spec.text.template_features import TemplateFeatures
from tpu_spec.text.tokenizer import Tokenizer

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_RENDERING_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}
_THINKING_SWITCHES = {"reasoning_effort", "enable_thinking"}  # a template needs only one of them
# Digits pass through whatever a template does to a text's case, spaces or quotes.
_MARK = "7031985526{}6255891307"


def chat_prompt(
    tokenizer: Tokenizer, messages: Any, tools: Any, variables: Mapping[str, Any], max_model_len: int | None
) -> list[int]:
    messages, tools = as_json(messages, "messages"), as_json(tools, "tools")  # checks the lists' lengths
    template = tokenizer.chat_templates.features({"tools": tools, **variables})
    if tools is not None:
        variables = {**variables, "tools": read_tools(tools, template)}
    _warn_of_unused_variables(variables, template)
    as_written = read_messages(messages, template)
    chat = [*map(with_parsed_arguments, as_written)]
    try:
        text = tokenizer.chat_templates.render(chat, variables)
    except ValueError as error:
        try:  # a few templates need a tool call's arguments as a text
            text = tokenizer.chat_templates.render(chat := as_written, variables)
        except ValueError:
            odd = [
                x["role"] for x in chat if x["role"] not in _USUAL_ROLES and x["role"] not in template.names
            ]
            raise ValueError(f"{error} (It does not name the role {odd[0]!r}.)" if odd else error) from None
    token_ids = tokenizer.encode(text, max_model_len=max_model_len, add_special_tokens=False)
    _refuse_vanished(tokenizer.chat_templates, chat, variables)
    return token_ids


def _warn_of_unused_variables(variables: Mapping[str, Any], template: TemplateFeatures) -> None:
    used = (
        template.names
        | _RENDERING_OPTIONS
        | (_THINKING_SWITCHES if template.names & _THINKING_SWITCHES else set())
    )
    for name in variables.keys() - used:
        warn_unused(f"The chat template has no variable {name[:50]!r}, so that")


def _refuse_vanished(templates: ChatTemplates, chat: list[Message], variables: Mapping[str, Any]) -> None:
    """Many templates skip a role that they do not know. Such a message would show if it were the user's."""
    # Beside a tool call, some templates leave out the text on purpose.
    suspects = {
        index
        for index, message in enumerate(chat)
        if message["role"] != "user" and text_of(message["content"]) and "tool_calls" not in message
    }

    def shown(marked: set[int], **changes: str) -> set[int]:
        probe = [_marked(x, i) | changes if i in marked else x for i, x in enumerate(chat)]
        with contextlib.suppress(ValueError):
            return {*map(int, re.findall(_MARK.format(r"(\d{1,4}?)"), templates.render(probe, variables)))}
        return marked

    if (
        suspects
        and (missing := suspects - shown(suspects))
        and (lost := missing & shown(missing, role="user"))
    ):
        raise ValueError(
            f"The chat template would leave out a message with the role {chat[min(lost)]['role']!r}."
            " Give it a role, or a place in the chat, that the template knows."
        )


def _marked(message: Message, index: int) -> Message:
    content, mark = message["content"], _MARK.format(index)
    if isinstance(content, str):
        return message | {"content": content + mark}
    return message | {"content": [x | {"text": x["text"] + mark} if "text" in x else x for x in content]}
