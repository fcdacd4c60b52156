"""A model, as the fused step sees it: pure functions, with opaque parameters and an opaque cache."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tpu_spec.torch import tensor_calls


class PagedBatch(NamedTuple):
    """Where one forward pass's tokens stand in their sequences and in the paged KV cache.

    Each of the B requests has room for Q consecutive tokens. Padding must not be written to the cache.
    """

    positions: jax.Array  # i32[B, Q]; 0 for padding
    num_tokens: jax.Array  # i32[B]: the rest of the row is padding. It may be 0.
    block_tables: jax.Array  # i32[B, P]: the cache block that holds each stretch of a sequence
    slot_mapping: jax.Array  # i32[B, Q]: block * block size + offset; -1 for padding

    @classmethod
    @tensor_calls.taking_tensors
    def of(
        cls, starts: jax.Array, num_tokens: jax.Array, block_tables: jax.Array, *, width: int, block_size: int
    ) -> Self:
        """Describes `num_tokens[b]` tokens from position `starts[b]` on, padded to `width`."""
        is_token = jnp.arange(width) < num_tokens[:, None]
        positions = jnp.where(is_token, starts[:, None] + jnp.arange(width), 0)
        blocks = jnp.take_along_axis(block_tables, positions // block_size, axis=1)
        slot_mapping = jnp.where(is_token, blocks * block_size + positions % block_size, -1)
        return cls(positions, num_tokens, block_tables, slot_mapping)

    @property
    def sequence_lengths(self) -> jax.Array:  # i32[B], with this pass's tokens; 0 for an idle row
        return self.positions[:, 0] + self.num_tokens


class ExtraInput(NamedTuple):
    """A per-token input that some requests bring with their prompt."""

    values: jax.Array  # [B, Q, ...]
    is_given: jax.Array  # bool[B]


class ModelOutput(NamedTuple):
    hidden: jax.Array  # [B, Q, H]: what `Model.logits` takes
    aux: tuple[jax.Array, ...] = ()  # [B, Q, H] each: inner states, for a proposer that reads them


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A causal language model.

    Attributes:
        params: a pytree, handed to `forward` and `logits`.
        forward: `(params, cache, token_ids [B, Q], batch, **extra_inputs) -> (ModelOutput, cache)`.
        logits: `(params, hidden [N, H]) -> [N, >=vocab_size]`.
        cache_shape: `(num_blocks, block_size)` to a pytree of `jax.ShapeDtypeStruct`. It starts as zeros.
        vocab_size: the number of token ids.
        context_length: the longest sequence.
        extra_inputs: one token's shape for each `ExtraInput` that `forward` gets during prefill.
        mesh: for a model on several chips, their mesh, with any axis names and kinds. By default that of
            `params`. The logits are split by vocabulary along all its axes. `params` and `cache_shape` carry
            their own shardings.
        supports_prefix_caching: whether requests may share KV blocks. Set it only if `forward` reaches the
            cache through `PagedBatch` alone, and a block depends on nothing but the tokens up to its end.
    """

    params: Any
    forward: Callable[..., tuple[ModelOutput, Any]]
    logits: Callable[[Any, jax.Array], jax.Array]
    cache_shape: Callable[[int, int], Any]
    vocab_size: int
    context_length: int
    extra_inputs: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)
    mesh: jax.sharding.Mesh | None = None
    supports_prefix_caching: bool = False
