"""The two kinds of proposer: with a KV cache, and without."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.drafts import Drafts, DraftSampler

SCOPE_WORDS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetStep:
    """The target pass that has just been verified: a decode step, or one chunk of a prompt."""

    batch: PagedBatch  # rejected drafts included
    input_ids: jax.Array  # i32[B, Q]
    last_hidden: jax.Array  # [B, Q, H], after the final norm
    aux_hidden: tuple[jax.Array, ...] = ()  # [B, Q, H] each: the proposer's `aux_layers`
    num_sampled: jax.Array  # i32[B], from `verify`; 0 while the prompt goes on
    num_rejected: jax.Array  # i32[B], from `verify`
    last_sampled: jax.Array  # i32[B]; read where `num_sampled` is not 0
    next_prefill_tokens: jax.Array  # i32[B]: the first token of the next chunk; read elsewhere
    max_drafts: jax.Array | None = None  # i32[B]: the most that each request can use
    token_ids: jax.Array | None = None  # i32[B, L]: each whole sequence, for a proposer without a cache
    # u32[B, SCOPE_WORDS], random. What a proposer keeps of one request may serve only those with the same
    # words, and a row of zeros shares with none. None means that all requests have one owner.
    scopes: jax.Array | None = None
    is_prefill: bool = False
    block_size: int
    max_model_len: int

    @property
    def last_row(self) -> jax.Array:  # i32[B]
        """The index in `input_ids` of the last token that stands."""
        return (self.batch.num_tokens - self.num_rejected - 1).clip(0)  # as tensors can too

    @property
    def next_position(self) -> jax.Array:  # i32[B]
        """The index in its sequence of the token that follows it. Drafts come after that one."""
        return self.batch.positions[:, 0] + self.last_row + 1

    @property
    def next_ids(self) -> jax.Array:  # i32[B, Q]
        """The token that follows each input, as far as `last_row`."""
        following = jnp.where(self.num_sampled > 0, self.last_sampled, self.next_prefill_tokens)
        is_last = jnp.arange(self.input_ids.shape[1]) == self.last_row[:, None]
        return jnp.where(is_last, following[:, None], jnp.roll(self.input_ids, -1, axis=1))

    @property
    def room_for_drafts(self) -> jax.Array:  # i32[B]
        room = jnp.clip(self.max_model_len - 1 - self.next_position, 0, self.max_drafts)
        return jnp.where(self.num_sampled > 0, room, 0)


class Proposer(abc.ABC):
    """A proposer with a KV cache. It runs inside the fused step, after every target pass.

    Its cache has as many blocks as the target's, and uses the same block tables. One that keeps anything else
    from one request for another must honour `TargetStep.scopes`.

    Attributes:
        params: a pytree of weights. It is passed back to `propose`, so that it is not compiled in.
        reads_hidden_states: whether it reads `TargetStep.last_hidden`, which a host may otherwise leave out.
        aux_layers: the target's layers whose inputs it reads, as `TargetStep.aux_hidden`.
        max_speculative_tokens: the most drafts that it can give in a step, if there is such a limit.
        supports_prefix_caching: whether requests may share its blocks, so that a first chunk may start past
            position 0. A block's entries must depend only on the tokens up to the one after it, and `propose`
            must never write before the step's first position.
        target_copies: those of `params` that were made from the target's, and so follow a weight update.
    """

    params: Any = ()
    reads_hidden_states: bool = False
    aux_layers: tuple[int, ...] = ()
    max_speculative_tokens: int | None = None
    supports_prefix_caching: bool = False
    target_copies: tuple[TargetCopy, ...] = ()

    @abc.abstractmethod
    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        """Returns a pytree of `jax.ShapeDtypeStruct`. The cache starts as zeros."""

    @abc.abstractmethod
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        """Returns the drafts that follow `step.next_position`, and the cache.

        Where K changes from step to step it may be 0, and the cache must still take in `step`.
        """


class CachelessProposer(Proposer):
    """A proposer that guesses from the tokens alone."""

    supports_prefix_caching = True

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

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        if step.token_ids is None:
            raise ValueError(f"{type(self).__name__} needs TargetStep.token_ids.")
        if sampler.num_speculative_tokens == 0:
            return Drafts(jnp.zeros((len(step.token_ids), 0), jnp.int32)), cache
        return Drafts(
            self.guess(step.token_ids, step.next_position + 1, sampler.num_speculative_tokens)
        ), cache


def check_aux_hidden(reader: str, aux_layers: tuple[int, ...], aux_hidden: Sequence[jax.Array]) -> None:
    if len(aux_hidden) != len(aux_layers):
        raise ValueError(
            f"The {reader} reads the target's layers {aux_layers}, but got {len(aux_hidden)} states."
        )
