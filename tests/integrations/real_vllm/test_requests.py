"""A job's OpenAI requests against what vLLM's server makes of them. No engine starts."""

import asyncio
import copy
import dataclasses
import json
import random
import types

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.hf import _detect_content_format
from vllm.renderers.online_renderer import OnlineRenderer

from tests.engine import tiny, tiny_tokenizers
from tests.engine.chats import CONTENT_LOOPS
from tpu_spec import SamplingParams
from tpu_spec.jobs.openai_request import from_openai
from tpu_spec.jobs.request import FIELDS, read_request
from tpu_spec.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*does not reach the model")

# The order of a message's own keys shows in no real template. That of a tool's or a call's does.
SHOW_ALL = (
    "{% for m in messages %}{{ m | dictsort | tojson }}\n{% endfor %}{{ tools | tojson }} {{ documents }}"
    " {{ add_generation_prompt }} {{ reasoning_effort }} {{ enable_thinking }} {{ mood }}"
)
TEMPLATES = {
    "texts": SHOW_ALL,
    "parts": SHOW_ALL + "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}",
    "developer": SHOW_ALL + "{{ 'developer' }}",
}
TEXTS = [
    "",
    "Hi",
    " two\nlines ",
    "é <b>",
    "x-anthropic-billing-header: 1\nBe brief.",
    "x-anthropic-billing-header",
]
ARGUMENTS = ['{"z": 1, "a": [null]}', "{}", "", "[1]", "null", "a = 1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32768}
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), **sizes)
    return tiny_tokenizers.byte_level(folder, chat_template=tiny.CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def renderer(folder):
    return renderer_from_config(
        VllmConfig(model_config=ModelConfig(str(folder)), device_config=DeviceConfig("cpu"))
    )


@pytest.fixture(scope="module")
def read(folder):
    """Reads a line as a job does, which needs no more of an engine than this."""
    engine = types.SimpleNamespace(
        tokenizer=Tokenizer(folder), max_model_len=32768, default_sampling_params=SamplingParams()
    )
    return lambda line, **flags: read_request(from_openai(copy.deepcopy(line)), flags, engine)


def some(rng, **choices):
    """Returns some of these keys in any order, each with one of its values."""
    names = rng.sample([*choices], len(choices))
    return {name: rng.choice(choices[name]) for name in names if rng.random() < 0.35}


def shuffled(rng, **values):
    return dict(rng.sample([*values.items()], len(values)))


def random_content(rng, role):
    def part():
        kind = rng.choice(["text"] * 3 + ["refusal"] + ["thinking"] * (role != "assistant"))
        return shuffled(
            rng, type=kind, **{kind: rng.choice(TEXTS)}, **some(rng, cache_control=[{"type": "ephemeral"}])
        )

    return rng.choice(TEXTS) if rng.random() < 0.6 else [part() for _ in range(rng.randrange(4))]


def random_tool(rng):
    schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"enum": [1, None]}}}
    more = some(
        rng, description=TEXTS, parameters=[{}, schema], strict=[True, False, None], defer_loading=[False]
    )
    return shuffled(
        rng, function=shuffled(rng, name="f", **more), **some(rng, type=["function"], defer_loading=[True])
    )


def random_message(rng):
    role = rng.choice(
        ["system", "developer", "user", "user", "assistant", "assistant", "tool", "function", "User"]
    )
    message = {"role": role, "content": random_content(rng, role)} | some(rng, name=["Ada"])
    if role == "tool":
        message["tool_call_id"] = "call_1"
    if role == "developer":
        message |= some(
            rng,
            tools=[
                [
                    shuffled(
                        rng, type="function", function=shuffled(rng, name="g", description="d", parameters={})
                    )
                ]
            ],
        )
    if role == "assistant":
        calls = [
            shuffled(rng, id="call_1", type="function", function=shuffled(rng, name="f", arguments=text))
            for text in rng.sample(ARGUMENTS, rng.randrange(3))
        ]
        message |= some(rng, content=[None], tool_calls=[calls], refusal=["No.", None], annotations=[[]])
        message |= some(rng, reasoning=["Hm", "", None], reasoning_content=["Well"])
        message |= some(rng, function_call=[{"name": "f", "arguments": "{}"}])
    return shuffled(rng, **message)


def random_request(rng):
    return {"messages": [random_message(rng) for _ in range(rng.randint(1, 5))]} | some(
        rng,
        tools=[[random_tool(rng) for _ in range(rng.randint(1, 2))]],
        functions=[[{"name": "f"}]],
        reasoning_effort=["none", "low", "high"],
        add_generation_prompt=[True, False, "false"],
        documents=[[{"title": "t", "text": "x"}]],
        chat_template_kwargs=[{"enable_thinking": True}, {"mood": "!"}, {"mood": None}, {"mood": "auto"}],
        prompt_cache_options=[{"mode": "explicit"}],
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_generated_conversations_give_vllms_prompt(renderer, read, name):
    flag = {"chat_template": TEMPLATES[name], "mood": "calm"}
    server = OnlineRenderer(
        renderer.model_config,
        renderer,
        request_logger=None,
        chat_template=TEMPLATES[name],
        chat_template_content_format="auto",
        enable_auto_tools=True,
        default_chat_template_kwargs={"mood": "calm"},
    )

    async def compare(line):
        _, (expected,) = await server.render_chat(ChatCompletionRequest(**copy.deepcopy(line)))
        actual, decode = read(line, chat_template_kwargs=flag)[0], renderer.tokenizer.decode
        assert decode(actual) == decode(expected["prompt_token_ids"]), json.dumps(line)

    async def compare_all():
        for seed in range(400):
            await compare(random_request(random.Random(f"{name} {seed}")))

    asyncio.run(compare_all())


@pytest.mark.parametrize(("template", "takes_parts"), CONTENT_LOOPS.items())
def test_vllm_gives_these_templates_the_same_form_of_content(template, takes_parts):
    assert (_detect_content_format(template, default="string") == "openai") == takes_parts


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": "0.7", "top_p": " 0.9 ", "top_k": "40", "min_p": "1e-2", "n": "2.0"},
        {"seed": str(2**63 - 1), "ignore_eos": "TRUE", "min_tokens": "3", "stop_token_ids": ["5", 6]},
        {"logprobs": "true", "top_logprobs": 2, "presence_penalty": "-1"},
        {"logprobs": 1, "top_logprobs": 3},
        {"logit_bias": {"5": 1000, "6": "-500", "7": 1.5}, "temperature": 0.001},
        {"seed": -1},
        {"seed": "-1", "top_k": -1},
        {"top_p": 0},
        {"top_p": 0, "temperature": 0},
        {"temperature": "0,7"},
        {"temperature": ""},
        {"top_k": "1.5"},
        {"reasoning_effort": "some"},
    ],
    ids=json.dumps,
)
def test_sampling_fields_have_vllms_values_or_are_refused_as_there(read, fields):
    line = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    try:
        expected = ChatCompletionRequest(**copy.deepcopy(line)).to_sampling_params(None, {})
    except Exception as error:
        name = next(iter(fields))
        assert name in str(error)  # noqa: PT017
        with pytest.raises(ValueError, match=name):
            read(line)
        return
    for name, value in dataclasses.asdict(read(line)[1]).items():
        theirs = getattr(expected, name, None)
        assert (list(value) if isinstance(value, tuple) else value) == (None if theirs == [] else theirs), (
            name
        )


def test_every_field_of_vllm_and_of_openai_is_known():
    theirs = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields}
    assert (theirs | CompletionCreateParamsBase.__annotations__.keys()) - {*FIELDS} == set()
