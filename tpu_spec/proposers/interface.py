"""The two kinds of proposer: with a KV cache, and without."""

import abc
import dataclasses
from typing import Any

import jax

from tpu_spec.models.interface import ModelOutput, PagedBatch
from tpu_spec.proposers.drafts import Drafts, DraftSampler


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetStep:
    """The target pass that has just been verified: a decode step, or one chunk of a prompt."""

    batch: PagedBatch  # rejected drafts included
    output: ModelOutput
    token_ids: jax.Array  # i32[B, max_model_len]: each sequence so far
    # The index of the token that follows those whose target states stand: the last one sampled, or within
    # a prompt the first of the next chunk.
    next_position: jax.Array  # i32[B]
    num_sampled: jax.Array  # i32[B]
    num_rejected: jax.Array  # i32[B]
    num_drafts: jax.Array  # i32[B]: the most that each request can use; 0 in prefill and when finished
    is_prefill: bool
    block_size: int


class Proposer(abc.ABC):
    """A proposer with a KV cache. It runs inside the fused step, after every target pass.

    Its cache has as many blocks as the target's, and uses the same block tables.

    Attributes:
        params: a pytree of weights. It is passed back to `propose`, so that it is not compiled in.
    """

    params: Any = ()

    @abc.abstractmethod
    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        """Returns a pytree of `jax.ShapeDtypeStruct`. The cache starts as zeros."""

    @abc.abstractmethod
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        """Returns the drafts that follow `step.next_position`, and the cache."""


class CachelessProposer(Proposer):
    """A proposer that guesses from the tokens alone."""

    @abc.abstractmethod
    def guess(
        self,
        token_ids: jax.Array,  # i32[B, max_model_len]
        lengths: jax.Array,  # i32[B]
        num_speculative_tokens: int,
    ) -> jax.Array:  # i32[B, K]; -1 is "no draft"
        """Returns each sequence's likely continuation."""

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return ()

    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        return Drafts(
            self.guess(step.token_ids, step.next_position + 1, sampler.num_speculative_tokens)
        ), cache
