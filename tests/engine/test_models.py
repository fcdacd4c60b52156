"""The Llama family against `transformers`, and what is refused."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from safetensors.numpy import load_file, save_file

from tests.engine import tiny
from tpu_spec import Engine
from tpu_spec.models import PagedBatch
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.models.tpu_attention import RaggedPagedAttention
from tpu_spec.runtime.loading import load_pretrained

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
    tiny.write_model(tmp_path, **VARIANTS[variant])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = reference(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(chunked_logits(tmp_path), expected, atol=3e-4)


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


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 5])
def test_the_tpu_attention_call_agrees_with_xla(monkeypatch, window):
    def defined_kernel(*arrays, num_kv_pages_per_block, num_queries_per_block, **arguments):
        """JAX's own checks and definition of its kernel, which its TPU interpreter cannot run."""
        ragged.dynamic_validate_inputs(*arrays, **arguments)
        assert (np.diff(arguments["cu_q_lens"])[: arguments["num_seqs"][0]] > 0).all()
        output = ragged.ref_ragged_paged_attention(*arrays, **arguments)
        return jnp.full_like(arrays[0], jnp.nan).at[: len(output)].set(output)

    monkeypatch.setattr(ragged, "ragged_paged_attention", defined_kernel)
    rng, tables = np.random.default_rng(2), jnp.asarray([[5, 0, 3], [1, 7, 8], [2, 6, 4]])
    kinds = [
        kind(num_kv_heads=3, head_dim=16, dtype=jnp.float32)
        for kind in (PagedAttention, RaggedPagedAttention)
    ]
    caches = [jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), kind.cache_shape(9, 8)) for kind in kinds]
    starts = np.zeros(3, np.int32)
    for counts in np.int32([[8, 3, 8], [0, 8, 5], [0, 0, 0], [2, 0, 1]]):
        batch = PagedBatch.of(jnp.asarray(starts), jnp.asarray(counts), tables, width=8, block_size=8)
        inputs = [rng.normal(size=(3, 8, 3, *rest)).astype(np.float32) for rest in ((3, 16), (16,), (16,))]
        with jax.default_matmul_precision("highest"):
            results = [kind(*inputs, cache, batch, window) for kind, cache in zip(kinds, caches, strict=True)]
        outputs, caches = zip(*results, strict=True)
        is_token = np.arange(8) < counts[:, None]
        np.testing.assert_allclose(
            np.asarray(outputs[1])[is_token], np.asarray(outputs[0])[is_token], atol=1e-5
        )
        starts = starts + counts


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, overrides, named):
    tiny.save(tmp_path, tiny.CONFIG | overrides, tiny.model_tensors(tiny.CONFIG, 0))
    with pytest.raises(ValueError, match=named):
        Engine.from_pretrained(tmp_path)


def test_weights_that_the_config_does_not_mention_are_not_dropped(tmp_path):
    tiny.save(tmp_path, tiny.CONFIG, tiny.model_tensors(tiny.CONFIG | {"mlp_bias": True}, 0))
    with pytest.raises(ValueError, match=r"down_proj\.bias"):
        Engine.from_pretrained(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_is_cut_short_is_named(tmp_path, file):
    path = tiny.write_model(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=file):
        Engine.from_pretrained(tmp_path)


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
