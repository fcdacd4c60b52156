"""Suffix lookup, after SuffixDecoding (Oliaro et al. 2024), at fixed shapes and without a tree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.metadata.params import parse_integer
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.interface import Proposer, TargetStep
from tpu_spec.proposers.lookup import suffix_store
from tpu_spec.proposers.lookup.ngram import longest_match


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuffixProposer(Proposer):
    """Copies what followed the longest match of the sequence's end, in itself or in earlier outputs.

    Attributes:
        store_tokens: about how many tokens of earlier outputs are kept, at 40 bytes each. 0 turns the store
            off. A request reads only the outputs of its own scope. The store serves "coupled" only: under the
            other methods a repeated seed would be drafted what its own noise produced, which is a bias.
        sure_match: beside another drafter, the lookup drafts where its match has at least this many tokens.
    """

    supports_prefix_caching = True

    store_tokens: int = 1 << 20
    sure_match: int = 5

    def __post_init__(self) -> None:
        limits = {"store_tokens": (0, 1 << 27), "sure_match": (1, suffix_store.MAX_CONTEXT)}
        for name, (low, high) in limits.items():
            object.__setattr__(self, name, parse_integer(name, getattr(self, name), low=low, high=high))

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return suffix_store.store_shape(self.store_tokens) if self.store_tokens else ()

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        token_ids, _, cache = self.look_up(cache, step, sampler)
        return Drafts(token_ids), cache

    def look_up(
        self, store: Any, step: TargetStep, sampler: DraftSampler
    ) -> tuple[jax.Array, jax.Array, Any]:
        """Returns the drafts, i32[B, K], where they are sure, bool[B], and the updated store."""
        if step.token_ids is None:
            raise ValueError("Suffix lookup needs TargetStep.token_ids.")
        lengths, num_drafts = step.next_position + 1, sampler.num_speculative_tokens
        uses_store = self.store_tokens > 0 and sampler.method == "coupled"
        if uses_store:
            max_new = 1 if step.is_prefill else step.input_ids.shape[1]
            store = suffix_store.remember(
                store, step.token_ids, lengths, step.num_sampled, max_new, step.scopes
            )
        if num_drafts == 0:
            return jnp.zeros((len(lengths), 0), jnp.int32), jnp.zeros(len(lengths), bool), store
        length, drafts = longest_match(step.token_ids, lengths, suffix_store.MAX_CONTEXT, num_drafts)
        if uses_store:
            if sampler.meta.vocab_size is None:
                raise ValueError("The store of earlier outputs needs metadata that was given its vocab_size.")
            stored = suffix_store.recall(
                store, step.token_ids, lengths, num_drafts, sampler.meta.vocab_size, step.scopes
            )
            drafts = jnp.where((stored.length > length)[:, None], stored.continuation, drafts)
            length = jnp.maximum(length, stored.length)
        has_room = jnp.arange(num_drafts)[None] < step.room_for_drafts[:, None]
        return jnp.where(has_room, drafts, -1), length >= self.sure_match, store
