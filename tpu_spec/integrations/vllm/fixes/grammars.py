"""The runner gives concurrent grammars each other's masks, and knows no masks for draft positions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from tpu_inference.runner.tpu_runner import TPUModelRunner
from vllm.v1.outputs import DraftTokenIds

from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.sampler import sampler_of
from tpu_spec.metadata.layout import bitmask_words


def install() -> None:
    around(TPUModelRunner, "sample_tokens", _sample_tokens)
    around(TPUModelRunner, "take_draft_token_ids", _take_drafts)


def masked_drafts(runner: Any, scheduler_output: Any) -> Mapping[str, Sequence[int]]:
    """Returns the drafts that the scheduler's masks assume. The model may have been fed others."""
    if not scheduler_output.has_structured_output_requests:
        return {}
    return {
        req_id: drafts
        for req_id, drafts in scheduler_output.scheduled_spec_decode_tokens.items()
        if runner.requests[req_id].sampling_params.structured_outputs is not None
    }


def warm_up(runner: Any, logits: jax.Array) -> None:
    _masked(runner, logits, _allowing_all(logits))


def _sample_tokens(sample_tokens: Callable[..., Any], runner: Any, grammar_output: Any) -> Any:
    if grammar_output is not None and (state := runner.execute_model_state) is not None:
        with jax.set_mesh(runner.mesh):
            state.logits = _masked(runner, state.logits, _masks_by_row(state, grammar_output))
    return sample_tokens(runner, None)


def _masks_by_row(state: Any, grammar_output: Any) -> np.ndarray:  # i32[T, V / 32]
    """The scheduler's masks follow its own order of requests. Each request has one for each of its rows."""
    drafts, rows = state.scheduler_output.scheduled_spec_decode_tokens, {}
    for rank, req_ids in state.req_ids_dp.items():
        end = rank * len(state.logits) // len(state.req_ids_dp)
        for req_id in req_ids:
            start, end = end, end + 1 + len(drafts.get(req_id, ()))
            rows[req_id] = range(start, end)
    masks, given = _allowing_all(state.logits), grammar_output.grammar_bitmask
    targets = [row for req_id in grammar_output.structured_output_request_ids for row in rows[req_id]]
    masks[targets, : given.shape[1]] = given
    return masks


def _allowing_all(logits: jax.Array) -> np.ndarray:
    return np.full((len(logits), bitmask_words(logits.shape[1])), -1, np.int32)


def _masked(runner: Any, logits: jax.Array, masks: np.ndarray) -> jax.Array:
    sampler = sampler_of(runner)
    return mask_logits(sampler.placed(logits), masks, sampler.axes.logits)


@functools.partial(jax.jit, static_argnames="sharding")
def mask_logits(logits: jax.Array, masks: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Masking the logits themselves makes raw logprobs count the grammar, as they do in vLLM."""
    bits = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32)[None, None]) & 1
    is_allowed = bits.reshape(len(masks), -1)[:, : logits.shape[1]] != 0
    return jax.lax.with_sharding_constraint(jnp.where(is_allowed, logits, -jnp.inf), sharding)


def _take_drafts(take: Callable[..., Any], runner: Any) -> Any:
    """Under asynchronous scheduling the scheduler asks a step late, when the batch has changed."""
    if not runner.scheduler_config.async_scheduling:
        return take(runner)
    if (in_flight := runner._pre_async_results) is None:
        return None
    width = runner.speculative_config.num_speculative_tokens + 1
    drafts = np.asarray(in_flight.spec_decode_next_tokens).reshape(-1, width)[:, 1:]
    rows = in_flight.placeholder_req_id_to_index
    return DraftTokenIds(list(rows), drafts[list(rows.values())].tolist())
