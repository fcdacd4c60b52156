"""Raw logprobs: the most likely tokens come from the shortlist, and one pass gives the rest."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import filled
from tpu_spec.pallas_kernels.candidates import mass
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist


class RowLogprobs(NamedTuple):
    """The fields of `results.Logprobs`. The last two have one entry in each lane."""

    sampled: jax.Array
    rank: jax.Array
    top_token_ids: jax.Array
    top_logprobs: jax.Array

    @classmethod
    def empty(cls) -> Self:
        return cls(filled(-jnp.inf), filled(0), filled(-1), filled(-jnp.inf))


def compute(row: Logits, listed: Shortlist, token_id: jax.Array, num_logprobs: jax.Array) -> RowLogprobs:
    """Takes the list before any adjustment. A row that wants none, or more than it lists, stays empty."""
    num_logprobs = jnp.where(
        listed.size().astype(jnp.int32) >= jnp.maximum(num_logprobs, 1), num_logprobs, -1
    )
    best, chosen = block.row_max(listed.logits), row.at(token_id.astype(jnp.int32))
    log_total = jnp.log(row.sum(lambda _, run: mass(run, best, filled(1))))
    is_listed = chosen > listed.bound
    rank_in_row = block.if_any(
        (num_logprobs >= 0) & ~is_listed,
        lambda: row.sum(lambda _, run: block.ones_where(run >= chosen)),
        filled(0),
    )
    rank = jnp.where(is_listed, block.row_count(listed.logits >= chosen), rank_in_row)
    ids = listed.ids.astype(jnp.float32)

    def take_best(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        place, left, top_ids, top_logprobs = state
        logit, top_id = block.argmax(left, ids)
        is_place = (block.lanes() == place) & (place < num_logprobs)
        entries = block.select(is_place, (top_id, logit - best - log_total), (top_ids, top_logprobs))
        return place + 1, jnp.where(ids == top_id, -jnp.inf, left), *entries

    empty = RowLogprobs.empty()
    initial: tuple[jax.Array, ...] = (jnp.int32(0), listed.logits, empty.top_token_ids, empty.top_logprobs)
    top = block.while_any(lambda state: state[0] < num_logprobs, take_best, initial)[2:]
    return block.select(num_logprobs >= 0, RowLogprobs(chosen - best - log_total, rank, *top), empty)
