"""The serving step for a target with a dense KV cache, in which each request keeps one row.

Every function here is pure, and runs on the device of its arrays or tensors.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.core.results import VerifyOutput
from tpu_spec.models.interface import ModelOutput, PagedBatch
from tpu_spec.proposers.drafts import Drafts
from tpu_spec.serving.step import Step, TargetPass, room_for_drafts
from tpu_spec.serving.table import Table, where_rows

BLOCK_SIZE = 16  # of a proposer's cache. Each row keeps its own blocks.


class State(NamedTuple):
    table: Table
    num_cached: jax.Array  # i32[B]: the tokens that the target has read, rejected drafts aside
    is_prefilling: jax.Array  # bool[B]


class Pass(NamedTuple):
    """The tokens of one forward pass. Each row has room for Q consecutive ones."""

    token_ids: Any  # i32[B, Q]
    starts: Any  # i32[B]: the first token's position
    num_tokens: Any  # i32[B]: the rest of the row is padding. It may be 0.
    positions: Any = None  # i32[B, Q]; `max_model_len` for padding


@jax.jit
def join(state: State, is_new: jax.Array, prompt: jax.Array, scope: jax.Array) -> State:
    """Starts a request in the marked row, whose metadata is in place. The other arguments have one row."""
    table = state.table
    new = prompt, scope, jnp.zeros(1, bool), jnp.zeros(1, jnp.int32), jnp.ones(1, bool)
    old = table.token_ids, table.scope, table.is_decoding, state.num_cached, state.is_prefilling
    token_ids, scope, is_decoding, num_cached, is_prefilling = where_rows(is_new, new, old)
    return State(Table(table.meta, token_ids, scope, is_decoding, table.drafts), num_cached, is_prefilling)


@functools.partial(jax.jit, static_argnames="chunk_size")
def next_pass(state: State, chunk_size: int | None) -> Pass:
    """Returns the next chunk of each prompt, or without a `chunk_size` each newest token and its drafts."""
    if chunk_size is not None:
        return _known_tokens(state.table, state.num_cached, state.is_prefilling, chunk_size)
    token_ids, num_tokens = state.table.decode_inputs()
    return _pass(state.table, token_ids, state.num_cached, num_tokens)


def _known_tokens(table: Table, starts: jax.Array, takes_part: jax.Array, width: int) -> Pass:
    token_ids = table.tokens_at(starts[:, None] + jnp.arange(width)[None])
    return _pass(
        table, token_ids, starts, jnp.where(takes_part, jnp.minimum(table.length - starts, width), 0)
    )


def _pass(table: Table, token_ids: jax.Array, starts: jax.Array, num_tokens: jax.Array) -> Pass:
    offsets = jnp.arange(token_ids.shape[1], dtype=jnp.int32)[None]
    positions = jnp.where(offsets < num_tokens[:, None], starts[:, None] + offsets, table.token_ids.shape[1])
    return Pass(token_ids, starts, num_tokens.astype(jnp.int32), positions)


def finisher(step: Step, *, donates_cache: bool) -> Callable[..., tuple[VerifyOutput, State, Any]]:
    """Returns the jitted step that follows a target's pass. It gives the result, the state and the cache."""

    @functools.partial(
        jax.jit, static_argnames=("is_prefill", "implementation"), donate_argnames=["cache"] * donates_cache
    )
    def finish(
        state: State,
        tokens: Pass,
        logits: jax.Array,  # [B, Q, >=V]; for a prefill, that of the last token is enough
        output: ModelOutput,
        grammar_bitmask: jax.Array | None,
        params: Any,
        cache: Any,
        is_prefill: bool,
        implementation: str | None,
    ) -> tuple[VerifyOutput, State, Any]:
        table, own_step = state.table, dataclasses.replace(step, implementation=implementation)
        (num_rows, max_length), seen = table.token_ids.shape, tokens.starts + tokens.num_tokens
        if is_prefill and logits.shape[1] > 1:
            logits = jnp.take_along_axis(logits, tokens.num_tokens[:, None, None] - 1, axis=1, mode="clip")
        takes_part = tokens.num_tokens > 0
        result, _ = own_step.verify(table, logits, grammar_bitmask, takes_part & (seen >= table.length))
        blocks = jnp.arange(num_rows * -(-max_length // BLOCK_SIZE), dtype=jnp.int32).reshape(num_rows, -1)
        width = tokens.token_ids.shape[1]
        batch = PagedBatch.of(tokens.starts, tokens.num_tokens, blocks, width=width, block_size=BLOCK_SIZE)
        target = TargetPass(tokens.token_ids, batch, output, is_prefill)
        without_drafts = table._replace(drafts=Drafts(jnp.full_like(table.drafts.token_ids, -1)))
        after, cache = own_step.finish(without_drafts, result, target, params, cache)
        # A row that waits for its neighbour's prompt keeps its drafts.
        is_decoding, drafts = where_rows(
            takes_part, (after.is_decoding, after.drafts), (table.is_decoding, table.drafts)
        )
        after = after._replace(is_decoding=is_decoding, drafts=drafts)
        return (
            result,
            State(after, seen - result.num_rejected, state.is_prefilling & (seen < table.length)),
            cache,
        )

    return finish


@functools.partial(jax.jit, static_argnames="is_prefill")
def first_draft_pass(table: Table, tokens: Pass, is_prefill: bool) -> Pass:
    """Brings a host's own draft model up to each row's newest token, after the target's pass of `tokens`."""
    if is_prefill:
        return _known_tokens(table, tokens.starts, tokens.num_tokens > 0, tokens.token_ids.shape[1] + 1)
    # The last draft is never fed, so after a bonus token the cache lacks the two newest tokens.
    return _known_tokens(table, table.length - 2, table.is_decoding, 2)


@functools.partial(jax.jit, static_argnames="implementation")
def add_draft(
    table: Table, tokens: Pass, logits: jax.Array, index: jax.Array, implementation: str | None
) -> tuple[Table, Pass]:
    """Draws draft `index` from that model's logits [B, 1, V]. Also returns the pass that feeds it back."""
    sampler = Step(proposer=None, block_size=BLOCK_SIZE, implementation=implementation).draft_sampler(table)
    room, place = jnp.where(tokens.num_tokens > 0, room_for_drafts(table), 0), index[0]
    drafts = sampler.draw(logits[:, 0], table.drafts, place, room)
    drawn = jnp.where(place < room, drafts.token_ids[:, place], -1)
    fed = _pass(table, jnp.maximum(drawn, 0)[:, None], table.length + place, (drawn >= 0).astype(jnp.int32))
    return table._replace(drafts=where_rows(tokens.num_tokens > 0, drafts, table.drafts)), fed
