"""Turns a serving engine's flat token rows into the dense drafts that `verify` takes."""

import functools

import jax
import jax.numpy as jnp

from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.core.results import GatheredDrafts
from tpu_spec.metadata.jax_arrays import as_integers
from tpu_spec.metadata.params import parse_integer


def gather_drafts(
    input_ids: jax.Array,  # i32[T]: the step's tokens, request after request
    positions: jax.Array,  # i32[T]: each token's index in its sequence
    logits_indices: jax.Array,  # i32[R]: the token that each row of logits was computed from
    cu_num_logits: jax.Array,  # i32[B + 1]: request b owns the rows from [b] up to [b + 1]
    prefill_lens: jax.Array,  # i32[B]
    *,
    num_speculative_tokens: int,
) -> GatheredDrafts:
    """Gathers each request's drafts and position, for `verify(..., cu_num_logits=...)`.

    A request's first row comes from its last known token, and each further row from a draft. When that
    first token is part of the prompt, the drafts are a scheduler's placeholders and become -1.
    """
    return _gather_drafts(
        as_integers("input_ids", input_ids),
        as_integers("positions", positions),
        as_integers("logits_indices", logits_indices),
        as_integers("cu_num_logits", cu_num_logits),
        as_integers("prefill_lens", prefill_lens),
        parse_integer("num_speculative_tokens", num_speculative_tokens),
    )


@functools.partial(jax.jit, static_argnames="num_speculative_tokens")
@in_32_bits
def _gather_drafts(
    input_ids: jax.Array,
    positions: jax.Array,
    logits_indices: jax.Array,
    cu_num_logits: jax.Array,
    prefill_lens: jax.Array,
    num_speculative_tokens: int,
) -> GatheredDrafts:
    if prefill_lens.ndim != 1 or cu_num_logits.shape != (len(prefill_lens) + 1,):
        raise ValueError(f"{cu_num_logits.shape=} must have one more entry than {prefill_lens.shape=}.")
    if input_ids.ndim != 1 or positions.shape != input_ids.shape:
        raise ValueError(f"{input_ids.shape=} and {positions.shape=} must be the same (T,).")
    rows = cu_num_logits[:-1, None] + jnp.arange(num_speculative_tokens + 1)  # i32[B, K + 1]
    tokens = jnp.take(logits_indices, rows, mode="clip")
    first_position = jnp.take(positions, tokens[:, 0], mode="clip").astype(jnp.int32)
    is_draft = (rows[:, 1:] < cu_num_logits[1:, None]) & (first_position >= prefill_lens)[:, None]
    return GatheredDrafts(
        draft_token_ids=jnp.where(is_draft, jnp.take(input_ids, tokens[:, 1:], mode="clip"), -1),
        positions=first_position + 1,
        in_prefill=first_position + 1 < prefill_lens,
    )


def leading_run(flags: jax.Array) -> jax.Array:  # bool[B, n]
    """Keeps each row's flags up to its first false one."""
    return jnp.cumsum(~flags, axis=1) == 0
