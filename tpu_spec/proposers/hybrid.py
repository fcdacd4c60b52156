"""Suffix lookup where it is sure, and a head or a model elsewhere."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.interface import Proposer, TargetStep
from tpu_spec.proposers.lookup.suffix import SuffixProposer


class HybridProposer(Proposer):
    """Chooses the source of the drafts for each request and step.

    The choice rests on the tokens so far and on nothing that `drafter` draws, as the ratio test requires.
    """

    def __init__(self, lookup: SuffixProposer, drafter: Proposer) -> None:
        self.params, self.aux_layers = drafter.params, drafter.aux_layers
        self.supports_prefix_caching = drafter.supports_prefix_caching
        self.target_copies, self.reads_hidden_states = drafter.target_copies, drafter.reads_hidden_states
        self._lookup, self._drafter = lookup, drafter

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return tuple(part.cache_shape(num_blocks, block_size) for part in (self._lookup, self._drafter))

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        looked_up, is_sure, store = self._lookup.look_up(cache[0], step, sampler)
        # The drafter sees every row, which keeps its cache right. It draws only for those that need it.
        rest = dataclasses.replace(step, max_drafts=jnp.where(is_sure, 0, step.room_for_drafts))
        drafts, drafter_cache = self._drafter.propose(params, cache[1], rest, sampler)
        logits = drafts.logits
        if logits is not None and logits.size:  # a draft that was looked up is one-hot
            is_draft = jnp.arange(logits.shape[2])[None, None] == jnp.maximum(looked_up, 0)[:, :, None]
            one_hot = jnp.where(is_draft, 0, -jnp.inf).astype(logits.dtype)
            logits = jnp.where(is_sure[:, None, None], one_hot, logits)
        token_ids = jnp.where(is_sure[:, None], looked_up, drafts.token_ids)
        return Drafts(token_ids, logits), (store, drafter_cache)
