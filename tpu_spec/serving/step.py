"""All of a step but the target's pass: verify its logits, append the tokens, stop, and draft again.

Shapes are fixed and rejected positions stay as padding, so the host never needs a count to go on.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.results import VerifyOutput
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.models import parallel
from tpu_spec.models.interface import ModelOutput, PagedBatch
from tpu_spec.proposers.drafts import DraftSampler
from tpu_spec.proposers.interface import Proposer, TargetStep
from tpu_spec.sampler.api import verify
from tpu_spec.serving.table import Table


class TargetPass(NamedTuple):
    """What the target has just read, and the states that it gave."""

    token_ids: jax.Array  # i32[B, Q]
    batch: PagedBatch
    output: ModelOutput
    is_prefill: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    proposer: Proposer | None
    block_size: int  # of the proposer's cache
    method: str = "coupled"
    logprobs_mode: str = "raw"
    return_sampling_mask: bool = False
    implementation: str | None = None
    mesh: jax.sharding.Mesh | None = None  # all of whose axes split the vocabulary

    def verify(
        self,
        table: Table,
        logits: jax.Array,  # [B, K + 1, >=V], or without the table's drafts [B, 1, >=V]
        grammar_bitmask: jax.Array | None,
        emits: jax.Array,  # bool[B]
    ) -> tuple[VerifyOutput, jax.Array]:  # and the number of fallback rows
        has_drafts = logits.shape[1] > 1
        counted: Any = verify(
            logits,
            table.drafts.token_ids[:, : logits.shape[1] - 1],
            table.meta,
            draft_logits=table.drafts.logits if has_drafts else None,
            method=self.method,
            grammar_bitmask=grammar_bitmask,
            logprobs_mode=self.logprobs_mode,
            implementation=self.implementation,
            return_sampling_mask=self.return_sampling_mask,
            in_prefill=~emits,
            mesh=self.mesh,
            vocab_axis=parallel.axes_of(self.mesh),
            count_fallbacks=True,
        )
        return counted[0], counted[1].sum()

    def finish(
        self, table: Table, result: VerifyOutput, target: TargetPass, params: Any, cache: Any
    ) -> tuple[Table, Any]:
        """Appends what was emitted and drafts again. `params` and `cache` are the proposer's."""
        table = table.appended(result.token_ids)
        goes_on = (result.num_sampled > 0) & (result.status == 0) & ~table.meta.finished(result.token_ids)
        table = table._replace(is_decoding=goes_on)
        if self.proposer is None:
            return table, cache
        # Where K is 0 for this step, the proposer still runs, to keep its cache right.
        step = TargetStep(
            batch=target.batch,
            input_ids=target.token_ids,
            last_hidden=target.output.hidden,
            aux_hidden=target.output.aux,
            num_sampled=result.num_sampled,
            num_rejected=result.num_rejected,
            last_sampled=table.tokens_at(table.length[:, None] - 1)[:, 0],
            next_prefill_tokens=table.tokens_at(target.batch.sequence_lengths[:, None])[:, 0],
            max_drafts=room_for_drafts(table),
            token_ids=table.token_ids,
            scopes=lax.bitcast_convert_type(table.scope, jnp.uint32),
            is_prefill=target.is_prefill,
            block_size=self.block_size,
            max_model_len=table.token_ids.shape[1],
        )
        sampler = self.draft_sampler(table)
        drafts, cache = self.proposer.propose(params, cache, step, sampler)
        is_usable = (drafts.token_ids >= 0) & (drafts.token_ids < (table.meta.vocab_size or 0))
        has_room = jnp.arange(sampler.num_speculative_tokens)[None] < step.room_for_drafts[:, None]
        token_ids = jnp.where(leading_run(is_usable) & has_room, drafts.token_ids, -1)
        return table._replace(drafts=drafts._replace(token_ids=token_ids)), cache

    def draft_sampler(self, table: Table) -> DraftSampler:
        return DraftSampler(
            meta=table.meta,
            positions=table.length,
            num_speculative_tokens=table.drafts.token_ids.shape[1],
            method=self.method,
            implementation=self.implementation,
            mesh=self.mesh,
        )


def room_for_drafts(table: Table) -> jax.Array:  # i32[B]
    """A step emits one token more than it accepts."""
    return jnp.where(table.is_decoding, settings_of(table.meta).max_tokens_left - 1, 0)
