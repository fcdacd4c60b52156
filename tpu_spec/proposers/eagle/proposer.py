"""EAGLE, EAGLE-3 and MTP: a small head drafts from the target's own states."""

import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import attention_for
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.block.config import is_dflash
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.eagle import checkpoint
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights, first_state, head_logits, run_head
from tpu_spec.proposers.interface import Proposer, TargetStep
from tpu_spec.proposers.pretrained import copies_from_given, open_draft


class EagleSpeculator(Proposer):
    """Drafts with a published head, inside `Engine` or in your own step function. See docs/speculation.md.

    Attributes:
        method: "eagle", "eagle3" or "mtp".
        aux_layers: the target's layers whose inputs `propose` needs as `aux_hidden`. The number of layers
            stands for the last one's output, before the final norm.
    """

    supports_prefix_caching = True

    def __init__(
        self,
        config: HeadConfig,
        weights: HeadWeights,
        *,
        platform: str,
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        self.params, self.method, self.aux_layers = weights, config.method, config.aux_layers
        self._config, self._mesh, self.target_copies = config, mesh, config.target_copies
        self._attention = attention_for(config.block, weights.fc.weight.dtype, platform, mesh)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        embedding: jax.Array,  # [V, Ht]
        lm_head: jax.Array | None,  # [Ht, V]
        num_target_layers: int,
        method: str | None = None,
        dtype: Any = None,
        config: Mapping[str, Any] | None = None,
    ) -> Self:
        """Loads a head, and checks that it fits the target.

        Args:
            name: a Hugging Face Hub name or a folder. For "mtp", the target's own.
            embedding: the target's, shared if the checkpoint has none.
            lm_head: the target's, likewise. None if it is the embedding.
            num_target_layers: how many layers the target has.
            method: by default "eagle" or "eagle3", as the tensors say.
            dtype: by default that of `lm_head`, or of `embedding`.
            config: settings that replace those in the checkpoint's `config.json`.
        """
        if method not in (None, "eagle", "eagle3", "mtp"):
            raise ValueError(f"{method=} must be None, 'eagle', 'eagle3' or 'mtp'.")
        reader, settings, target = open_draft(name, embedding, lm_head, num_target_layers, dtype, config)
        if is_dflash(settings):
            raise ValueError(f"{os.fspath(name)!r} is a block drafter. Load it with DFlashSpeculator.")
        read = checkpoint.read_mtp if method == "mtp" else checkpoint.read_eagle
        head_config, weights = read(reader, settings, target)
        if method not in (None, head_config.method):
            raise ValueError(f"{method=}, but {os.fspath(name)!r} is an {head_config.method} head.")
        head = cls(head_config, weights, platform=reader.platform, mesh=reader.mesh)
        head.target_copies = copies_from_given(head.target_copies, target, embedding, lm_head)
        return head

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return [self._attention.cache_shape(num_blocks, block_size)] * len(self._config.block.windows)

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
