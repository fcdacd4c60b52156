"""A head from `train-draft` serves as it is stored."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.integrations.real_vllm import engines, expected, tiny_models
from tests.integrations.real_vllm.tiny_models import CONFIG, FREQUENT_IDS, VOCAB, WIDTH

EXAMPLE = Path(__file__).parents[3] / "examples/smollm2-135m-eagle3"  # `train-draft` wrote it
TOKEN_IDS = np.union1d(FREQUENT_IDS, range(1, VOCAB, 5)[:244])
PLAIN = {"prompt": FREQUENT_IDS[:3], "temperature": 1, "max_tokens": 40, "ignore_eos": True}


def head_weights(block, scale):
    return tiny_models._layer(np.random.default_rng(3), block, scale, inputs=2 * WIDTH) | {
        f"{block}.hidden_norm.weight": np.ones(WIDTH),
        "norm.weight": np.ones(WIDTH),
        "fc.weight": np.eye(WIDTH, 3 * WIDTH),
    }


def write_as_trained(folder, scale):
    config = json.loads((EXAMPLE / "config.json").read_text())
    config["transformer_layer_config"] = {name: CONFIG[name] for name in config["transformer_layer_config"]}
    config["transformer_layer_config"]["num_hidden_layers"] = 1
    config |= {"draft_vocab_size": len(TOKEN_IDS), "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in head_weights("layers.0", scale).items()}
    tensors |= {"d2t": TOKEN_IDS - np.arange(len(TOKEN_IDS)), "t2d": np.isin(range(VOCAB), TOKEN_IDS)}
    with safe_open(EXAMPLE / "model.safetensors", "np") as example:
        assert tensors.keys() == set(example.keys())
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def accepted_and_drafted(target, weights, head, requests, **options):
    speculation = {"method": "eagle3", "model": head, "num_speculative_tokens": 2}
    run = engines.run(target, requests, speculative_config=speculation, **options)
    expected.check_all(requests, run.answers, weights=weights)
    return [run.counters[f"spec_decode_num_{name}_tokens"] for name in ("accepted", "draft")]


@pytest.mark.parametrize("path", ["flax_nnx", pytest.param("vllm", marks=pytest.mark.exhaustive)])
def test_it_shares_the_targets_lm_head(tmp_path, path):
    target = tiny_models.write_target(tmp_path / "target", tiny_models.CONSTANT)
    requests = [PLAIN | {"seed": seed, "allowed_token_ids": TOKEN_IDS.tolist()} for seed in range(4)]
    head = write_as_trained(tmp_path / "head", scale=0)
    variables = dict.fromkeys(("MODEL_IMPL_TYPE", "DRAFT_MODEL_IMPL_TYPE"), path)
    accepted, drafted = accepted_and_drafted(
        target, tiny_models.CONSTANT, head, requests, dtype="bfloat16", variables=variables
    )
    assert accepted == drafted >= 100


@pytest.mark.exhaustive
def test_on_two_chips_it_drafts_as_the_same_head_in_the_original_format(tmp_path, model):
    weights = {
        name: x.astype(ml_dtypes.bfloat16).astype(float) for name, x in head_weights("midlayer", 1).items()
    }
    weights["lm_head.weight"] = tiny_models.RANDOM["lm_head.weight"][TOKEN_IDS]
    weights["d2t"] = (TOKEN_IDS - np.arange(len(TOKEN_IDS))).astype(np.int32)
    config = CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": len(TOKEN_IDS)}
    heads = tiny_models._write(tmp_path / "original", config, weights), write_as_trained(tmp_path / "ours", 1)
    requests = [PLAIN | {"seed": seed} for seed in range(8)]
    original, ours = (
        accepted_and_drafted(model, tiny_models.RANDOM, head, requests, tensor_parallel_size=2)
        for head in heads
    )
    assert ours == original
    assert 0 < ours[0] < ours[1]
