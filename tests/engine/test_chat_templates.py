"""Chat templates against `transformers`' `apply_chat_template`."""

import copy
import dataclasses
import json

import pytest

from tests.engine import tiny_tokenizers
from tpu_spec.text.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'c'", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "météo", "arguments": {"z": 1, "a": [None, True]}}}
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm"},
    {"role": "tool", "content": "<think>12°"},
    {"role": "assistant", "content": "It is "},
]
EACH = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
TEMPLATES = {
    "absent tools": "{% if tools is not none %}T{% endif %}{{ tools is defined }}{{ documents }}",
    "tojson": "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ 'é' | tojson(true) }}"
    "{{ messages | tojson(separators=(',', ':')) }}",
    "variables": "{% if enable_thinking is defined and not enable_thinking %}<think>{% endif %}{{ date }}",
    "tokens": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ image_token }}{{ turn_token }}{{ unk_token }}",
    "generation": "{% set x = 1 %}{% for m in messages %}\n  {%- generation %}\n{% set x = 2 %}{{ m.role }}\n"
    "  {% endgeneration -%} {{ x }}{% endfor %}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
    "{% if m.tool_calls %}{% break %}{% endif %}{% endfor %}",
    "whitespace": "  {% if true %}\n a\r\n  {# note #}\n{% endif %}\nb\n",
    "namespace": "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}"
    "{{ n.k }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{% macro f(x) %}<{{ x }}>{% endmacro %}{{ f(1) }}",
    "nulls": "{% for m in messages %}{{ m.keys() | list }}{{ m.content }}"
    "{{ m.reasoning_content }}{% endfor %}",
    "items": "{% for k, v in messages[2].tool_calls[0].function.arguments | items %}"
    "{{ k }}{{ v }}{% endfor %}",
    "time": "{{ strftime_now('%Y') | length }}{{ strftime_now(format='%%') }}",
    "prompt": EACH + "{% if add_generation_prompt %}go{% endif %}",
    "trimmed": "{% for m in messages %}{{ m.content | trim }}</s>{% endfor %}",
    "named": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}],
}
OPTIONS = [
    {},
    {"tools": TOOLS, "enable_thinking": False, "bos_token": "B"},
    {"tools": [], "documents": [{"title": "t"}], "date": "1 May", "add_generation_prompt": False},
]


def assert_same(folder, options):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    chat, tokenizer = copy.deepcopy(CHAT), Tokenizer(folder)
    for given in options:
        defaults = {"add_generation_prompt": not given.get("continue_final_message"), "return_dict": False}
        expected = reference.apply_chat_template(CHAT, **defaults | given)
        assert tokenizer.encode_chat(chat, **given) == expected, reference.decode(expected)
        assert tokenizer.encode_chat(chat, chat_template_kwargs=given) == expected
    assert chat == CHAT


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(tmp_path, name):
    tokens = {"pad_token": None, "image_token": "ab", "extra_special_tokens": {"turn_token": "<|turn|>"}}
    tiny_tokenizers.byte_level(tmp_path, chat_template=TEMPLATES[name], **tokens)
    assert_same(tmp_path, OPTIONS + [{"continue_final_message": True}] * (name in ("prompt", "trimmed")))


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
def test_files_take_precedence_as_in_transformers(tmp_path, config):
    tiny_tokenizers.byte_fallback(tmp_path, chat_template="unused", **config)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|turn|>"}}))
    (tmp_path / "chat_template.jinja").write_bytes(b"a\r\n{{ eos_token }}\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("b {{ tools | length }}")
    chosen = [{"chat_template": "default", "tools": TOOLS}, {"chat_template": EACH + "{{ chat_template }}"}]
    assert_same(tmp_path, OPTIONS + chosen)


@pytest.mark.slow
@pytest.mark.parametrize("is_listed", [False, True])
def test_tokens_that_only_the_config_adds_or_makes_special_count(tmp_path, is_listed):
    size = Tokenizer(tiny_tokenizers.byte_level(tmp_path)).backend.get_vocab_size()
    added = {size: {"content": "<new>", "special": True, "rstrip": True}, size + 1: {"content": "<word>"}}
    added |= {size - 1: {"content": "<think>", "special": True}} if is_listed else {}
    config = {"added_tokens_decoder": added, "eos_token": "<think>", "additional_special_tokens": ["ab"]}
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(tmp_path, **config))
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    token_ids = reference.encode(text := "a<new> b<word><think>cab")
    assert tokenizer.encode(text) == token_ids
    assert tokenizer.decode(token_ids) == reference.decode(token_ids, skip_special_tokens=True)
    assert tokenizer.decode(token_ids) == ("ab<word>c" if is_listed else "ab<word><think>c")


def test_message_objects_are_read_as_their_fields(tmp_path):
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(tmp_path, chat_template=EACH))
    message = dataclasses.make_dataclass("Message", ["role", "content"])("user", "Hi")
    assert tokenizer.encode_chat([message]) == tokenizer.encode_chat("Hi") == tokenizer.encode("[Hi]")


@pytest.mark.parametrize(
    ("template", "options", "named"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages[0].content | items | list }}", {}, "TypeError"),
        ("{{ 1 // 0 }}", {}, "ZeroDivisionError"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{% if %}", {}, "could not be read"),
        ("a", {"tools": {"name": "f"}}, "tools"),
        ("a", {"tools": [print]}, "JSON values"),
        ("a", {"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ("a", {"continue_final_message": True}, "continue_final_message"),
        ("a", {"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ("a", {"chat_template": "rag"}, "no rag chat template"),
        ("a", {"chat_template": "{% if %}"}, "of the request"),
        ([{"name": "rag", "template": "a"}], {}, "no default chat template"),
    ],
)
def test_whatever_goes_wrong_is_a_value_error(tmp_path, template, options, named):
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(tmp_path, chat_template=template))
    with pytest.raises(ValueError, match=named):
        tokenizer.encode_chat("Hi", **options)
