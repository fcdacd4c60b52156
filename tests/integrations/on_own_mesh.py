"""A Flax NNX model on the caller's 2 x 2 mesh. test_own_jax_model.py runs this on four CPU devices."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from tests.engine import tiny
from tests.integrations import flax_models
from tests.integrations.drafting import FEW_TOKENS, proposal_inputs, write_head
from tests.integrations.test_own_jax_model import PROMPTS, SIZES, assert_plain_sampling
from tpu_spec import EagleSpeculator, Engine

KINDS = [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.exhaustive)]


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("fsdp", "tp"), (kind, kind))


def load_head(folder, module):
    shared = {"embedding": module.embedding[...], "lm_head": module.lm_head[...]}
    return EagleSpeculator.from_pretrained(folder, **shared, num_target_layers=2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_speculates_in_the_engine(kind, tmp_path):
    with jax.set_mesh(mesh := make_mesh(kind)):
        module = flax_models.GemmaLike(nnx.Rngs(0), mesh)
        model, head = flax_models.as_model(module, mesh), load_head(write_head(tmp_path), module)
        outputs = Engine(model, proposer=head, **SIZES).generate(PROMPTS, FEW_TOKENS[:3])
    assert model.cache_shape(1, 1)[0].sharding.spec == jax.P(None, None, None, "tp", None)
    assert_plain_sampling(outputs, flax_models.GemmaLike(nnx.Rngs(0)), FEW_TOKENS[:3])
    assert sum(output.accepted_by_position[0] for output in outputs) > 0


def test_a_head_proposes_in_the_callers_own_step_under_explicit_axes(tmp_path):
    def propose(head, place):
        def step(params, cache, arrays):
            return head.propose(params, cache, *proposal_inputs(*arrays))

        cache = jax.tree.map(lambda x: place(np.zeros(x.shape, x.dtype), jax.P()), head.cache_shape(2, 8))
        hidden = np.random.default_rng(0).normal(size=(2, 4, tiny.WIDTH)).astype(np.float32)
        arrays = place(np.arange(8).reshape(2, 4), jax.P("fsdp")), place(hidden, jax.P("fsdp", None, "tp"))
        drafts, new_cache = jax.jit(step)(head.params, cache, arrays)
        assert jax.tree.map(jax.typeof, new_cache) == jax.tree.map(
            jax.typeof, cache
        )  # so it can be a loop's state
        return drafts.token_ids.tolist()

    folder, mesh = write_head(tmp_path, draft_vocab=100), make_mesh(AxisType.Explicit)
    plain = load_head(folder, flax_models.GemmaLike(nnx.Rngs(0)))
    expected = propose(plain, lambda x, _: x)
    sharded = load_head(folder, flax_models.GemmaLike(nnx.Rngs(0), mesh))

    def place(values, spec):
        return jax.device_put(values, jax.NamedSharding(mesh, spec))

    assert propose(plain, place) == expected
    with jax.set_mesh(mesh):
        assert propose(sharded, place) == expected
