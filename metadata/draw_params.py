"""The contract between `sample` and a back end: what a draw takes, and what it gives."""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.layout import Settings
from tpu_spec.metadata.params import FLOAT32_TINY

# A mass that equals top_p as written (0.3 of ten equal tokens) must not count as below it just because
# float32 rounded top_p up. Two units in the last place cover that and the product's own rounding.
TOP_P_ROUNDING = 1 - 2.0**-22
# Up to here float32 holds logit / T to 1e-4. Beyond it, `processed_logits` subtracts the row's maximum first.
LARGEST_UNSHIFTED = 2.0**10


class Status(enum.IntEnum):
    """Why a row gave no token."""

    OK = 0
    NAN_LOGITS = 1
    NO_TOKEN_LEFT = 2  # every logit is -inf or masked
    HISTORY_FULL = 3  # a penalised request outgrew `Capacities.max_distinct_output_tokens`
    TOO_MANY_ROWS = 4  # `cu_num_logits` gives the request more than K + 1 rows, or rows that do not exist
    SAMPLING_MASK_FULL = 5  # the kept set is larger than `Capacities.max_sampling_mask`


class DrawParams(NamedTuple):
    """One draw per row, all [R].

    A back end is a function `(logits [R, >=V], DrawParams, vocab_size) -> i32[R]`. Each result is a token
    id, or minus a `Status`. With `score = (logit - row max) * scale` and `mass = exp(score)`, it keeps the
    tokens whose score is at least `min_score`, of those the first `top_k`, and of those the ones with less
    than `top_p` of their total mass ranked before them. The best token is always kept.
    """

    scale: jax.Array  # f32: 1 / temperature, or 0 for greedy
    min_score: jax.Array  # f32: log(min_p)
    top_p: jax.Array  # f32: 1 is off
    top_k: jax.Array  # i32: 0 is off, and otherwise it is below V
    key_left: jax.Array  # u32, with `key_right` the row's noise key
    key_right: jax.Array  # u32

    @classmethod
    def of(cls, settings: Settings, key: tuple[jax.Array, jax.Array], vocab_size: int) -> Self:
        is_random = settings.temperature > 0
        return cls(
            scale=jnp.where(is_random, jnp.maximum(1 / settings.temperature, FLOAT32_TINY), 0.0),
            min_score=jnp.minimum(jnp.log(settings.min_p), 0.0),
            top_p=jnp.where(is_random & (settings.top_p < 1), settings.top_p * TOP_P_ROUNDING, 1.0),
            top_k=jnp.where(is_random & (settings.top_k < vocab_size), jnp.maximum(settings.top_k, 0), 0),
            key_left=key[0],
            key_right=key[1],
        )

    def unfiltered(self) -> Self:
        """Returns a draw from the softmax of the logits as they are, with the same noise."""
        return self._replace(
            scale=jnp.ones_like(self.scale),
            min_score=jnp.full_like(self.min_score, -jnp.inf),
            top_p=jnp.ones_like(self.top_p),
            top_k=jnp.zeros_like(self.top_k),
        )

    def table(self) -> jax.Array:  # i32[R, 6]
        """Returns the fields' bits as the columns of one array, for a kernel."""
        return jnp.stack([lax.bitcast_convert_type(field, jnp.int32) for field in self], axis=1)
