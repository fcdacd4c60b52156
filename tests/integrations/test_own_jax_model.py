"""`dense_cache_model`, on Flax NNX models."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from tests.integrations.own_process import run_tests
from tpu_spec import Engine, SamplingParams, sample
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.models import dense_cache_model
from tpu_spec.proposers import NgramProposer

nnx = pytest.importorskip("flax.nnx")
flax_models = pytest.importorskip("tests.integrations.flax_models")
VOCAB, CONTEXT = flax_models.VOCAB, flax_models.CONTEXT

PROMPTS = [[5], [7, 8, 9] * 7, list(range(20, 31))]
PARAMS = [
    SamplingParams(seed=1, max_tokens=20),
    SamplingParams(seed=2, allowed_token_ids=[7, 8, 9]),  # to the end of the context
    SamplingParams(temperature=0, max_tokens=20),
]
SIZES = {"max_num_seqs": 2, "min_batch_bucket": 2, "max_model_len": CONTEXT, "prefill_chunk_size": 8}


def assert_plain_sampling(outputs, module, params=PARAMS):
    """Each token is the draw from the logits that the model gives the whole text, without a cache."""
    texts = [output.prompt_token_ids + output.token_ids for output in outputs]
    logits = np.asarray(nnx.jit(type(module).score)(module, np.array([np.resize(x, CONTEXT) for x in texts])))
    for output, request, rows in zip(outputs, params, logits, strict=True):
        meta = Metadata.from_params([request] * CONTEXT, CONTEXT, VOCAB)
        drawn = sample(rows, meta, np.arange(CONTEXT) + 1).token_ids.tolist()
        count = request.max_tokens or CONTEXT - len(output.prompt_token_ids)
        assert output.token_ids == drawn[len(output.prompt_token_ids) - 1 :][:count]


@pytest.mark.slow
def test_a_cache_with_one_write_index_serves_rows_at_different_positions_through_preemption():
    module = flax_models.GemmaLike(nnx.Rngs(0))
    model = flax_models.as_model(module)
    engine = Engine(model, proposer=NgramProposer(), block_size=4, num_blocks=13, num_steps=1, **SIZES)
    outputs = engine.generate(PROMPTS, PARAMS)
    assert_plain_sampling(outputs, module)
    assert engine.stats().num_preemptions > 0
    assert 0 < sum(outputs[1].accepted_by_position) < sum(outputs[1].drafted_by_position)


@pytest.mark.slow
def test_flax_attention_decodes_token_by_token_in_its_own_cache():
    module = flax_models.WithFlaxAttention(nnx.Rngs(0))

    def split(batch_size, length):
        module = nnx.eval_shape(lambda: flax_models.WithFlaxAttention(nnx.Rngs(0)))
        module.attention.init_cache((batch_size, length, flax_models.WIDTH))
        return nnx.split(module, nnx.Cache, ...)[:2]

    def forward(params, token_ids, positions, cache, mask):
        merged = nnx.merge(split(1, 1)[0], params, cache, copy=True)
        return merged(token_ids, decode=True), nnx.state(merged, nnx.Cache)

    sizes = {"vocab_size": VOCAB, "context_length": CONTEXT}
    model = dense_cache_model(
        nnx.state(module), forward, lambda *x: split(*x)[1], token_by_token=True, **sizes
    )
    assert_plain_sampling(Engine(model, **SIZES).generate(PROMPTS, PARAMS), module)


@pytest.mark.parametrize(
    ("init_cache", "named"),
    [
        (lambda b, n: {"ring": jnp.zeros((b, min(n, 8), 4))}, r"cache\['ring'\]"),
        (lambda b, n: [jnp.zeros((b, n, 4)), jnp.zeros((b, 4))], r"cache\[1\]"),
        (lambda b, n: {}, "no array"),
    ],
)
def test_a_cache_that_cannot_drop_a_draft_is_refused(init_cache, named):
    with pytest.raises(ValueError, match=named):
        dense_cache_model((), None, init_cache, vocab_size=VOCAB, context_length=CONTEXT)


@pytest.mark.slow
def test_on_the_callers_mesh(request):
    run_tests("on_own_mesh.py", request, num_devices=4)


@pytest.mark.slow
def test_the_example_speculates():
    outputs = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_jax_model.py"))["outputs"]
    assert all(output.num_target_steps < len(output.token_ids) == 40 for output in outputs)
