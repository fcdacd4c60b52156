"""SmolLM2-135M-Instruct, with the head in `examples/`."""

import importlib.util
import json
from pathlib import Path

import pytest

from tpu_spec import Engine, SamplingParams
from tpu_spec.runtime.loading import load_pretrained

pytestmark = [pytest.mark.slow, pytest.mark.hub]

MODEL, EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2] / "examples"
MESSAGES = [{"role": "user", "content": "Write a Python function that reverses a string, and explain it."}]
GREEDY = SamplingParams(temperature=0, max_tokens=48)


@pytest.fixture(scope="module")
def engines():
    model, head, tokenizer, eos_token_ids = load_pretrained(
        MODEL, EXAMPLES / "smollm2-135m-eagle3", None, "float32"
    )
    options = {
        "tokenizer": tokenizer,
        "eos_token_ids": eos_token_ids,
        "max_num_seqs": 1,
        "max_model_len": 256,
    }
    return Engine(model, **options), Engine(model, proposer=head, **options)


def test_greedy_output_equals_that_of_transformers(engines):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=48)[0].tolist()
    for engine in engines:
        (output,) = engine.generate([engine.tokenizer.encode_chat(MESSAGES)], GREEDY)
        assert output.prompt_token_ids + output.token_ids == expected
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert len(output.token_ids) / output.num_target_steps > 1.3


def test_a_seed_gives_the_same_text_with_the_head_and_without(engines):
    params = SamplingParams(temperature=0.8, top_p=0.95, seed=7, max_tokens=48, repetition_penalty=1.1)
    plain, drafted = (
        engine.generate([engine.tokenizer.encode_chat(MESSAGES)], params)[0] for engine in engines
    )
    assert plain.text == drafted.text
    assert drafted.num_target_steps < plain.num_target_steps


def test_the_json_example_follows_its_schema(engines):
    pytest.importorskip("llguidance")
    spec = importlib.util.spec_from_file_location("example", EXAMPLES / "json_schema.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    output = example.describe_city(engines[1])
    assert json.loads(output.text).keys() == example.SCHEMA["properties"].keys()
    assert output.num_target_steps < len(output.token_ids)
