"""Makes vLLM's EAGLE-3, MTP and DFlash drafters draw with each request's parameters and the target's noise.

They take an argmax, which at T > 0 is accepted only with the target's probability of that token. A draft
that shares the target's noise is accepted about as often as the two distributions overlap.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from tpu_inference.spec_decode.jax.dflash import DFlashProposer
from tpu_inference.spec_decode.jax.eagle3 import Eagle3Proposer

from tpu_spec.integrations.vllm.programs import Axes, Programs
from tpu_spec.integrations.vllm.sampler import sampler_of
from tpu_spec.serving.table import Table

# tpu-inference compiles its drafters with these, and an inner `jax.jit` may have none.
_COMPILER_OPTIONS = {
    f"xla_tpu_{collective}_collective_matmul_mode": "post_spmd_conservative"
    for collective in ("all_gather", "reduce_scatter")
}
_STATIC_ARGUMENTS = ("num_speculative_tokens", "layer_name_to_kvcache_index")


class _Drawer:
    """Lives for one trace of a drafter, and takes the place of its `_get_draft_token_ids`."""

    def __init__(self, proposer: Any, axes: Axes, rows: Table) -> None:
        self._proposer, self._axes, self._rows = proposer, axes, rows

    def next_token(self, weights: Any, hidden_states: jax.Array) -> jax.Array:  # [B, D] -> i32[B]
        logits = self._proposer.compute_logits_fn(weights, hidden_states, None)
        self._rows, token_ids = self._axes.draft(self._rows, logits)
        return lax.with_sharding_constraint(token_ids, self._axes.by_rank)

    def whole_block(self, weights: Any, hidden_states: jax.Array) -> jax.Array:  # [B * block, D] -> i32[B, K]
        num_reqs, width = self._rows.meta.padded_num_reqs, hidden_states.shape[1]
        # A block's first place holds the last known token.
        drafted = hidden_states.reshape(num_reqs, -1, width)[:, 1 : 1 + self._proposer.num_speculative_tokens]
        logits = self._proposer.compute_logits_fn(weights, drafted.reshape(-1, width), None)
        by_place = logits.reshape(num_reqs, -1, logits.shape[1]).swapaxes(0, 1)
        _, token_ids = lax.scan(self._axes.draft, self._rows, by_place)
        return lax.with_sharding_constraint(token_ids.T, self._axes.by_rank)


def install() -> None:
    Eagle3Proposer._propose = _with_shared_noise(Eagle3Proposer._propose.__wrapped__, _Drawer.next_token)
    DFlashProposer._propose = _with_shared_noise(DFlashProposer._propose.__wrapped__, _Drawer.whole_block)


def _with_shared_noise(propose: Callable[..., Any], draw: Callable[..., jax.Array]) -> Callable[..., Any]:
    signature = inspect.signature(propose)

    @functools.partial(
        jax.jit,
        static_argnames=("proposer", "programs", *_STATIC_ARGUMENTS),
        donate_argnames="kv_caches",
        compiler_options=_COMPILER_OPTIONS,
    )
    def propose_with_noise(
        proposer: Any,
        programs: Programs,
        histories: Table,
        slots: jax.Array,
        kv_caches: Any,
        **arguments: Any,
    ) -> Any:
        drawing, rows = (
            copy.copy(proposer),
            programs.rows_to_draft(histories, slots, proposer.num_speculative_tokens),
        )
        drawing._get_draft_token_ids = functools.partial(draw, _Drawer(proposer, programs.axes, rows))
        return propose(drawing, kv_caches=kv_caches, **arguments)

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        proposer = arguments.pop("self")
        sampler = sampler_of(proposer.runner)
        slots = sampler.slots_of_rows(sampler.max_num_reqs)
        return propose_with_noise(proposer, sampler.programs, sampler.slots.histories, slots, **arguments)

    return run
