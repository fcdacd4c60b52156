"""Draws drafts the way that the verification method needs them drawn."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampler.api import draw_draft

State = TypeVar("State")


class Drafts(NamedTuple):
    token_ids: jax.Array  # i32[B, K]; a request's drafts end at its first -1
    logits: jax.Array | None = None  # f32[B, K, V]: `verify`'s `draft_logits`


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftSampler:
    """Draws with each request's own parameters, and with the target's noise for the position."""

    meta: TPUSupportedSamplingMetadata  # with every token before the first draft
    positions: jax.Array  # i32[B]: the first draft's index in its sequence
    num_speculative_tokens: int
    method: str = "coupled"
    implementation: str | None = None
    mesh: jax.sharding.Mesh | None = None  # that the logits are on

    def no_drafts(self, vocab_size: int) -> Drafts:
        """Returns what `roll_out` does when no request has room for a draft."""
        shape = (len(self.positions), self.num_speculative_tokens)
        logits = None if self.method == "coupled" else jnp.zeros((*shape, vocab_size), jnp.float32)
        return Drafts(jnp.full(shape, -1, jnp.int32), logits)

    def roll_out(
        self,
        logits: jax.Array,  # [B, V], for the first draft
        state: State,
        extend: Callable[[State, jax.Array, jax.Array], tuple[jax.Array, State]],
        num_drafts: jax.Array,  # i32[B]; more than K counts as K
    ) -> tuple[Drafts, State]:
        """Draws drafts one after another, in one compiled loop.

        `extend(state, token_ids [B], i)` feeds draft i to the drafter and returns the next logits and state.
        A token id of -1 marks a request that needs no further draft. The last draft is never fed.
        """
        width, drafts = self.num_speculative_tokens, self.no_drafts(self.meta.vocab_size or logits.shape[1])
        num_drafts = jnp.minimum(num_drafts, width)
        if width == 0:
            return drafts, state

        def add_draft(
            index: jax.Array, carry: tuple[Drafts, jax.Array, State]
        ) -> tuple[Drafts, jax.Array, State]:
            drafts, logits, state = carry
            drafts = self.draw(logits, drafts, index, num_drafts)
            if width == 1:
                return drafts, logits, state
            fed = jnp.where(index + 1 < num_drafts, drafts.token_ids[:, index], -1)
            # A loop of at most one trip, because XLA copies a cache that passes through a conditional.
            trips = jnp.any(fed >= 0).astype(jnp.int32)
            logits, state = lax.fori_loop(
                0, trips, lambda _, old: extend(old[1], fed, index), (logits, state)
            )
            return drafts, logits, state

        drafts, _, state = lax.fori_loop(0, num_drafts.max(), add_draft, (drafts, logits, state))
        return drafts, state

    def draw(self, logits: jax.Array, drafts: Drafts, index: jax.Array, num_drafts: jax.Array) -> Drafts:
        """Adds draft `index` from logits [B, any], for the requests that want it and have those before."""
        # `block` sees drafts past the point where it stops, so no later round may draw them again.
        stream = self.positions if self.method == "block" else jnp.zeros_like(self.positions)
        token_ids, drawn_from = draw_draft(
            fit_vocabulary(logits, self.meta),
            self.meta.advance(drafts.token_ids),
            self.positions + index,
            stream,
            keeps_logits=drafts.logits is not None,
            implementation=self.implementation,
            mesh=self.mesh,
        )
        if drafts.logits is not None:
            drafts = drafts._replace(logits=drafts.logits.at[:, index].set(drawn_from))
        is_wanted = (index < num_drafts) & ((index == 0) | (drafts.token_ids[:, index - 1] >= 0))
        token_ids = jnp.where(is_wanted, token_ids, -1)
        return drafts._replace(token_ids=drafts.token_ids.at[:, index].set(token_ids))


def fit_vocabulary(logits: jax.Array, meta: TPUSupportedSamplingMetadata) -> jax.Array:  # [B, any] -> [B, V]
    """Models that share a tokenizer may pad their vocabularies differently."""
    vocab_size = meta.vocab_size or logits.shape[1]
    missing = max(vocab_size - logits.shape[1], 0)
    return jnp.pad(logits[:, :vocab_size], ((0, 0), (0, missing)), constant_values=-jnp.inf)


jax.tree_util.register_dataclass(
    DraftSampler,
    data_fields=["meta", "positions"],
    meta_fields=["num_speculative_tokens", "method", "implementation", "mesh"],
)
