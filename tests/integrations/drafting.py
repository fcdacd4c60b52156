"""A tiny head, and the arguments of one proposal."""

import dataclasses

import jax
import numpy as np

from tests.engine import tiny
from tpu_spec import EagleSpeculator, SamplingParams
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.models import PagedBatch
from tpu_spec.proposers import DraftSampler, TargetStep
from tpu_spec.torch import tensors

# With these, a random head that drafts the same three tokens is often right.
FEW_TOKENS = [SamplingParams(seed=seed, allowed_token_ids=[0, 100, 200], temperature=3) for seed in range(4)]


def write_head(folder, draft_vocab=3):
    """It shares the target's embedding and LM head."""
    config, weights = tiny.eagle3_head(draft_vocab=draft_vocab)
    return tiny.save(folder, config, tiny.without(weights, "embed_tokens.weight", "lm_head.weight"))


def proposal_inputs(input_ids, hidden):  # [2, 4], [2, 4, H]
    """Two prompts of four tokens have just given their first token, which is their last again."""
    positions, ones = np.tile(np.arange(4, dtype=np.int32), (2, 1)), np.ones(2, np.int32)
    blocks = np.arange(2, dtype=np.int32)[:, None]
    step = TargetStep(
        batch=PagedBatch(positions, 4 * ones, blocks, positions + 8 * blocks),
        input_ids=input_ids,
        last_hidden=hidden,
        aux_hidden=(hidden, 2 * hidden, hidden * hidden),
        num_sampled=ones,
        num_rejected=0 * ones,
        last_sampled=input_ids[:, 3],
        next_prefill_tokens=ones,
        token_ids=np.int32([[0, 1, 2, 3, 3, 0, 0, 0], [4, 5, 6, 7, 7, 0, 0, 0]]),
        is_prefill=True,
        block_size=8,
        max_model_len=8,
    )
    meta = Metadata.from_params([SamplingParams(seed=seed) for seed in range(2)], 2, tiny.VOCAB)
    return step, DraftSampler(meta=meta, positions=5 * ones, num_speculative_tokens=2)


def assert_a_head_proposes_as_in_jax(device, folder):
    """A hand-written torch loop loads a head against its own weights, and keeps everything on its device."""
    rng, folder = np.random.default_rng(0), write_head(folder, draft_vocab=100)
    embedding, lm_head = rng.normal(size=(2, tiny.VOCAB, tiny.WIDTH)).astype(np.float32)
    hidden = rng.normal(size=(2, 4, tiny.WIDTH)).astype(np.float32)

    def propose(place, lm_head):
        shared = {"embedding": place(embedding), "lm_head": place(lm_head)}
        head = EagleSpeculator.from_pretrained(folder, **shared, num_target_layers=2)
        step, sampler = proposal_inputs(np.arange(8, dtype=np.int32).reshape(2, 4), hidden)
        arrays = {name: x for name, x in vars(step).items() if not isinstance(x, int)}
        step = dataclasses.replace(step, **jax.tree.map(place, arrays))
        sampler = dataclasses.replace(sampler, positions=step.next_position + 1)
        cache = jax.tree.map(lambda x: place(np.zeros(x.shape, x.dtype)), head.cache_shape(2, 8))
        return jax.tree.leaves(head.propose(head.params, cache, step, sampler))

    expected = propose(jax.numpy.asarray, lm_head.T)
    assert expected[0].min() >= 0
    for tensor, array in zip(
        propose(lambda x: tensors.from_numpy(x, device), lm_head), expected, strict=True
    ):
        assert tensor.device == device
        np.testing.assert_allclose(tensors.to_numpy(tensor), array, atol=1e-5, strict=True)
