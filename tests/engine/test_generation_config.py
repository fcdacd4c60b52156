"""The sampling defaults of a model's generation_config.json."""

import json
import shutil

import pytest

from tests.engine import tiny
from tpu_spec import Engine, SamplingParams
from tpu_spec.models.generation_config import sampling_defaults

RECOMMENDED = {"temperature": 0.6, "top_k": 2, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
RECOMMENDED |= {"frequency_penalty": 0.1, "presence_penalty": 1.5}


def write(folder, name, settings):
    (folder / name).write_text(json.dumps(settings))


def test_the_keys_that_vllm_reads_count_and_no_others(tmp_path):
    write(tmp_path, "config.json", tiny.CONFIG | {"temperature": 0.3, "top_p": None, "max_length": 20})
    assert sampling_defaults(tmp_path) == {"temperature": 0.3}
    write(tmp_path, "generation_config.json", {"eos_token_id": 2})
    assert sampling_defaults(tmp_path) == {}
    others = {"do_sample": False, "max_length": 20, "typical_p": 0.5, "min_new_tokens": 3, "seed": 1}
    write(tmp_path, "generation_config.json", RECOMMENDED | others | {"max_new_tokens": 9})
    assert sampling_defaults(tmp_path) == RECOMMENDED | {"max_tokens": 9}
    assert sampling_defaults(tmp_path, "vllm") == {}


def test_a_bad_default_names_its_file_and_the_way_out(tmp_path):
    write(tmp_path, "generation_config.json", {"max_new_tokens": -1})
    with pytest.raises(ValueError, match=r"generation_config\.json has max_new_tokens=-1.*'vllm'"):
        Engine.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="generation_config='none' must be"):
        Engine.from_pretrained(tmp_path, generation_config="none")


@pytest.mark.slow
def test_the_defaults_serve_only_requests_without_params(tmp_path, target):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    write(tmp_path, "generation_config.json", {"top_k": 1, "repetition_penalty": 1.2, "max_new_tokens": 9})
    options = {"max_num_seqs": 1, "max_model_len": 16}
    engine, prompt = Engine.from_pretrained(tmp_path, **options), [5, 6, 7]
    assert engine.default_sampling_params == SamplingParams(top_k=1, repetition_penalty=1.2, max_tokens=9)
    (greedy,) = engine.generate(prompt, SamplingParams(temperature=0, repetition_penalty=1.2, max_tokens=9))
    assert engine.generate(prompt)[0].token_ids == greedy.token_ids
    engine.add_request("a", prompt)
    token_ids = []
    while engine.has_unfinished_requests():
        token_ids += [token for update in engine.step() for token in update.token_ids]
    assert token_ids == greedy.token_ids

    (given,) = engine.generate(prompt, SamplingParams(seed=0, ignore_eos=True))
    assert len(given.token_ids) == 13
    assert given.token_ids[:9] != greedy.token_ids
    neutral = Engine.from_pretrained(tmp_path, generation_config="vllm", **options)
    assert neutral.default_sampling_params == SamplingParams()
