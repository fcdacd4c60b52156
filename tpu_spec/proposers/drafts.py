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


_Carry = tuple[Drafts, TPUSupportedSamplingMetadata, jax.Array, State]  # with the latest logits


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

        def feed(index: jax.Array, carry: _Carry[State]) -> _Carry[State]:
            drafts, meta, _, state = carry
            fed = jnp.where(index < num_drafts, drafts.token_ids[:, index - 1], -1)
            return drafts, meta.advance(fed), *extend(state, fed, index - 1)

        def draw(index: jax.Array, carry: _Carry[State]) -> _Carry[State]:
            drafts, meta, logits, state = carry
            return self._draw_after(meta, logits, drafts, index, num_drafts), meta, logits, state

        def feed_unless_first(index: jax.Array, carry: _Carry[State]) -> _Carry[State]:
            # A loop of at most one trip, because XLA copies a cache that passes through a conditional.
            return lax.fori_loop(0, jnp.minimum(index, 1), lambda _, old: feed(index, old), carry)

        carry, end = (drafts, self.meta, logits, state), num_drafts.max()
        if width == 1:
            carry = lax.fori_loop(0, end, draw, carry)
        elif _peels_first_draw():
            carry = lax.fori_loop(1, end, lambda i, x: draw(i, feed(i, x)), draw(jnp.int32(0), carry))
        else:
            carry = lax.fori_loop(0, end, lambda i, x: draw(i, feed_unless_first(i, x)), carry)
        return carry[0], carry[3]

    def draw(self, logits: jax.Array, drafts: Drafts, index: jax.Array, num_drafts: jax.Array) -> Drafts:
        """Adds draft `index` from logits [B, any], for the requests that want it and have those before."""
        return self._draw_after(self.meta.advance(drafts.token_ids), logits, drafts, index, num_drafts)

    def _draw_after(
        self,
        meta: TPUSupportedSamplingMetadata,  # with the drafts so far
        logits: jax.Array,
        drafts: Drafts,
        index: jax.Array,
        num_drafts: jax.Array,
    ) -> Drafts:
        # `block` sees drafts past the point where it stops, so no later round may draw them again.
        stream = self.positions if self.method == "block" else jnp.zeros_like(self.positions)
        token_ids, drawn_from = draw_draft(
            fit_vocabulary(logits, meta),
            meta,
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


def _peels_first_draw() -> bool:
    """A GPU pays a draw's time for an inner loop. Elsewhere a second copy of the draw is slow to compile."""
    return jax.default_backend() == "gpu"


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
