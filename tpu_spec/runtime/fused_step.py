"""The fused step: target pass, verification, bookkeeping and the next proposal, as one program.

Shapes are fixed and rejected positions stay as padding, so the host never needs a count to go on.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.results import Logprobs, VerifyOutput
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, is_stop_token, settings_of
from tpu_spec.models import parallel
from tpu_spec.models.interface import ExtraInput, Model, ModelOutput, PagedBatch
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.interface import Proposer, TargetStep
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.prompt_logprobs import score_tokens
from tpu_spec.sampler.api import verify


class Weights(NamedTuple):
    target: Any
    proposer: Any


class Request(NamedTuple):
    """What the host hands over when it admits a request. Every array has one row per request."""

    token_ids: jax.Array  # i32[S, max_model_len]
    length: jax.Array  # i32[S]; while decoding, the last token is not in the cache yet
    meta: TPUSupportedSamplingMetadata
    scope: jax.Array  # u32[S, SCOPE_WORDS]; see `TargetStep.scopes`


class Chunk(NamedTuple):
    """The stretch of each request's tokens that one prefill call runs."""

    starts: jax.Array  # i32[B]
    num_tokens: jax.Array  # i32[B]
    known_tokens: jax.Array  # i32[B]: follows the last chunk in place of a draw, unless it is -1
    num_logprobs: jax.Array  # i32[B]: the request's `prompt_logprobs`; -1 for none


class Slots(NamedTuple):
    requests: Request
    is_decoding: jax.Array  # bool[S]
    drafts: Drafts  # for the next step
    num_withheld: jax.Array  # i32[S]: the last drafts that the target is not to read; see `_decode_rows`


class State(NamedTuple):
    """All that changes. Each program takes it by donation, and updates it in place."""

    slots: Slots
    target_cache: Any
    proposer_cache: Any


class Report(NamedTuple):
    """What the host reads after a call."""

    steps: VerifyOutput  # each field with a leading axis of steps; those that did not run emit nothing
    next_drafts: jax.Array  # i32[B, K]
    num_fallbacks: jax.Array  # i32[]: the rows that took the sampler's slow path
    prompt_logprobs: Logprobs | None = None  # [B, Q], of the token after each one of a prefill's chunk


# The number of steps done, the state, the steps' results, and their fallback rows.
_DecodeCarry = tuple[jax.Array, State, VerifyOutput, jax.Array]


@dataclasses.dataclass(frozen=True)
class FusedStep:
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
        drafter = self.proposer if self.num_drafts else None
        return self.target.supports_prefix_caching and (drafter is None or drafter.supports_prefix_caching)

    def admit(self, state: State, slot_ids: jax.Array, request: Request) -> State:
        """Puts a request into a slot. Its prefill then makes it decode."""
        slots = state.slots._replace(
            requests=_put(state.slots.requests, slot_ids, request),
            is_decoding=state.slots.is_decoding.at[slot_ids].set(False),
        )
        return state._replace(slots=slots)

    def prefill(
        self,
        weights: Weights,
        state: State,
        slot_ids: jax.Array,  # i32[B]; `max_num_seqs` pads
        block_tables: jax.Array,  # i32[B, P]
        chunk: Chunk,
        grammar_bitmask: jax.Array,  # i32[B, 1, V / 32]
        extra_inputs: Mapping[str, ExtraInput],
    ) -> tuple[State, Report]:
        """Runs one chunk of each prompt. The last chunk also gives the first token and the first drafts."""
        all_slots = state.slots
        state = state._replace(slots=_take(all_slots, slot_ids))
        state, report = self.prefill_rows(weights, state, block_tables, chunk, grammar_bitmask, extra_inputs)
        return state._replace(slots=_put(all_slots, slot_ids, state.slots)), report

    def decode(
        self,
        weights: Weights,
        state: State,
        slot_ids: jax.Array,  # i32[B]; `max_num_seqs` pads
        block_tables: jax.Array,  # i32[B, P]
        num_steps: jax.Array,  # i32[], at most the configured number
        grammar_bitmask: jax.Array,  # i32[B, K + 1, V / 32]; it can only be right for the first step
    ) -> tuple[State, Report]:
        """Runs steps until `num_steps` are done or every request has finished.

        The bitmask's shape gives K, which may be any of `draft_widths`.
        """
        all_slots, rows, k = state.slots, _take(state.slots, slot_ids), grammar_bitmask.shape[1] - 1
        is_decoding = rows.is_decoding & (slot_ids < self.config.max_num_seqs)
        state = state._replace(slots=_with_width(rows._replace(is_decoding=is_decoding), k))

        def goes_on(carry: _DecodeCarry) -> jax.Array:
            return (carry[0] < num_steps) & carry[1].slots.is_decoding.any()

        def step(carry: _DecodeCarry) -> _DecodeCarry:
            index, state, results, total = carry
            state, result, num_fallbacks = self._decode_rows(weights, state, block_tables, grammar_bitmask)
            return index + 1, state, _put(results, index, result), total + num_fallbacks

        nothing = VerifyOutput.empty(
            (self.config.num_steps, len(slot_ids)), k, rows.requests.meta.capacities.max_logprobs
        )
        _, state, results, total = lax.while_loop(goes_on, step, (jnp.int32(0), state, nothing, jnp.int32(0)))
        rows = _with_width(state.slots, self.num_drafts)
        report = Report(results, rows.drafts.token_ids, total)
        return state._replace(slots=_put(all_slots, slot_ids, rows)), report

    def prefill_rows(
        self,
        weights: Weights,
        state: State,
        block_tables: jax.Array,
        chunk: Chunk,
        grammar_bitmask: jax.Array | None,
        extra_inputs: Mapping[str, ExtraInput],
    ) -> tuple[State, Report]:
        starts, num_tokens, known_tokens, num_logprobs = chunk
        requests, width = state.slots.requests, self.config.prefill_widths[len(starts)]
        batch = PagedBatch.of(
            starts, num_tokens, block_tables, width=width, block_size=self.config.block_size
        )
        token_ids = jnp.take_along_axis(requests.token_ids, batch.positions, axis=1)
        output, cache = self.target.forward(
            weights.target, state.target_cache, token_ids, batch, **extra_inputs
        )
        last = output.hidden[jnp.arange(len(starts)), num_tokens - 1]
        no_drafts = Drafts(jnp.zeros((len(starts), 0), jnp.int32))
        is_done = (starts + num_tokens == requests.length) & (num_tokens > 0)
        result, num_fallbacks = self._verify(
            weights, last[:, None], no_drafts, requests, grammar_bitmask, is_done
        )
        is_known = is_done & (known_tokens >= 0)
        result = dataclasses.replace(
            result,
            token_ids=jnp.where(is_known[:, None], known_tokens[:, None], result.token_ids),
            num_sampled=jnp.where(is_known, 1, result.num_sampled),
            num_rejected=jnp.where(is_known, 0, result.num_rejected),
            status=jnp.where(is_known, 0, result.status),
        )
        prompt_logprobs = score_tokens(
            lambda hidden: self._logits(weights, hidden),
            output.hidden,
            jnp.take_along_axis(requests.token_ids, batch.positions + 1, axis=1, mode="clip"),
            jnp.where(batch.slot_mapping >= 0, num_logprobs[:, None], -1),
            self.config.request_capacities.max_logprobs,
        )
        state = self._finish(
            weights, state._replace(target_cache=cache), token_ids, batch, output, result, is_prefill=True
        )
        steps = jax.tree.map(lambda x: x[None], result)
        return state, Report(steps, state.slots.drafts.token_ids, num_fallbacks, prompt_logprobs)

    def _decode_rows(
        self, weights: Weights, state: State, block_tables: jax.Array, grammar_bitmask: jax.Array
    ) -> tuple[State, VerifyOutput, jax.Array]:
        """One step. A draft with an infinite embedding can spoil the positions before it, since attention
        multiplies it by 0. Such a step emits nothing, and is redone with one more draft withheld from the
        target. The drafts are still verified, so the result is that of a strictly causal model.
        """
        requests, is_decoding, drafts, num_withheld = state.slots
        starts = requests.length - 1
        newest = jnp.take_along_axis(requests.token_ids, starts[:, None], axis=1, mode="clip")
        token_ids = jnp.concatenate([newest, drafts.token_ids], axis=1)
        num_tokens = jnp.where(is_decoding, (token_ids >= 0).sum(axis=1), 0)
        num_read = jnp.maximum(num_tokens - num_withheld, is_decoding)
        token_ids, width = jnp.maximum(token_ids, 0), token_ids.shape[1]
        batch, read_batch = (
            PagedBatch.of(starts, count, block_tables, width=width, block_size=self.config.block_size)
            for count in (num_tokens, num_read)
        )
        output, cache = self.target.forward(weights.target, state.target_cache, token_ids, read_batch)
        is_withheld = (batch.slot_mapping != read_batch.slot_mapping)[:, :, None]
        is_spoiled = (num_read > 1) & ~jnp.isfinite(output.hidden[:, 0]).all(axis=1)
        hidden = jnp.where(is_withheld, jnp.nan, output.hidden)
        output = jax.tree.map(lambda x: jnp.where(is_withheld, 0, x), output)  # or a head would be spoiled
        emits = is_decoding & ~is_spoiled
        result, num_fallbacks = self._verify(weights, hidden, drafts, requests, grammar_bitmask, emits)
        state = self._finish(
            weights, state._replace(target_cache=cache), token_ids, batch, output, result, is_prefill=False
        )
        slots = state.slots._replace(
            is_decoding=state.slots.is_decoding | is_spoiled,
            drafts=jax.tree.map(lambda *both: _where_rows(is_spoiled, *both), drafts, state.slots.drafts),
            num_withheld=jnp.where(is_spoiled, num_withheld + 1, 0),
        )
        return state._replace(slots=slots), result, num_fallbacks

    def _logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:  # [N, H] -> [N, >=V]
        """Padding is masked and not cut off, which would move logits between the chips of a mesh."""
        logits = self.target.logits(weights.target, hidden)
        return jnp.where(jnp.arange(logits.shape[1]) < self.target.vocab_size, logits, -jnp.inf)

    def _verify(
        self,
        weights: Weights,
        hidden: jax.Array,  # [B, K + 1, H]
        drafts: Drafts,
        requests: Request,
        grammar_bitmask: jax.Array | None,
        emits: jax.Array,  # bool[B]
    ) -> tuple[VerifyOutput, jax.Array]:  # and the number of fallback rows
        num_reqs, width = hidden.shape[:2]
        logits = self.target.logits(weights.target, hidden.reshape(num_reqs * width, -1))
        counted: Any = verify(
            logits.reshape(num_reqs, width, -1),
            drafts.token_ids,
            requests.meta,
            requests.length,
            draft_logits=drafts.logits,
            method=self.config.method if self.num_drafts else "coupled",
            grammar_bitmask=grammar_bitmask,
            logprobs_mode=self.config.logprobs_mode,
            implementation=self.config.implementation,
            in_prefill=~emits,
            mesh=self.target.mesh,
            vocab_axis=parallel.axes_of(self.target.mesh),
            count_fallbacks=True,
        )
        return counted[0], counted[1].sum()

    def _finish(
        self,
        weights: Weights,
        state: State,
        input_ids: jax.Array,
        batch: PagedBatch,
        output: ModelOutput,
        result: VerifyOutput,
        *,
        is_prefill: bool,
    ) -> State:
        """Appends the tokens that were emitted, and proposes the next drafts."""
        requests = state.slots.requests
        places = requests.length[:, None] + jnp.arange(result.token_ids.shape[1])
        places = jnp.where(result.token_ids >= 0, places, self.config.max_model_len)
        requests = requests._replace(
            token_ids=requests.token_ids.at[jnp.arange(len(places))[:, None], places].set(
                result.token_ids, mode="drop"
            ),
            length=requests.length + result.num_sampled,
            meta=requests.meta.advance(result.token_ids),
        )
        tokens_left = settings_of(requests.meta).max_tokens_left
        has_stopped = is_stop_token(requests.meta, result.token_ids).any(axis=1) | (result.status != 0)
        is_decoding = (result.num_sampled > 0) & (tokens_left > 0) & ~has_stopped
        slots = Slots(requests, is_decoding, state.slots.drafts, jnp.zeros_like(requests.length))
        if self.proposer is None or self.num_drafts == 0:
            return state._replace(slots=slots)

        # Where "auto" has chosen a K of 0, the proposer still runs, to keep its cache right.
        rows, k = jnp.arange(len(input_ids)), slots.drafts.token_ids.shape[1]
        step = TargetStep(
            batch=batch,
            input_ids=input_ids,
            last_hidden=output.hidden,
            aux_hidden=output.aux,
            num_sampled=result.num_sampled,
            num_rejected=result.num_rejected,
            last_sampled=requests.token_ids[rows, requests.length - 1],
            next_prefill_tokens=requests.token_ids[rows, batch.sequence_lengths],
            max_drafts=jnp.where(is_decoding, tokens_left - 1, 0),
            token_ids=requests.token_ids,
            scopes=requests.scope,
            is_prefill=is_prefill,
            block_size=self.config.block_size,
            max_model_len=self.config.max_model_len,
        )
        sampler = DraftSampler(
            meta=requests.meta,
            positions=requests.length,
            num_speculative_tokens=k,
            method=self.config.method,
            implementation=self.config.implementation,
            mesh=self.target.mesh,
        )
        drafts, proposer_cache = self.proposer.propose(weights.proposer, state.proposer_cache, step, sampler)
        is_usable = (drafts.token_ids >= 0) & (drafts.token_ids < self.target.vocab_size)
        is_usable = leading_run(is_usable) & (jnp.arange(k) < step.room_for_drafts[:, None])
        drafts = drafts._replace(token_ids=jnp.where(is_usable, drafts.token_ids, -1))
        return State(slots._replace(drafts=drafts), state.target_cache, proposer_cache)


def _with_width(slots: Slots, k: int) -> Slots:
    """Cuts or pads the drafts. K varies only under "coupled", where they come without logits."""
    kept = slots.drafts.token_ids[:, :k]
    token_ids = jnp.pad(kept, ((0, 0), (0, k - kept.shape[1])), constant_values=-1)
    return slots._replace(drafts=slots.drafts._replace(token_ids=token_ids))


def _where_rows(condition: jax.Array, chosen: jax.Array, others: jax.Array) -> jax.Array:
    return jnp.where(condition.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, others)


def _take(rows: Any, indices: jax.Array) -> Any:
    return jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), rows)


def _put(rows: Any, indices: jax.Array, new_rows: Any) -> Any:
    return jax.tree.map(lambda x, new: x.at[indices].set(new, mode="drop"), rows, new_rows)
