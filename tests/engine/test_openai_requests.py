"""What a line in OpenAI's form asks for. tests/integrations/real_vllm compares many more with vLLM itself."""

import json
import types

import pytest

from tests.engine import tiny_tokenizers
from tests.engine.chats import CONTENT_LOOPS
from tpu_spec import SamplingParams
from tpu_spec.jobs.openai_request import from_openai
from tpu_spec.jobs.request import read_request
from tpu_spec.text.chat_template import MAX_LIST_ITEMS
from tpu_spec.text.tokenizer import Tokenizer

# It adds texts, as SmolLM2's does, so a content of None is an error.
ANY_ROLE = "{% for m in messages %}{{ m['role'] + ':' + m['content'] + ';' }}{% endfor %}"
THREE_ROLES = (
    "{% for m in messages if m.role in ('user', 'assistant') or m is sameas messages[0]"
    " and m.role == 'system' %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}"
)
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "S"}
DEVELOPER = {"role": "developer", "content": "D"}
FUNCTION = {"name": "f", "arguments": '{"a": 1}'}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": FUNCTION}]}
SCHEMA = {"type": "object"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(tiny_tokenizers.byte_level(tmp_path_factory.mktemp("tokenizer"), chat_template=ANY_ROLE))


@pytest.fixture(scope="module")
def prompt_of(tokenizer):
    engine = types.SimpleNamespace(
        tokenizer=tokenizer, max_model_len=99_999, default_sampling_params=SamplingParams()
    )

    def read(*messages, template=ANY_ROLE, **fields):
        line = from_openai({"messages": [*messages] or [USER]} | fields)
        flags = {"chat_template_kwargs": {"chat_template": template}}
        return tokenizer.decode(read_request(line, flags, engine)[0])

    return read


def test_a_developer_message_is_the_system_message_unless_the_template_names_that_role(prompt_of):
    assert prompt_of(DEVELOPER, USER, template=THREE_ROLES) == "system:D;user:Hi;"
    assert prompt_of(SYSTEM, USER, DEVELOPER, template=THREE_ROLES) == "system:S\n\nD;user:Hi;"
    assert prompt_of(DEVELOPER, template=ANY_ROLE + "{% if x == 'developer' %}{% endif %}") == "developer:D;"


def test_no_message_vanishes(prompt_of):
    assert prompt_of(USER | {"role": "User"}) == "User:Hi;"
    for role in ("User", "tool", "system"):
        with pytest.raises(ValueError, match=f"leave out a message with the role '{role}'"):
            prompt_of(USER, USER | {"role": role}, template=THREE_ROLES)
    with pytest.raises(ValueError, match=r"Must alternate.*'User'"):
        prompt_of(USER | {"role": "User"}, template="{{ raise_exception('Must alternate') }}")
    assert (
        prompt_of(SYSTEM, USER, template="{{ messages[-1].content }}") == "Hi"
    )  # which no role would change


def test_a_tool_call_renders_with_empty_content_and_the_arguments_that_the_template_takes(prompt_of):
    arguments = "messages[0].tool_calls[0].function.arguments"
    assert prompt_of(CALL) == "assistant:;"
    assert prompt_of(CALL, template=f"{{{{ {arguments}.a }}}}") == "1"
    assert prompt_of(CALL, template=f"{{{{ '' + {arguments} }}}}") == '{"a": 1}'


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "assistant", "refusal": "No."}]}, "refusal"),
        ({"messages": [{"role": "assistant", "function_call": FUNCTION}]}, "function_call"),
        ({"messages": [{"role": "assistant", "tool_call_id": "1"}]}, "tool_call_id"),
        ({"messages": [CALL | {"tool_calls": [{"function": {"name": "f", "arguments": "a"}}]}]}, "arguments"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
    ],
)
def test_what_vllm_leaves_out_is_left_out_with_a_warning(prompt_of, fields, named):
    with pytest.warns(UserWarning, match=f"'{named}'.* does not reach the model"):
        assert prompt_of(**{"messages": [{"role": "assistant"}]} | fields) == "assistant:;"


def test_empty_tools_are_none_and_reasoning_effort_sets_thinking(prompt_of):
    assert prompt_of(template="{{ tools is none }}", tools=[]) == "True"
    thinking = {"template": "{{ enable_thinking }}"}
    assert [prompt_of(**thinking, reasoning_effort=x) for x in ("none", "low", None)] == ["False", "True", ""]
    assert prompt_of(**thinking, reasoning_effort="none", chat_template_kwargs={"enable_thinking": 1}) == "1"


@pytest.mark.parametrize(("template", "takes_parts"), CONTENT_LOOPS.items())
def test_a_template_that_loops_over_content_gets_parts(tokenizer, template, takes_parts):
    assert tokenizer.chat_templates.features({"chat_template": template}).takes_parts == takes_parts


def test_parts_and_keys_that_the_template_names_reach_it(prompt_of):
    template = "{% for m in messages %}{{ m.plan }}{% for x in m.content %}{{ x.text }}{{ x.tone }},"
    template += "{% endfor %}{% endfor %}"
    parts = ["a", {"type": "text", "text": "b", "tone": "!", "cache_control": {"type": "ephemeral"}}]
    assert prompt_of(USER | {"plan": "P"}, USER | {"content": parts}, template=template) == "PHi,a,b!,"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [USER | {"contnet": "a"}]}, r"'contnet' of messages\[0\].*'content'"),
        ({"messages": [USER | {"content": [{"type": "text", "text": "a", "image_url": "u"}]}]}, "image_url"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, r"tools\[0\].function.*'parameters'"),
        ({"tools": [{"function": {"name": "f"}, "description": "d"}]}, "description"),
        ({"tools": [{"name": "f"}], "chat_template_kwargs": {"tools": []}}, "'tools' twice"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "'schema'"),
        ({"response_format": {"type": "text", "json_schema": SCHEMA}}, "'json_schema'"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "required": []}}},
            "required",
        ),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"structured_outputs": {"json": SCHEMA, "regex": "a"}}, "regex"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"guided_choice": ["a"], "regex": "a"}, "both guided_choice and regex"),
        ({"logprob_token_ids": [5], "logprobs": False}, "logprob_token_ids"),
        ({"extra_body": {"id": 1}}, "'id'"),
        ({"extra_body": {"extra_body": {"top_k": 1}}}, "'extra_body'"),
        ({"raw": True}, "raw"),
        ({"top_p": 0}, "top_p"),
    ],
    ids=json.dumps,
)
def test_no_key_at_any_depth_is_dropped_unread(prompt_of, fields, named):
    with pytest.raises(ValueError, match=named):
        prompt_of(**fields)


@pytest.mark.parametrize(
    "field",
    [
        {"echo": True},
        {"truncation_side": "right"},
        {"structural_tag": "a"},
        {"add_special_tokens": True},
    ],
    ids=json.dumps,
)
def test_a_field_of_vllms_that_is_not_supported_says_so(prompt_of, field):
    with pytest.raises(ValueError, match=rf"{next(iter(field))}=.*, which is not supported\.$"):
        prompt_of(**field)
    assert prompt_of(bad_words=[], add_special_tokens=False, return_token_ids=True) == "user:Hi;"


def test_every_list_of_a_chat_has_a_limit(prompt_of, tokenizer):
    assert prompt_of(*[SYSTEM, USER] * (MAX_LIST_ITEMS // 2)).count(";") == MAX_LIST_ITEMS
    many = MAX_LIST_ITEMS + 1
    for name, fields in {
        "messages": {"messages": [USER] * many},
        "content": {"messages": [USER | {"content": ["a"] * many}]},
        "tool_calls": {"messages": [CALL | {"tool_calls": CALL["tool_calls"] * many}]},
        "tools": {"tools": [{"name": "f"}] * many},
        "documents": {"documents": [{}] * many},
    }.items():
        with pytest.raises(ValueError, match=f"{name} has {many} items, more than the limit"):
            prompt_of(template=ANY_ROLE + "{{ documents }}", **fields)
        with pytest.raises(ValueError, match=f"{name} has {many} items"):
            tokenizer.encode_chat(**{"messages": "Hi"} | fields)
