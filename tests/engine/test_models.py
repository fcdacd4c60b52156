"""The Llama family against `transformers`."""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine import tiny
from tpu_spec import Engine
from tpu_spec.models import PagedBatch
from tpu_spec.models.config import LlamaConfig
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.text.tokenizer import Tokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama2": {"num_key_value_heads": 4},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "smollm2": {"tie_word_embeddings": True, "num_attention_heads": 6, "hidden_size": 48},
    "linear rope, biases": {
        "rope_scaling": {"type": "linear", "factor": 4.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "dynamic rope": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 9, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "mistral, both kinds of layer": {
        "model_type": "mistral",
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "tied, with another head stored": {"tie_word_embeddings": True},
    "tied, with only the head stored": {"tie_word_embeddings": True},
    "qwen3, yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 900.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
}
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, (2, 90))


def chunked_logits(folder, dtype="float32", mesh=None):
    """Runs two sequences through a shuffled paged cache, at different paces."""
    model = load_pretrained(folder, None, None, dtype, mesh=mesh).model
    block_tables = jnp.asarray(np.random.default_rng(1).permutation(24).reshape(2, 12))
    cache = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), model.cache_shape(24, 8))

    @jax.jit
    def forward(cache, starts, counts):
        batch = PagedBatch.of(starts, counts, block_tables, width=32, block_size=8)
        output, cache = model.forward(
            model.params, cache, jnp.take_along_axis(TOKENS, batch.positions, axis=1), batch
        )
        return model.logits(model.params, output.hidden.reshape(64, -1)).reshape(2, 32, -1), cache

    starts, rows = np.zeros(2, np.int32), [[], []]
    for counts in np.int32([[32, 1], [5, 32], [0, 32], [32, 25], [21, 0]]):
        logits, cache = forward(cache, starts, counts)
        starts = starts + counts
        for row, count in enumerate(counts):
            rows[row].append(np.asarray(logits, np.float32)[row, :count])
    return np.stack([np.concatenate(row) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = tiny.CONFIG | VARIANTS[variant]
    tensors = tiny.model_tensors(config | ({"tie_word_embeddings": False} if "stored" in variant else {}), 0)
    tiny.save(
        tmp_path, config, tiny.without(tensors, "model.embed_tokens.weight") if "only" in variant else tensors
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = reference(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(chunked_logits(tmp_path), expected, atol=3e-4)


ROPES = [
    None,
    {"rope_type": "default", "factor": 2.0},
    {"type": "linear", "factor": 4.0, "original_max_position_embeddings": 64},
    LLAMA3,
    LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 900.0},
    {"type": "yarn", "factor": 4.0, "finetuned": True},
    {"type": "yarn", "factor": None, "original_max_position_embeddings": 64, "truncate": False},
    {"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 8.0, "beta_slow": 2.0},
    {"type": "yarn", "factor": 2.0, "attention_factor": 0.9},
]
ABSENT = object()
CHOICES = {
    "model_type": ["llama", "mistral", "ministral", "qwen2", "qwen3"],
    "rope_theta": [ABSENT, 500, 1e6],
    "max_position_embeddings": [ABSENT, 256],
    "original_max_position_embeddings": [ABSENT, ABSENT, 32],
    "rms_norm_eps": [ABSENT, 0.1],
    "head_dim": [ABSENT, 16],
    "sliding_window": [ABSENT, None, 5],
    "use_sliding_window": [ABSENT, False, True, True],
    "max_window_layers": [ABSENT, 0, 1],
    "layer_types": [ABSENT, ABSENT, ["full_attention", "sliding_attention"]],
    "attention_bias": [ABSENT, True],
    "mlp_bias": [ABSENT, True],
}


@pytest.mark.slow
def test_random_options_describe_the_model_that_transformers_builds(tmp_path):
    """No forward pass, so that many are quick. The test above ties these fields to the logits."""
    transformers, rng = pytest.importorskip("transformers"), random.Random(0)
    for _ in range(80):
        options = {name: rng.choice(values) for name, values in CHOICES.items()}
        options[rng.choice(["rope_scaling", "rope_parameters"])] = rng.choice(ROPES)
        if options["model_type"] == "ministral" or options["layer_types"] is not ABSENT:
            options["head_dim"] = 16  # `transformers` has no default there
        if options["model_type"] == "ministral":
            options["layer_types"] = ["sliding_attention", "full_attention"]
        settings = {name: x for name, x in (tiny.CONFIG | options).items() if x is not ABSENT}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
        config, attention = LlamaConfig.from_dict(settings), model.layers[0].self_attn
        np.testing.assert_allclose(config.rope.frequencies, model.rotary_emb.inv_freq, 2e-5, err_msg=settings)
        assert config.rope.amplitude == pytest.approx(model.rotary_emb.attention_scaling), settings
        shared_window = model.config.sliding_window if model.config.model_type == "mistral" else None
        windows = tuple(getattr(layer.self_attn, "sliding_window", shared_window) for layer in model.layers)
        assert (config.windows, config.head_dim, config.norm_eps) == (
            windows,
            attention.head_dim,
            model.norm.variance_epsilon,
        ), settings
        layers = attention.q_proj, attention.o_proj, model.layers[0].mlp.up_proj
        biases = [config.has_qkv_bias, config.has_output_bias, config.has_mlp_bias]
        assert biases == [layer.bias is not None for layer in layers], settings


@pytest.mark.slow
def test_shards_and_16_bit_types_give_the_same_model(tmp_path, target):
    expected, tensors = chunked_logits(target), load_file(target / "model.safetensors")
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: x for name, x in tensors.items() if weight_map[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    np.testing.assert_array_equal(chunked_logits(tmp_path), expected)
    for dtype, tolerance in (("bfloat16", 0.05), ("float16", 0.005)):
        assert (
            0
            < np.linalg.norm(chunked_logits(target, dtype) - expected) / np.linalg.norm(expected)
            < tolerance
        )


def test_a_drafter_with_another_tokenizer_is_refused(tmp_path, target):
    tiny.write_tokenizer(tiny.write_model(tmp_path), reverse=True)
    with pytest.raises(ValueError, match="another tokenizer"):
        Engine.from_pretrained(target, draft=tmp_path)


def test_the_chat_template_is_applied(target):
    tokenizer = Tokenizer(target)
    assert tokenizer.encode_chat("Hi") == [
        1,
        *tokenizer.encode("user: Hi"),
        2,
        1,
        *tokenizer.encode("assistant: "),
    ]
    assert tokenizer.encode_unfinished_message("Hi") == [1, *tokenizer.encode("user: Hi")]
