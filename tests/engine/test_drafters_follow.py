"""After a weight update a drafter holds nothing of the old target: its weights are those of a new engine."""

import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engine import plain_dflash, tiny
from tests.engine.test_drafts import mtp_model
from tpu_spec import EagleSpeculator, Engine
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime.loading import load_pretrained


def weights_of(engine):
    return engine._runner.programs.unflatten(engine._runner.weights)


def assert_same_weights(engine, expected):
    jax.tree.map(np.testing.assert_array_equal, weights_of(engine), weights_of(expected))


@pytest.fixture(scope="module")
def taker(tmp_path_factory):
    """A head with a vocabulary of its own, and no LM head for it."""
    config, tensors = tiny.eagle3_head()
    return tiny.save(tmp_path_factory.mktemp("taker"), config, tiny.without(tensors, "lm_head.weight"))


@pytest.mark.parametrize("form", ["folder", "dictionary", "pytree"])
def test_rows_of_the_lm_head_follow_the_target_without_a_compile(target, newer, taker, form):
    engine, expected = (Engine.from_pretrained(model, draft=["suffix", taker]) for model in (target, newer))
    forms = {"dictionary": load_file(newer / "model.safetensors"), "pytree": weights_of(expected).target}
    with record_compiles() as compiles:
        engine.update_weights(forms.get(form, newer))
        assert_same_weights(engine, expected)
        engine.update_weights(draft=taker)
        assert_same_weights(engine, expected)
    assert compiles == []


def test_a_block_drafters_rows_follow_too(tmp_path, target, newer):
    folder = dataclasses.replace(plain_dflash.DRAFTERS["speculators, DSpark"], own_tables=()).save(tmp_path)
    engine = Engine.from_pretrained(target, draft=folder)
    assert weights_of(engine).proposer.lm_head.weight.shape[1] < tiny.VOCAB
    engine.update_weights(newer)
    assert_same_weights(engine, Engine.from_pretrained(newer, draft=folder))


def test_rows_follow_only_while_they_are_not_the_drafters_own(target, newer, taker, head):
    engine = Engine.from_pretrained(target, draft=taker)
    at_start = jax.device_get(weights_of(engine).proposer)
    trained = jax.device_get(weights_of(Engine.from_pretrained(target, draft=head)).proposer)
    for draft, like in [(head, head), (taker, taker), (trained, head), (at_start, taker)]:
        engine.update_weights(target, draft=draft)
        engine.update_weights(newer)
        assert_same_weights(engine, Engine.from_pretrained(newer, draft=like))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_beside_your_own_model_follows_it(target, newer, taker, is_tied):
    def engine_for(folder):
        model = load_pretrained(folder, None, None, "float32").model
        model = dataclasses.replace(model, params=jax.device_get(model.params))
        lm_head = None if is_tied else model.params.lm_head.weight
        head = EagleSpeculator.from_pretrained(
            taker, embedding=model.params.embedding, lm_head=lm_head, num_target_layers=2
        )
        return Engine(model, proposer=head)

    engine, expected = engine_for(target), engine_for(newer)
    engine.update_weights(weights_of(expected).target)
    assert_same_weights(engine, expected)


@pytest.mark.parametrize("kind", ["mimo", "deepseek"])
def test_a_dictionary_brings_its_mtp_layer(tmp_path, kind):
    config, old = mtp_model(kind)
    new = {name: 2 * tensor for name, tensor in old.items()}
    without_layer = {name: new[name] for name in tiny.model_tensors(config, 0)}

    def engine_for(name, tensors):
        return Engine.from_pretrained(tiny.save(tmp_path / name, config, tensors), draft="mtp")

    engine = engine_for("old", old)
    engine.update_weights(without_layer)
    assert_same_weights(engine, engine_for("mixed", old | without_layer))
    engine.update_weights(new)
    assert_same_weights(engine, engine_for("new", new))
    lost = max(new.keys() - without_layer.keys())
    with pytest.raises(ValueError, match=f"has no tensor {lost}"):
        engine.update_weights(tiny.without(old, lost))
    assert_same_weights(engine, engine_for("new", new))
