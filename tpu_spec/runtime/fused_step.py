"""The fused step: the target's pass over its paged cache and the serving core's step, as one program."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.core.results import VerifyOutput
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.models.interface import ExtraInput, Model, PagedBatch
from tpu_spec.proposers.interface import SCOPE_WORDS, Proposer
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.prompt_logprobs import score_tokens
from tpu_spec.runtime.report import Report
from tpu_spec.serving.step import Step, TargetPass
from tpu_spec.serving.table import Table, put_rows, where_rows


class Weights(NamedTuple):
    target: Any
    proposer: Any


class State(NamedTuple):
    """All that changes. Each program takes it by donation, and updates it in place."""

    table: Table  # a row for each slot
    num_withheld: jax.Array  # i32[S]: the last drafts that the target is not to read; see `_decode_rows`
    target_cache: Any
    proposer_cache: Any

    def take(self, slot_ids: jax.Array) -> Self:
        """Returns these slots' rows, with the whole caches. A slot past the last pads, and is idle."""
        table, withheld = self.table.take(slot_ids), jnp.take(self.num_withheld, slot_ids, mode="clip")
        table = table._replace(is_decoding=table.is_decoding & (slot_ids < len(self.num_withheld)))
        return self._replace(table=table, num_withheld=withheld)

    def put(self, slot_ids: jax.Array, rows: Self) -> Self:
        """Returns the caches of `rows`, with its rows in their slots."""
        withheld = put_rows(self.num_withheld, slot_ids, rows.num_withheld)
        return rows._replace(table=self.table.put(slot_ids, rows.table), num_withheld=withheld)


# The number of steps done, the state, the steps' results, and their fallback rows.
_DecodeCarry = tuple[jax.Array, State, VerifyOutput, jax.Array]


@dataclasses.dataclass(frozen=True)
class FusedStep:
    """`prefill` and `decode` take and return the rows of `State.take`."""

    target: Model
    proposer: Proposer | None
    config: EngineConfig

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", self.config.for_platform())

    @property
    def weights(self) -> Weights:
        return Weights(self.target.params, self.proposer.params if self.proposer else ())

    @property
    def draft_widths(self) -> tuple[int, ...]:
        """The values of K that a decoding call can have, rising."""
        return self.config.draft_widths(self.proposer.max_speculative_tokens) if self.proposer else (0,)

    @property
    def num_drafts(self) -> int:
        return self.draft_widths[-1]

    @property
    def can_share_blocks(self) -> bool:
        drafter = self.core.proposer
        return self.target.supports_prefix_caching and (drafter is None or drafter.supports_prefix_caching)

    @property
    def core(self) -> Step:
        return Step(
            proposer=self.proposer if self.num_drafts else None,
            block_size=self.config.block_size,
            method=self.config.method if self.num_drafts else "coupled",
            logprobs_mode=self.config.logprobs_mode,
            return_sampling_mask=self.config.return_sampling_mask,
            implementation=self.config.implementation,
            mesh=self.target.mesh,
        )

    def admit(self, table: Table, records: jax.Array, tables: Tables) -> Table:
        """Puts requests into their slots. Each one's prefill then makes it decode.

        A record holds the slot, the length, the scope, the padded tokens and the settings.
        """
        ends = np.cumsum([1, 1, SCOPE_WORDS, self.config.max_model_len])
        slot_ids, length, scope, token_ids, settings = jnp.split(records, ends, axis=1)
        meta = TPUSupportedSamplingMetadata(
            settings, tables, self.target.vocab_size, self.config.request_capacities
        )
        joining = Table.joining(meta, token_ids, length[:, 0], scope)
        return table.put(slot_ids[:, 0], joining)

    def decode(
        self,
        weights: Weights,
        rows: State,
        block_tables: jax.Array,  # i32[B, P]
        num_steps: jax.Array,  # i32[], at most the configured number
        grammar_bitmask: jax.Array,  # i32[B, K + 1, V / 32]; it can only be right for the first step
    ) -> tuple[State, Report]:
        """Runs steps until `num_steps` are done or every request has finished.

        The bitmask's shape gives K, which may be any of `draft_widths`.
        """
        k = grammar_bitmask.shape[1] - 1
        rows = rows._replace(table=rows.table.with_num_drafts(k))

        def goes_on(carry: _DecodeCarry) -> jax.Array:
            return (carry[0] < num_steps) & carry[1].table.is_decoding.any()

        def step(carry: _DecodeCarry) -> _DecodeCarry:
            index, rows, results, total = carry
            rows, result, num_fallbacks = self._decode_rows(weights, rows, block_tables, grammar_bitmask)
            return index + 1, rows, put_rows(results, index, result), total + num_fallbacks

        capacities, shape = self.config.request_capacities, (self.config.num_steps, len(block_tables))
        mask_capacity = capacities.max_sampling_mask if self.config.return_sampling_mask else None
        nothing = VerifyOutput.empty(shape, k, capacities.max_logprobs, mask_capacity)
        _, rows, results, total = lax.while_loop(goes_on, step, (jnp.int32(0), rows, nothing, jnp.int32(0)))
        rows = rows._replace(table=rows.table.with_num_drafts(self.num_drafts))
        return rows, Report(results, rows.table.drafts.token_ids, total)

    def prefill(
        self,
        weights: Weights,
        state: State,
        chunks: jax.Array,  # i32[B, 4 + P]
        grammar_bitmask: jax.Array | None,  # i32[B, 1, V / 32]
        extra_inputs: Mapping[str, ExtraInput],
    ) -> tuple[State, Report]:
        """Runs one chunk of each prompt. The last chunk also gives the first token and the first drafts.

        A chunk is its start, its number of tokens, a known token, its `prompt_logprobs` and its block table.
        A known token follows the last chunk in place of a draw. -1 stands for none, and for no logprobs.
        """
        (starts, num_tokens, known_tokens, num_logprobs), block_tables = chunks[:, :4].T, chunks[:, 4:]
        table, width = state.table, self.config.prefill_widths[len(starts)]
        batch = PagedBatch.of(
            starts, num_tokens, block_tables, width=width, block_size=self.config.block_size
        )
        token_ids = table.tokens_at(batch.positions)
        output, cache = self.target.forward(
            weights.target, state.target_cache, token_ids, batch, **extra_inputs
        )
        logits = self.target.logits(weights.target, output.hidden[jnp.arange(len(starts)), num_tokens - 1])
        is_done = (starts + num_tokens == table.length) & (num_tokens > 0)
        result, num_fallbacks = self.core.verify(table, logits[:, None], grammar_bitmask, is_done)
        is_known = is_done & (known_tokens >= 0)
        result = dataclasses.replace(
            result,
            token_ids=jnp.where(is_known[:, None], known_tokens[:, None], result.token_ids),
            num_sampled=jnp.where(is_known, 1, result.num_sampled),
            num_rejected=jnp.where(is_known, 0, result.num_rejected),
            status=jnp.where(is_known, 0, result.status),
        )
        prompt_logprobs = score_tokens(
            lambda hidden: self._masked_logits(weights, hidden),
            output.hidden,
            table.tokens_at(batch.positions + 1),
            jnp.where(batch.slot_mapping >= 0, num_logprobs[:, None], -1),
            self.config.request_capacities.max_logprobs,
        )
        target = TargetPass(token_ids, batch, output, is_prefill=True)
        table, proposer_cache = self.core.finish(
            table, result, target, weights.proposer, state.proposer_cache
        )
        steps = jax.tree.map(lambda x: x[None], result)
        report = Report(steps, table.drafts.token_ids, num_fallbacks, prompt_logprobs)
        return State(table, jnp.zeros_like(starts), cache, proposer_cache), report

    def _decode_rows(
        self, weights: Weights, state: State, block_tables: jax.Array, grammar_bitmask: jax.Array
    ) -> tuple[State, VerifyOutput, jax.Array]:
        """One step. A draft with an infinite embedding can turn the positions before it into NaN, since
        attention multiplies it by 0. Such a step emits nothing, and is redone with one more draft withheld
        from the target. The drafts are still verified, so the result is that of a strictly causal model.
        """
        table = state.table
        token_ids, num_tokens = table.decode_inputs()
        num_read = jnp.maximum(num_tokens - state.num_withheld, table.is_decoding)
        sizes = {"width": token_ids.shape[1], "block_size": self.config.block_size}
        batch, read_batch = (
            PagedBatch.of(table.length - 1, n, block_tables, **sizes) for n in (num_tokens, num_read)
        )
        output, cache = self.target.forward(weights.target, state.target_cache, token_ids, read_batch)
        is_withheld = (batch.slot_mapping != read_batch.slot_mapping)[:, :, None]
        is_redone = (num_read > 1) & ~jnp.isfinite(output.hidden[:, 0]).all(axis=1)
        hidden = jnp.where(is_withheld, jnp.nan, output.hidden).reshape(token_ids.size, -1)
        logits = self.target.logits(weights.target, hidden).reshape(*token_ids.shape, -1)
        result, num_fallbacks = self.core.verify(
            table, logits, grammar_bitmask, table.is_decoding & ~is_redone
        )
        output = jax.tree.map(lambda x: jnp.where(is_withheld, 0, x), output)  # or a NaN would reach a head
        target = TargetPass(token_ids, batch, output, is_prefill=False)
        after, proposer_cache = self.core.finish(
            table, result, target, weights.proposer, state.proposer_cache
        )
        after = after._replace(
            is_decoding=after.is_decoding | is_redone,
            drafts=where_rows(is_redone, table.drafts, after.drafts),
        )
        num_withheld = jnp.where(is_redone, state.num_withheld + 1, 0)
        return State(after, num_withheld, cache, proposer_cache), result, num_fallbacks

    def _masked_logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:  # [N, H] -> [N, >=V]
        """Padding is masked and not cut off, which would move logits between the chips of a mesh."""
        logits = self.target.logits(weights.target, hidden)
        return jnp.where(jnp.arange(logits.shape[1]) < self.target.vocab_size, logits, -jnp.inf)
