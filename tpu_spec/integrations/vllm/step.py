"""Draws a step's tokens before the runner would, and hands them to it where it calls its own sampler."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from tpu_inference.layers.jax.sample.rejection_sampler import RejectionSampler
from tpu_inference.runner import tpu_runner
from tpu_inference.runner.tpu_runner import TPUModelRunner

from tpu_spec.integrations.vllm import failures, outputs, prompt_logprobs
from tpu_spec.integrations.vllm.fixes import grammars
from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.sampler import Drawn, Sampler, sampler_of

# Among the arguments of the runner's `_sample_from_logits`.
_LOGITS, _ALL_HIDDEN_STATES, _ALL_LOGITS = 5, 12, 13


@dataclasses.dataclass
class StepMetadata:
    """Stands in for the runner's sampling metadata, which copies parameters to the device in each step."""

    req_indices_dp: dict[int, list[int]]
    token_ids: jax.Array | None = None
    do_sampling: bool = False  # so the runner splits no key, and processes no logits
    logprobs: bool = False  # `outputs` adds them

    @classmethod
    def from_input_batch(
        cls, mesh: Any, input_batch: Any, padded_num_reqs: int, req_indices_dp: Any, sharding: Any = None
    ) -> Self:
        return cls(req_indices_dp)


class _NoLogits:
    """The runner has no more use for the logits, and must neither convert nor gather them."""

    def astype(self, dtype: Any) -> Self:
        return self


def install() -> None:
    tpu_runner.TPUSupportedSamplingMetadata = StepMetadata
    around(TPUModelRunner, "_execute_model", _execute_model)
    around(TPUModelRunner, "_sample_from_logits", _sample_from_logits)
    around(tpu_runner, "sample", lambda _, rng, mesh, logits, metadata, **how: (metadata.token_ids, logits))
    around(RejectionSampler, "__call__", lambda *_, sampling_metadata, **rest: sampling_metadata.token_ids)


def _execute_model(execute: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any) -> Any:
    """Drops the histories that have ended, or that the scheduler has cut short."""
    if runner.is_last_rank and not runner.is_pooling_model:
        slots, cached = sampler_of(runner).slots, scheduler_output.scheduled_cached_reqs
        slots.finish(scheduler_output.finished_req_ids)
        slots.release(request.req_id for request in scheduler_output.scheduled_new_reqs)
        slots.release(sorted(cached.resumed_req_ids))
        states, counts = runner.requests, zip(cached.req_ids, cached.num_output_tokens, strict=True)
        slots.release([req_id for req_id, count in counts if count < len(states[req_id].output_token_ids)])
    return execute(runner, scheduler_output, *args)


def _sample_from_logits(finish_step: Callable[..., Any], runner: Any, *args: Any) -> Any:
    scheduler_output, _, metadata, input_ids, _, logits, _, spec_metadata, *_ = args
    with runner.maybe_forbid_compile:
        drawn = _draw(runner, scheduler_output, metadata, input_ids, logits, spec_metadata)
    metadata.token_ids, given = drawn.token_ids, list(args)
    given[_LOGITS], given[_ALL_LOGITS] = _NoLogits(), prompt_logprobs.Logits(runner, args[_ALL_HIDDEN_STATES])
    runner._select_from_array_fn = lambda logits, *indices: logits
    try:
        output = finish_step(runner, *given)
    finally:
        del runner._select_from_array_fn
    slots = sampler_of(runner).slots
    return failures.marked(outputs.completed(output, drawn, slots), drawn, slots.slot_of)


def _draw(
    runner: Any,
    scheduler_output: Any,
    metadata: StepMetadata,
    input_ids: jax.Array,
    logits: jax.Array,
    spec_metadata: Any,
) -> Drawn:
    sampler = begin_step(runner, metadata, scheduler_output)
    if spec_metadata is None:
        return sampler.sample(logits)
    draft_token_ids = runner._extract_draft_token_ids(
        input_ids, spec_metadata.final_logits_indices, spec_metadata.target_logits_indices
    )
    required = grammars.masked_drafts(runner, scheduler_output)
    counts = spec_metadata.draft_lengths_cpu
    return sampler.verify(logits, draft_token_ids, counts, required)


def begin_step(runner: Any, metadata: StepMetadata, scheduler_output: Any) -> Sampler:
    sampler, req_ids = sampler_of(runner), runner.input_batch.req_ids
    by_rank = {rank: [req_ids[i] for i in indices] for rank, indices in metadata.req_indices_dp.items()}
    sampler.begin_step(by_rank, runner.requests, scheduler_output.num_scheduled_tokens)
    return sampler
