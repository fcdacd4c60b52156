"""A smaller model with the same tokenizer drafts for the target."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.interface import Model, PagedBatch
from tpu_spec.models.parallel import as_whole_rows
from tpu_spec.proposers.adapters import for_any_arrays
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.interface import Proposer, TargetStep


class DraftModelProposer(Proposer):
    """Drafts with `model`, for as long as a sequence fits that model's context."""

    def __init__(self, model: Model) -> None:
        self.params = model.params
        self.supports_prefix_caching = model.supports_prefix_caching
        self._model = model

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return self._model.cache_shape(num_blocks, block_size)

    @for_any_arrays
    def propose(self, params: Any, cache: Any, step: TargetStep, sampler: DraftSampler) -> tuple[Drafts, Any]:
        model, newest = self._model, step.next_position

        def forward(
            cache: Any, token_ids: jax.Array, starts: jax.Array, counts: jax.Array
        ) -> tuple[jax.Array, Any]:
            """Returns the logits after each row's last real token."""
            counts = jnp.clip(model.context_length - starts, 0, counts)
            batch = PagedBatch.of(
                starts, counts, step.batch.block_tables, width=token_ids.shape[1], block_size=step.block_size
            )
            output, cache = model.forward(params, cache, token_ids, batch)
            last = output.hidden[jnp.arange(len(counts)), jnp.maximum(counts - 1, 0)]
            logits = as_whole_rows(model.logits(params, last), sampler.mesh)
            return logits[:, : model.vocab_size], cache

        token_ids = jnp.concatenate([step.input_ids[:, :1], step.next_ids], axis=1)
        starts = step.batch.positions[:, 0]
        if not step.is_prefill:
            # The last draft is never fed, so after a bonus token the cache lacks the two newest tokens.
            # Every step feeds both: writing the older one again is harmless, and keeps the shape fixed.
            token_ids = jnp.take_along_axis(token_ids, step.last_row[:, None] + jnp.arange(2), axis=1)
            starts = newest - 1
        logits, cache = forward(
            cache, token_ids, starts, jnp.where(step.batch.num_tokens > 0, newest + 1 - starts, 0)
        )

        def extend(cache: Any, draft: jax.Array, index: jax.Array) -> tuple[jax.Array, Any]:
            return forward(
                cache, jnp.maximum(draft, 0)[:, None], newest + 1 + index, (draft >= 0).astype(jnp.int32)
            )

        return sampler.roll_out(
            logits, cache, extend, jnp.clip(model.context_length - newest, 0, step.room_for_drafts)
        )
