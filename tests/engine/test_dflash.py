"""DFlash and DSpark: their formats, and their attention on a TPU."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.engine import tiny
from tests.engine.plain_dflash import DRAFTERS, SLIDING, speculators, z_lab
from tests.engine.test_drafts import PROMPT, propose_once
from tpu_spec import EagleSpeculator, Engine
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.tpu_dflash_attention import TpuContextAttention
from tpu_spec.proposers import DFlashSpeculator
from tpu_spec.proposers.block.config import read_dflash_config
from tpu_spec.runtime.loading import load_pretrained

TARGET = {
    "embedding": np.zeros((tiny.VOCAB, tiny.WIDTH), np.float32),
    "lm_head": None,
    "num_target_layers": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "z-lab, sliding",
        "DeepSpec",
        "speculators, older DSpark",
        pytest.param("SpecForge", marks=pytest.mark.exhaustive),
        pytest.param("z-lab, not causal", marks=pytest.mark.exhaustive),
        pytest.param("speculators, DFlash", marks=pytest.mark.exhaustive),
    ],
)
def test_each_format_gives_the_plain_implementations_logits(tmp_path, target, name):
    plain = DRAFTERS[name]
    drafts, logits = propose_once(target, plain.save(tmp_path), num_drafts=5)
    count = min(plain.num_slots - 1 + plain.from_anchor, 5)
    assert [draft >= 0 for draft in drafts] == [True] * count + [False] * (5 - count)
    np.testing.assert_allclose(logits[:count], plain.draft_logits(target, PROMPT, drafts[:count]), atol=3e-4)


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_format_drafts_from_its_slot_and_compiles_alike_without_weights(tmp_path, target, name):
    plain = DRAFTERS[name]
    real = load_pretrained(target, plain.save(tmp_path), None, "float32").proposer
    assert real.max_speculative_tokens == plain.num_slots - 1 + plain.from_anchor
    (tmp_path / "model.safetensors").unlink()
    outline = load_pretrained(target, tmp_path, None, "float32", shapes_for="cpu").proposer
    assert jax.tree.map(np.shape, outline.params) == jax.tree.map(np.shape, real.params)


@pytest.mark.parametrize(
    ("config", "is_causal"),
    [
        (speculators("dflash", SLIDING), (False, False)),
        (speculators("dflash", SLIDING, sliding_window_non_causal=False), (True, False)),
        (speculators("dspark", SLIDING), (True, False)),
        (speculators("dspark", SLIDING, sliding_window_non_causal=True), (False, False)),
        (z_lab(**SLIDING), (True, False)),
    ],
)
def test_a_sliding_layer_is_causal_as_stated_or_else_as_in_vllm(config, is_causal):
    assert read_dflash_config(config, 2)[0].is_causal == is_causal


def test_specforges_dspark_has_a_markov_head_only_if_it_says_so():
    config, sizes = read_dflash_config(z_lab({"projector_type": "dspark"}), 2)
    assert (config.samples_from_anchor, sizes.markov_rank) == (True, 0)


@pytest.mark.parametrize("kind", ["eagle", "mlp", "independent", "mtp", "peagle", "xpress", "dflash2"])
def test_the_other_types_of_speculators_are_named_before_any_weight_is_read(tmp_path, target, kind):
    (tmp_path / "config.json").write_text(json.dumps(speculators(kind)))
    with pytest.raises(ValueError, match=f'speculators_model_type="{kind}", which is not supported'):
        Engine.from_pretrained(target, draft=tmp_path)


def test_the_tapped_layers_follow_each_formats_way_of_counting():
    def taps(config):
        return read_dflash_config(config | {"num_target_layers": 36}, 36)[0].taps

    assert taps(z_lab({"target_layer_ids": None}, num_hidden_layers=5)) == (2, 10, 18, 26, 34)
    assert taps(z_lab({"target_layer_ids": None}, num_hidden_layers=1)) == (19,)
    assert taps(z_lab({"target_layer_ids": [-1, 3, 35]})) == (0, 4, None)
    assert taps(speculators("dflash", aux_hidden_state_layer_ids=[0, 3, 36])) == (0, 3, 36)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2"),
        ({"selector_rank": 256}, "DFlash2"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"dflash_config": {"use_swa": True}}, "use_swa"),
        ({"attention_sink_bias": True}, "attention_sink_bias"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"projector_type": "domino"}, "projector_type"),
        ({"use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 300}, "mask_token_id"),
        ({"block_size": 1}, "block_size"),
        ({"vocab_size": 301}, "vocab_size"),
        ({"num_target_layers": 36}, "num_target_layers"),
        ({"target_layer_ids": [0, 2]}, "target_layer_ids"),
        ({"target_layer_ids": [0]}, "fc.weight"),
        ({"markov_rank": 4}, "markov_w1"),
        ({"num_hidden_layers": 1, "layer_types": None}, "layers.1"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ValueError, match=named):
        DFlashSpeculator.from_pretrained(DRAFTERS["z-lab, sliding"].save(tmp_path), config=changes, **TARGET)


def test_a_drafter_of_another_kind_is_named(tmp_path, target, head):
    folder = DRAFTERS["DeepSpec"].save(tmp_path)
    speculator = DFlashSpeculator.from_pretrained(folder, **TARGET)
    assert (speculator.method, speculator.aux_layers, speculator.max_speculative_tokens) == (
        "dspark",
        (0, 1),
        7,
    )
    with pytest.raises(ValueError, match="DFlashSpeculator"):
        EagleSpeculator.from_pretrained(folder, **TARGET)
    with pytest.raises(ValueError, match="neither DFlash nor DSpark"):
        DFlashSpeculator.from_pretrained(head, **TARGET)
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match="mask_embedding"):
        Engine.from_pretrained(target, draft=folder)


@pytest.mark.slow
def test_the_tpu_kernel_reads_the_context_as_xla_does():
    rng, sizes = np.random.default_rng(0), {"num_kv_heads": 2, "head_dim": 8, "dtype": jnp.float32}
    lengths, first_keys = np.array([21, 0, 16, 3]), np.array([[5], [0], [0], [1]]) + np.arange(6) // 2
    tables = rng.permutation(24).reshape(4, 6)
    slots = (tables[:, :, None] * 4 + np.arange(4)).reshape(4, 24)
    slots = np.where(np.arange(24) < lengths[:, None], slots, -1)
    keys, values = rng.normal(size=(2, 4, 24, 2, 8)).astype(np.float32)
    rows = rng.normal(size=(4, 2, 6, 8)).astype(np.float32)

    def read(kind):
        attention = kind(keys_per_step=8, **sizes)
        nans = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan), attention.cache_shape(24, 4))
        cache = attention.write(nans, keys, values, slots)
        return attention.read_context(rows, cache, jnp.asarray(tables), first_keys, lengths)

    expected = jax.jit(read, static_argnums=0)(ContextAttention)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan")):
        actual = jax.jit(read, static_argnums=0)(TpuContextAttention)
    assert np.isfinite(expected.mixed).all()
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
