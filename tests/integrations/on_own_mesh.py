"""A Flax NNX model on the caller's 2 x 2 mesh. test_own_jax_model.py runs this on four CPU devices."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from tests.engine import tiny
from tests.integrations import flax_models
from tests.integrations.drafting import FEW_TOKENS, proposal_inputs, write_head
from tests.integrations.test_own_jax_model import PROMPTS, SIZES, assert_plain_sampling
from tpu_spec import EagleSpeculator, Engine, SamplingParams, processed_logits, recompile_guard
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.proposers import SuffixProposer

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


@pytest.mark.parametrize("compared", [[9], pytest.param(range(10), marks=pytest.mark.exhaustive)])
def test_ten_rounds_of_rollouts_and_updates_compile_nothing_and_agree_with_the_trainer(compared):
    """A new engine must compile, so CI makes one only for the last round."""
    mesh, prompt, num_tokens = make_mesh(AxisType.Auto), PROMPTS[2], 6
    graph, weights = nnx.split(flax_models.GemmaLike(nnx.Rngs(0), mesh))
    fields = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}
    meta = Metadata.from_params([SamplingParams(**fields)] * 4 * num_tokens, 4 * num_tokens)

    def new_engine(weights):
        model = flax_models.as_model(nnx.merge(graph, weights), mesh)
        return Engine(model, proposer=SuffixProposer(), logprobs_mode="processed", block_size=4, **SIZES)

    @functools.partial(jax.jit, out_shardings=(jax.tree.map(lambda x: x.sharding, weights), None))
    def train(weights, texts, advantages):
        def loss(weights):
            logits = nnx.merge(graph, weights).score(texts)[:, -num_tokens - 1 : -1]
            kept = jax.nn.log_softmax(processed_logits(logits.reshape(4 * num_tokens, -1), meta))
            logprobs = kept[np.arange(len(kept)), texts[:, -num_tokens:].reshape(-1)].reshape(4, -1)
            return -(advantages[:, None] * logprobs).mean(), logprobs

        gradients, logprobs = jax.grad(loss, has_aux=True)(weights)
        return jax.tree.map(lambda x, slope: x - 0.3 * slope, weights, gradients), logprobs

    engine, texts_seen = new_engine(weights), set()
    engine.precompile()
    params = SamplingParams(**fields, n=4, seed=1, max_tokens=num_tokens, logprobs=0)
    for round_number in range(10):
        with recompile_guard():
            samples = engine.generate([prompt], params)[0].outputs
        texts = [sample.token_ids for sample in samples]
        if round_number in compared:
            assert texts == [x.token_ids for x in new_engine(weights).generate([prompt], params)[0].outputs]
        weights, logprobs = train(weights, np.array([prompt + x for x in texts]), np.float32([-1, -1, -1, 1]))
        np.testing.assert_allclose(logprobs, [[x.logprob for x in y.logprobs] for y in samples], atol=1e-4)
        with recompile_guard():
            engine.update_weights(weights)
        texts_seen.add(str(texts))
    assert len(texts_seen) > 5  # the seed is the same, so only the weights can have changed them
