"""EAGLE, EAGLE-3 and MTP: a small head drafts from the target's own states."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.interface import PagedBatch
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights, first_state, head_logits, run_head
from tpu_spec.proposers.interface import TargetStep
from tpu_spec.proposers.speculator import Speculator


class EagleSpeculator(Speculator):
    """Drafts with a published head, inside `Engine` or in your own step function. See docs/speculation.md.

    Attributes:
        method: "eagle", "eagle3" or "mtp".
        aux_layers: the target's layers whose inputs `propose` needs as `aux_hidden`. The number of layers
            stands for the last one's output, before the final norm.
    """

    _other_kind = "is no EAGLE head. Load a block drafter with DFlashSpeculator."

    def __init__(self, config: HeadConfig, weights: HeadWeights, **where: Any) -> None:
        super().__init__(config, weights, **where)
        self.method = config.method

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        config, mesh = self._config, self._mesh
        # The first pass redoes the target's rows from its true states, in its padded shape. What it writes
        # for rejected positions is overwritten before anything reads it.
        state = first_state(config, params, step.last_hidden, step.aux_hidden)
        output, state, cache = run_head(
            config, params, self._attention, cache, step.next_ids, state, step.batch
        )
        last = (jnp.arange(len(state)), step.last_row)

        def extend(
            carry: tuple[jax.Array, Any], draft: jax.Array, index: jax.Array
        ) -> tuple[jax.Array, tuple[jax.Array, Any]]:
            batch = PagedBatch.of(
                step.next_position + index,
                (draft >= 0).astype(jnp.int32),
                step.batch.block_tables,
                width=1,
                block_size=step.block_size,
            )
            output, state, cache = run_head(
                config, params, self._attention, carry[1], draft[:, None], carry[0], batch
            )
            return head_logits(config, params, output[:, 0], mesh), (state, cache)

        logits = head_logits(config, params, output[last], mesh)
        drafts, (_, cache) = sampler.roll_out(
            logits, (state[last][:, None], cache), extend, step.room_for_drafts
        )
        return drafts, cache
