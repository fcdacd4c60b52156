"""What the public calls return. Callers read the fields by name, so a result can gain one."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logprobs:
    """Logprobs of drawn tokens. `...` is the shape of the token ids, and N is `Capacities.max_logprobs`.

    What a request did not ask for, or has no token for, holds a logprob of -inf, rank 0 and id -1.
    """

    sampled: jax.Array  # f32[...]
    rank: jax.Array  # i32[...]: how many tokens are at or above the chosen one
    top_token_ids: jax.Array  # i32[..., N]: best first, or the request's `logprob_token_ids` in their order
    top_logprobs: jax.Array  # f32[..., N]

    @classmethod
    def empty(cls, shape: tuple[int, ...], width: int) -> Self:
        return cls(
            sampled=jnp.full(shape, -jnp.inf, jnp.float32),
            rank=jnp.zeros(shape, jnp.int32),
            top_token_ids=jnp.full((*shape, width), -1, jnp.int32),
            top_logprobs=jnp.full((*shape, width), -jnp.inf, jnp.float32),
        )

    def only_where(self, is_wanted: jax.Array) -> Self:  # bool[...]
        """Empties the other entries."""
        masks = type(self)(is_wanted, is_wanted, is_wanted[..., None], is_wanted[..., None])
        return jax.tree.map(jnp.where, masks, self, self.empty(is_wanted.shape, self.top_logprobs.shape[-1]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampleOutput:
    token_ids: jax.Array  # i32[B]; -1 where the row failed
    status: jax.Array  # i32[B]: a `Status`, 0 for ok
    logprobs: Logprobs  # [B] and [B, N]
    # For `return_sampling_mask`, i32[B, C]: the ids of each token's kept set, ascending, then -1.
    sampling_mask: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class VerifyOutput:
    token_ids: jax.Array  # i32[B, K + 1], padded with -1
    logprobs: Logprobs  # [B, K + 1] and [B, K + 1, N]
    num_sampled: jax.Array  # i32[B]: the tokens emitted
    num_rejected: jax.Array  # i32[B]: real drafts + 1 - num_sampled; 0 for padding and in prefill
    status: jax.Array  # i32[B]: the `Status` of the last position reached
    sampling_mask: jax.Array | None = None  # i32[B, K + 1, C], as for `sample`

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], num_drafts: int, max_logprobs: int, mask_capacity: int | None = None
    ) -> Self:
        """Returns a result in which nothing is emitted, with `shape` in place of [B]."""
        slots, zeros = (*shape, num_drafts + 1), jnp.zeros(shape, jnp.int32)
        logprobs = Logprobs.empty(slots, max_logprobs)
        mask = empty_mask(slots, mask_capacity)
        return cls(jnp.full(slots, -1, jnp.int32), logprobs, zeros, zeros, zeros, mask)


def empty_mask(shape: tuple[int, ...], capacity: int | None) -> jax.Array | None:
    return None if capacity is None else jnp.full((*shape, capacity), -1, jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatheredDrafts:
    draft_token_ids: jax.Array  # i32[B, K]; -1 is "no draft"
    positions: jax.Array  # i32[B]: where each request's first token is drawn
    in_prefill: jax.Array  # bool[B]: the prompt goes on, so nothing is drawn


class Answer(NamedTuple):
    """What a back end returns. Callers never see it."""

    output: Any  # a `SampleOutput` or a `VerifyOutput`
    num_fallbacks: Any  # i32[B]: each request's rows that the TPU kernel left to XLA
    kept_logits: Any = None  # f32[B, V], for `Options.keeps_logits`
