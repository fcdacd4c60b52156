"""DFlash and DSpark: one pass over a block of mask tokens gives every draft's logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import parallel
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.linear import Linear
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.block import model
from tpu_spec.proposers.block.model import DFlashConfig, DFlashWeights
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.interface import TargetStep
from tpu_spec.proposers.speculator import Speculator
from tpu_spec.proposers.vocabulary import in_target_ids


class DFlashSpeculator(Speculator):
    """Drafts with a DFlash or DSpark checkpoint, inside `Engine` or in your own step function.

    The whole block that it was trained with always runs, so a smaller K gives the first K of the same drafts.

    Attributes:
        method: "dspark" if it has a Markov head, else "dflash".
        aux_layers: the target's layers whose inputs `propose` needs as `aux_hidden`.
    """

    _other_kind = "is no block drafter: its config.json names neither DFlash nor DSpark."

    def __init__(self, config: DFlashConfig, weights: DFlashWeights, **where: Any) -> None:
        super().__init__(config, weights, **where, kind=ContextAttention, width=config.num_slots)
        self.method = "dflash" if weights.markov_in is None else "dspark"
        self.max_speculative_tokens = config.max_drafts

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        cache = self._write_context(params, cache, step)
        num_drafts = jnp.minimum(step.room_for_drafts, self._config.max_drafts)
        drafts = sampler.no_drafts(self._config.block.vocab_size)
        if sampler.num_speculative_tokens == 0:
            return drafts, cache
        # A loop of at most one iteration, because XLA copies a cache that passes through a conditional.
        num_passes = jnp.any(num_drafts > 0).astype(jnp.int32)
        draw = functools.partial(self._draw, params, cache, step, sampler, num_drafts)
        return lax.fori_loop(0, num_passes, lambda *_: draw(), drafts), cache

    def _write_context(self, params: DFlashWeights, cache: Any, step: TargetStep) -> list[Any]:
        """Rejected positions are written too. They lie past the context's end until they are overwritten."""
        config, mesh = self._config, self._mesh

        def write(projection: Linear, key_norm: Any, cache: Any, context: jax.Array, batch: Any) -> Any:
            entries = model.context_keys_and_values(config, projection, key_norm, context, batch.positions)
            return self._attention.write(cache, *entries, batch.slot_mapping)

        if mesh is not None:
            whole, heads = parallel.along(None), parallel.along(self._attention.cache_head_axis, mesh)
            by_output = Linear(parallel.along(1, mesh), parallel.along(0, mesh))  # type: ignore[arg-type]
            specs = (by_output, whole, heads, whole, whole)
            write = jax.shard_map(write, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
        context = model.context_states(config, params, step.last_hidden, step.aux_hidden)
        return [
            write(projection, block.key_norm, layer, context, step.batch)
            for projection, block, layer in zip(params.context_kv, params.blocks, cache, strict=True)
        ]

    def _draw(
        self,
        params: DFlashWeights,
        cache: Any,
        step: TargetStep,
        sampler: DraftSampler,
        num_drafts: jax.Array,
    ) -> Drafts:
        config, anchors = self._config, step.last_sampled
        positions = jnp.where(num_drafts > 0, step.next_position, 0)
        hidden = model.run_slots(
            config, params, self._attention, cache, anchors, positions, step.batch.block_tables
        )
        slots = model.slot_logits(config, params, hidden[:, : sampler.num_speculative_tokens].swapaxes(0, 1))

        def logits_after(previous: jax.Array, slot: Any) -> jax.Array:
            logits = model.add_markov_bias(params, slots[slot], previous)
            logits = parallel.as_whole_rows(logits, self._mesh)
            return in_target_ids(logits, params.draft_index, config.block.vocab_size)

        drafts, _ = sampler.roll_out(
            logits_after(anchors, 0), (), lambda _, draft, i: (logits_after(draft, i + 1), ()), num_drafts
        )
        return drafts
