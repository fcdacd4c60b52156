"""What a checkpoint's files may hold: each tensor and key is honoured, harmless, or refused by name."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from tests.engine import fuzzing, tiny
from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.weights import WeightReader, read_llama
from tpu_spec.proposers.eagle.checkpoint import read_eagle
from tpu_spec.proposers.loading import with_overrides
from tpu_spec.proposers.vocabulary import HeadTarget
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.text.tokenizer import Tokenizer, read_eos_token_ids

TENSORS = tiny.model_tensors(tiny.CONFIG, 0)
TIED = LlamaConfig.from_dict(tiny.CONFIG | {"tie_word_embeddings": True})
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
NVIDIA = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
    "eagle_aux_hidden_state_layer_ids": [],
}


def load(folder):
    return load_pretrained(folder, None, None, "float32")


def reader_of(tensors, platform="cpu"):
    return WeightReader(checkpoint.TensorsInMemory(tensors), np.float32, platform)


def read_head(config, tensors):
    target = HeadTarget(np.zeros((tiny.VOCAB, tiny.WIDTH), np.float32), None, tiny.VOCAB, 2)
    return read_eagle(reader_of(tensors), config, target)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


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
        ({"rope_scaling": YARN | {"attn_factor": "0.8"}}, "attn_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 9.0}}, "rope_parameters.rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"head_dim": 7}, "head_dim"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"eos_token_id": "2"}, "config.json has eos_token_id"),
        ({"rope_theta": None}, "config.json has rope_theta"),
        ({"rope_theta": "500"}, "config.json has rope_theta"),
        ({"rope_theta": float("nan")}, "config.json has rope_theta"),
        ({"max_position_embeddings": "2048"}, "config.json has max_position_embeddings"),
        ({"rms_norm_eps": None}, "config.json has rms_norm_eps"),
        ({"rms_norm_eps": float("nan")}, "config.json has rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "config.json has tie_word_embeddings"),
        ({"model_type": "mistral", "sliding_window": 0}, "config.json has sliding_window"),
    ],
)
def test_a_config_that_is_not_supported_is_refused_by_name(tmp_path, overrides, named):
    with pytest.raises(ValueError, match=named):
        load(tiny.save(tmp_path, tiny.CONFIG | overrides, TENSORS))


@pytest.mark.parametrize("name", ["lm_head.bias", "model.norm.bias", "model.layers.0.mlp.down_proj.bias"])
def test_a_tensor_that_is_not_read_is_refused(name):
    with pytest.raises(ValueError, match=name):
        read_llama(reader_of(TENSORS | {name: np.ones(tiny.WIDTH, np.float32)}), TIED)


def test_tensors_that_the_logits_do_not_need_are_harmless():
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.rotary_emb.inv_freq",
        "v_head.summary.bias",
    ]
    with_more = TENSORS | dict.fromkeys(names, np.ones(4, np.float32))
    assert_same(read_llama(reader_of(with_more), TIED), read_llama(reader_of(TENSORS), TIED))


def test_a_tied_model_shares_its_embedding_unless_it_stores_another_head():
    head = TENSORS["lm_head.weight"]
    only_head = tiny.without(TENSORS, "model.embed_tokens.weight")
    for tensors in (only_head, only_head | {"model.embed_tokens.weight": head.copy()}):
        weights = read_llama(reader_of(tensors, "tpu"), TIED)
        assert weights.lm_head is None
        assert_same(weights.embedding, head)
    assert_same(read_llama(reader_of(TENSORS, "tpu"), TIED).lm_head.weight, head.T)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8])
def test_quantized_tensors_are_refused(tmp_path, dtype):
    name = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=f"{name}.*Quantized"):
        load(tiny.save(tmp_path, tiny.CONFIG, TENSORS | {name: TENSORS[name].astype(dtype)}))


def test_a_quantization_file_is_refused_before_any_weight_is_read(tmp_path):
    path = tiny.save(tmp_path, tiny.CONFIG, TENSORS) / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": None}}))
    load(tmp_path)
    path.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(ValueError, match=r"hf_quant_config\.json"):
        load_pretrained(tmp_path, None, None, None, shapes_for="tpu")


def test_the_index_decides_between_two_shards_and_a_malformed_one_is_named(tmp_path):
    save_file(TENSORS, tmp_path / "a.safetensors")
    save_file({name: x + 1 for name, x in TENSORS.items()}, tmp_path / "b.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    weight_map = dict.fromkeys(TENSORS, "b.safetensors") | {"model.norm.weight": "a.safetensors"}
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_same(
        checkpoint.Tensors(tmp_path).read("model.norm.weight", [tiny.WIDTH]), TENSORS["model.norm.weight"]
    )
    for bad in (None, [], ["a.safetensors"], "a", {"x": 1}, {"x": ["a"]}, {"x": "c.safetensors"}):
        index.write_text(json.dumps({"weight_map": bad}))
        with pytest.raises(ValueError, match=r"index\.json.*weight_map|weight_map.*index\.json"):
            checkpoint.Tensors(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_is_cut_short_is_named(tmp_path, file):
    path = tiny.write_model(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=file):
        load(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_read_the_same_however_they_were_saved(tmp_path, target, encoding, newline):
    def essence(folder):
        tokenizer, config = Tokenizer(folder), checkpoint.read_json(folder / "config.json")
        return (
            LlamaConfig.from_dict(config),
            tokenizer.encode_chat("é"),
            read_eos_token_ids(folder, tokenizer),
        )

    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{% if true %}\né\n{% endif %}\n{{ messages }}\n", "utf-8")
    expected = essence(tmp_path)
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        text = path.read_text("utf-8")
        text = f"\n {json.dumps(json.loads(text), indent=chr(9))}\n\n" if path.suffix == ".json" else text
        path.write_text(text, encoding, newline=newline)
    assert essence(tmp_path) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"eagle_config": NVIDIA},
        NVIDIA | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        {
            "num_aux_hidden_states": 3,
            "max_sequence_length": 2048,
            "bias": False,
            "target_model_type": "qwen3",
        },
        {"layer_types": ["full_attention"] * 36, "is_causal": True, "num_experts": 128},
        {"model_type": "qwen3_moe", "architectures": ["LlamaForCausalLMEagle3"]},
    ],
)
def test_harmless_keys_of_published_heads_change_nothing(keys):
    config, tensors = tiny.eagle3_head()
    assert_same(read_head(config | keys, tensors), read_head(config, tensors))


def test_absent_keys_of_the_speculators_format_mean_what_they_do_in_vllm():
    config, tensors = tiny.eagle3_head("layers.0", draft_vocab=tiny.VOCAB)
    stated = tiny.in_speculators_format(config)
    silent = tiny.without(stated, "norm_before_residual", "draft_vocab_size")
    heads = [read_head(x, tiny.without(tensors, "d2t", "t2d"))[0] for x in (config, stated, silent)]
    assert [head.norm_before_residual for head in heads] == [False, False, True]


def test_attn_factor_multiplies_yarns_amplitude():
    """DeepSeek-R1-0528-Qwen3-8B sets it so as to cancel that amplitude."""
    plain, cancelled = (
        LlamaConfig.from_dict(tiny.CONFIG | {"rope_scaling": YARN | keys}).rope
        for keys in ({}, {"attn_factor": 0.8782488562869419})
    )
    assert (plain.amplitude, cancelled.amplitude) == pytest.approx((1 + 0.1 * np.log(4), 1))
    assert cancelled.frequencies == plain.frequencies


def test_a_norm_before_fc_counts_wherever_the_checkpoint_shows_it():
    config, tensors = tiny.eagle3_head(norm_before_fc=True)
    silent = tiny.without(config, "norm_before_fc")
    nested = config | {"norm_before_fc": False, "eagle_config": {"norm_before_fc": True}}
    for same in (silent, nested):
        assert_same(read_head(same, tensors), read_head(config, tensors))
    for overrides in ({"norm_before_fc": False}, {"eagle_config": {"norm_before_fc": False}}):
        assert read_head(with_overrides(nested, overrides), tensors)[1].aux_norm is None


def test_draft_config_keeps_the_nested_keys_that_it_does_not_name():
    config = {"eagle_config": {"a": 1, "b": 2}, "rope_scaling": {"c": 3}}
    overrides = {"eagle_config": {"a": 4}, "b": 5, "rope_scaling": {"d": 6}}
    assert with_overrides(config, overrides) == {"eagle_config": {"a": 4, "b": 5}, "rope_scaling": {"d": 6}}
    assert config["eagle_config"] == {"a": 1, "b": 2}


def test_nvidias_names_for_several_layers_load():
    config, tensors = tiny.eagle3_head("layers.0", num_hidden_layers=2)
    renamed = {name.replace("layers.", "midlayer."): x for name, x in tensors.items()}
    assert_same(read_head(config, renamed), read_head(config, tensors))


def test_a_heads_window_counts_in_a_llama_block_too():
    config, tensors = tiny.eagle3_head(sliding_window=5)
    heads = [read_head(config | {"use_sliding_window": is_on}, tensors)[0] for is_on in (True, False)]
    assert [head.block.windows for head in heads] == [(5,), (None,)]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"architectures": ["PEagleDraftModel"]}, "P-EAGLE"),
        ({"speculators_model_type": "peagle"}, "peagle"),
        ({"speculators_config": {"algorithm": "peagle"}}, "peagle"),
        ({"ptd_token_id": 0}, "ptd_token_id"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm"),
        ({"eagle_config": {"novelty": 1}}, "novelty"),
        ({"num_aux_hidden_states": 4}, "num_aux_hidden_states"),
        ({"num_target_layers": 36}, "num_target_layers=36"),
        ({"eagle_aux_hidden_state_layer_ids": None, "target_layer_ids": [0, 1, 2]}, "target_layer_ids"),
        ({"norm_output": "false"}, "norm_output"),
    ],
)
def test_a_head_of_another_architecture_is_refused_by_name(keys, named):
    config, tensors = tiny.eagle3_head()
    with pytest.raises(ValueError, match=named):
        read_head(config | keys, tensors)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_fuzzed_configs_give_a_model_or_one_line():
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "architectures": []}
    configs = [
        tiny.CONFIG | windows | {"model_type": "qwen2", "rope_parameters": YARN | {"truncate": False}},
        tiny.CONFIG | {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]},
        tiny.CONFIG | {"rope_scaling": LLAMA3, "attention_bias": False, "num_nextn_predict_layers": 0},
    ]
    outcomes = set()

    @fuzzing.seeded(6000)
    @given(fuzzing.mutated(*configs))
    def check(settings):
        with fuzzing.one_line_errors(outcomes):
            config = LlamaConfig.from_dict(settings)
            assert np.isfinite([*config.rope.frequencies, config.rope.amplitude, config.norm_eps]).all()
            assert all(window is None or window > 0 for window in config.windows)
            hash(config)

    check()
    assert outcomes == {"result", "error"}


@pytest.mark.slow
def test_fuzzed_heads_give_a_head_or_one_line():
    config, tensors = tiny.eagle3_head("layers.0", eagle_config=NVIDIA, logit_scale=1, target_hidden_size=32)
    outcomes = set()

    @fuzzing.seeded(800)
    @given(fuzzing.mutated(config, tiny.in_speculators_format(config)))
    def check(settings):
        with fuzzing.one_line_errors(outcomes):
            read_head(settings, tensors)

    check()
    assert outcomes == {"result", "error"}


@pytest.mark.slow
def test_fuzzed_tokenizer_files_give_a_result_or_one_line(tmp_path, target):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    settings = checkpoint.read_json(target / "tokenizer_config.json") | {
        "extra_special_tokens": {"a": "b"},
        "added_tokens_decoder": {"259": {"content": "<new>", "special": True}},
    }
    files = {
        "tokenizer_config.json": settings | {"chat_template": [{"name": "default", "template": "{{ a }}"}]},
        "special_tokens_map.json": settings,
        "generation_config.json": {"eos_token_id": [1, 2]},
        "hf_quant_config.json": {"quantization": {"quant_algo": None}},
    }
    outcomes = set()

    @fuzzing.seeded(400)
    @given(st.sampled_from([*files]), st.data())
    def check(damaged, data):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        (tmp_path / damaged).write_bytes(data.draw(fuzzing.mutated_bytes(files[damaged])))
        with fuzzing.one_line_errors(outcomes):
            tokenizer = Tokenizer(checkpoint.find_folder(tmp_path, with_weights=False))
            assert all(type(token) is int for token in read_eos_token_ids(tmp_path, tokenizer))
            tokenizer.encode_chat("Hi")

    check()
    assert outcomes == {"result", "error"}
