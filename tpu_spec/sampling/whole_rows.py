"""What the ratio tests ask of a row, so that they work on whole rows and on sharded ones alike."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampling import kept_set
from tpu_spec.sampling.row_blocks import row_sums


class RowOperations(Protocol):
    """Values are f32[R, columns at hand], and a reduction gives [R] for the whole vocabulary."""

    @property
    def vocab_size(self) -> int: ...

    def without_padding(self, logits: jax.Array) -> jax.Array: ...

    def kept_scores(self, logits: jax.Array, params: DrawParams) -> jax.Array: ...

    def max(self, values: jax.Array) -> jax.Array: ...

    def sum(self, values: jax.Array) -> jax.Array: ...

    def take(self, values: jax.Array, token_ids: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class WholeRows:
    vocab_size: int

    def without_padding(self, logits: jax.Array) -> jax.Array:
        return logits[:, : self.vocab_size].astype(jnp.float32)

    def kept_scores(self, logits: jax.Array, params: DrawParams) -> jax.Array:
        return kept_set.kept_scores(logits, params)

    def max(self, values: jax.Array) -> jax.Array:
        return values.max(axis=1)

    def sum(self, values: jax.Array) -> jax.Array:
        return row_sums(values)

    def take(self, values: jax.Array, token_ids: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, token_ids[:, None], axis=1, mode="clip")[:, 0]
