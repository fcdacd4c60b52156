"""Sleeping, and weights that come as a stream or in parts. No test here compiles an engine."""

import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engine import tiny
from tests.engine.test_drafters_follow import assert_same_weights, weights_of
from tests.engine.test_drafts import mtp_model
from tpu_spec import Engine
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime.loading import load_pretrained

Q, V = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "qv")


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def taker(tmp_path_factory):
    """A head that shares the target's embedding, and copies rows of its LM head."""
    config, tensors = tiny.eagle3_head()
    tensors = tiny.without(tensors, "lm_head.weight", "embed_tokens.weight")
    return tiny.save(tmp_path_factory.mktemp("taker"), config, tensors)


@pytest.mark.parametrize("weights", ["offload", "discard"])
def test_sleep_frees_the_weights_and_the_drafter_still_follows(target, newer, taker, weights):
    expected, before = Engine.from_pretrained(newer, draft=taker), device_bytes()
    engine = Engine.from_pretrained(target, draft=taker)
    loaded, at_start = device_bytes() - before, jax.tree.map(np.array, weights_of(engine).proposer)
    with record_compiles() as compiles:
        engine.sleep(weights=weights)
        assert device_bytes() - before < loaded / 100
        if weights == "discard":
            with pytest.raises(ValueError, match=r"discarded weights\.embedding"):
                engine.wake_up()
            engine.update_weights(target)
        engine.wake_up()
        engine.update_weights(draft=at_start)
        engine.sleep(weights=weights)
        engine.update_weights(newer)
        engine.wake_up()
    assert (compiles, engine.is_sleeping) == ([], False)
    assert_same_weights(engine, expected)


def test_after_a_discard_a_stream_never_needs_a_second_copy(target, newer):
    expected, before = Engine.from_pretrained(newer), device_bytes()
    engine, held = Engine.from_pretrained(target), []
    one_copy, buffer = device_bytes() - before, np.zeros(tiny.VOCAB * tiny.WIDTH, np.float32)

    def through_one_buffer():
        for name, tensor in tensors_of(newer).items():
            held.append(sum(array.nbytes for array in jax.live_arrays()) - before)
            buffer[: tensor.size] = tensor.ravel()
            yield name, buffer[: tensor.size].reshape(tensor.shape)

    engine.sleep(weights="discard")
    engine.update_weights(through_one_buffer())
    engine.wake_up()
    assert (held[0], held[-1] > one_copy / 2, max(held) <= one_copy) == (0, True, True)
    assert_same_weights(engine, expected)


@pytest.mark.parametrize("weights", [None, "offload"])
def test_a_part_replaces_only_its_own_columns(tmp_path, target, newer, weights):
    part = {name: tensors_of(newer)[name] for name in (Q, V, "model.norm.weight")}
    expected = Engine.from_pretrained(tiny.save(tmp_path, tiny.CONFIG, tensors_of(target) | part))
    engine = Engine.from_pretrained(target)
    if weights:
        engine.sleep(weights=weights)
    with record_compiles() as compiles:
        engine.update_weights(part, partial=True)
        engine.wake_up()
    assert compiles == []
    assert_same_weights(engine, expected)


@pytest.mark.parametrize("kind", ["tied", "mtp"])
def test_after_a_discard_the_tensors_may_come_one_call_each(tmp_path, kind):
    tied = tiny.CONFIG | {"tie_word_embeddings": True, "model_type": "qwen2"}
    config, old = mtp_model("mimo") if kind == "mtp" else (tied, tiny.model_tensors(tied, 0))
    new = {name: 2 * old[name] for name in tiny.model_tensors(config, 0)}
    engine, expected = (
        Engine.from_pretrained(tiny.save(tmp_path / name, config, x), draft="mtp" if kind == "mtp" else None)
        for name, x in {"old": old, "new": old | new}.items()
    )
    engine.sleep(weights="discard")
    for pair in new.items():
        with pytest.raises(ValueError, match="discarded"):
            engine.wake_up()
        engine.update_weights([pair], partial=True)
    engine.wake_up()
    assert_same_weights(engine, expected)


def test_your_own_model_takes_dotted_paths_or_part_of_a_pytree_and_keeps_its_arrays(target):
    model = load_pretrained(target, None, None, "float32").model
    engine, ones = Engine(model), np.ones(tiny.WIDTH, np.float32)
    engine.update_weights(iter([("blocks.1.mlp_norm", ones)]), partial=True)
    nothing = jax.tree.map(lambda _: None, model.params)
    engine.update_weights(nothing._replace(final_norm=2 * ones), partial=True)
    blocks = model.params.blocks[0], model.params.blocks[1]._replace(mlp_norm=ones)
    changed = model.params._replace(blocks=blocks, final_norm=2 * ones)
    assert_same_weights(engine, Engine(dataclasses.replace(model, params=changed)))
    engine.sleep(weights="discard")
    assert not any(array.is_deleted() for array in jax.tree.leaves(model.params))
    embedding = weakref.ref(model.params.embedding)
    del model, changed
    gc.collect()
    assert embedding() is None


@pytest.mark.parametrize("has_lookup", [False, True])
def test_a_head_that_you_loaded_does_not_keep_the_targets_first_weights_alive(
    target, newer, taker, has_lookup
):
    model, head, *_ = load_pretrained(target, ["suffix", taker] if has_lookup else taker, None, "float32")
    engine, embedding = Engine(model, proposer=head), weakref.ref(model.params.embedding)
    engine.update_weights(load_pretrained(newer, None, None, "float32").model.params)
    engine.update_weights(draft=head.params)  # which still holds the first embedding
    del model, head
    gc.collect()
    assert embedding() is None


def test_a_bad_stream_is_refused_by_name_and_changes_nothing(target, newer):
    engine, tensors = Engine.from_pretrained(target), tensors_of(newer)
    pairs, before = [*tensors.items()], [*engine._runner.weights]
    for weights, partial, named in [
        (iter(tiny.without(tensors, Q).items()), False, f"no tensor {Q}"),
        ([*pairs, pairs[0]], False, "twice"),
        ([*pairs, ("model.layers.7.mlp.up_proj.weight", tensors[Q])], False, r"layers\.7"),
        ([(V, tensors[Q])], True, f"{V} has shape"),
        (iter(tensors.values()), False, "pairs of a name and a tensor"),
        (iter([]), True, "empty"),
        (newer, True, "partial=True"),
        (tensors, "yes", "partial"),
    ]:
        with pytest.raises(ValueError, match=named):
            engine.update_weights(weights, partial=partial)
    with pytest.raises(ValueError, match="weights"):
        engine.sleep(weights="all")
    assert all(now is was for now, was in zip(engine._runner.weights, before, strict=True))
    assert (engine.weights_version, engine.is_sleeping) == (0, False)
