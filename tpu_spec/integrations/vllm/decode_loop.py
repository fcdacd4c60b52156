"""Samples inside the on-device loop of `enable_continue_decode`.

The loop carries nothing from one of its steps to the next. So a batch that reads its own tokens, as for a
penalty or a bad word, takes ordinary steps. So does one that returns sampling masks.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from tpu_inference.layers.jax.sample import sampling
from tpu_inference.runner import compilation_manager, decode_loop, tpu_runner
from tpu_inference.runner.compilation_manager import CompilationManager
from tpu_inference.runner.tpu_runner import TPUModelRunner
from tpu_inference.utils import safe_device_get

from tpu_spec.integrations.vllm import outputs, step
from tpu_spec.integrations.vllm.histories import append, take
from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.programs import LogprobColumns, Programs
from tpu_spec.integrations.vllm.sampler import sampler_of
from tpu_spec.metadata.params import output_readers
from tpu_spec.metadata.sampling_metadata import settings_of, with_settings
from tpu_spec.serving.table import Table

# The runner that is calling the loop, and its step, which is None in warm-up.
_caller: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar("caller")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LoopMetadata:
    histories: Table
    slots: jax.Array  # i32[B]
    step_keys: jax.Array  # the loop tells its sampler nothing of the step but the step's key
    eos_token_id: int = dataclasses.field(metadata={"static": True})
    programs: Programs = dataclasses.field(metadata={"static": True})
    logprobs: ClassVar[bool] = True  # so one loop serves all batches; the sampler skips what none asks for


def install() -> None:
    around(TPUModelRunner, "_execute_model", _choose_loop)
    around(TPUModelRunner, "_execute_continue_decode", _calling)
    around(CompilationManager, "_precompile_continue_decode", _warm_up)
    around(tpu_runner, "continue_decode", _run_loop)
    around(compilation_manager, "continue_decode", _run_loop)
    around(sampling, "compute_and_gather_logprobs", lambda _, from_sample, *rest: from_sample)


def _choose_loop(execute: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any) -> Any:
    if runner.vllm_config.additional_config.get("enable_continue_decode"):
        cached = scheduler_output.scheduled_cached_reqs
        needs_steps = scheduler_output.scheduled_new_reqs or runner.model_config.return_sampling_mask
        runner.enable_continue_decode = not needs_steps and all(
            _can_loop(runner.requests[req_id], num_computed)
            for req_id, num_computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        )
    return execute(runner, scheduler_output, *args)


def _can_loop(state: Any, num_computed: int) -> bool:
    """`min_tokens` needs only the number of tokens, which `_sample` works out."""
    return num_computed + 1 >= state.num_tokens and output_readers(state.sampling_params) <= {"min_tokens"}


def _warm_up(precompile: Callable[..., None], manager: Any) -> None:
    precompile(manager)
    _calling(lambda *_: manager._flush_compilations(), manager.runner, None)


def _calling(function: Callable[..., Any], runner: Any, scheduler_output: Any) -> Any:
    context = contextvars.copy_context()
    context.run(_caller.set, (runner, scheduler_output))
    return context.run(function, runner, scheduler_output)


def _run_loop(loop: Callable[..., Any], **given: Any) -> Any:
    (runner, scheduler_output), metadata = _caller.get(), given["sampling_metadata"]
    sampler = step.begin_step(runner, metadata, scheduler_output) if scheduler_output else sampler_of(runner)
    histories, programs, eos = sampler.slots.histories, sampler.programs, given["eos_token_id"]
    slots = sampler.slots_of_rows(len(given["init_state"].current_tokens))
    keys, _ = decode_loop._split_rngs(
        given["rng"], given["static_max_decode_steps"], given["max_decode_steps"]
    )
    on_device = jax.device_put(slots, programs.axes.whole)
    given |= {
        "sample_fn": _sample,
        "sampling_metadata": _LoopMetadata(histories, on_device, keys, (*eos, 0)[0], programs),
        # In this mode the loop takes its logprobs from the second result of `_sample`.
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": programs.tiers[0].max_logprobs,
    }
    *results, logprobs = loop(**given)
    token_ids, _, final_state, *_ = results
    sampler.slots.histories = append_loop(
        histories, slots, token_ids, final_state.step_counter, eos, programs
    )
    if not (counts := sampler.slots.num_logprobs.values()):
        return *results, None
    return *results, outputs.listed(LogprobColumns(*safe_device_get(logprobs[:3])), max(counts))


def _sample(
    key: jax.Array, mesh: Any, logits: jax.Array, metadata: _LoopMetadata, allow_distributed_sampling: bool
) -> tuple[jax.Array, LogprobColumns]:
    is_this_step = jnp.all(jax.random.key_data(metadata.step_keys) == jax.random.key_data(key)[None], axis=1)
    index = jnp.argmax(is_this_step).astype(jnp.int32)
    programs = metadata.programs
    meta = take(metadata.histories, metadata.slots, programs.tiers[0]).meta  # no request here has a penalty
    before = settings_of(meta)
    min_tokens_left = jnp.maximum(before.min_tokens_left - index, 0)
    meta = with_settings(meta, min_tokens_left=min_tokens_left, position=before.position + index)
    drawn = programs.axes.sample(logits, Table(meta), **programs.outputs)
    token_ids = jnp.where(drawn.token_ids >= 0, drawn.token_ids, metadata.eos_token_id)
    return token_ids, LogprobColumns.of(token_ids, drawn.logprobs)


@functools.partial(jax.jit, static_argnames=("eos_token_ids", "programs"), donate_argnames="histories")
def append_loop(
    histories: Table,
    slots: jax.Array,  # i32[B]
    token_ids: jax.Array,  # i32[steps, B]
    num_steps: jax.Array,
    eos_token_ids: tuple[int, ...],
    programs: Programs,
) -> Table:
    """Appends what the runner keeps: each row's tokens up to its first end token."""
    is_eos = jnp.isin(token_ids, jnp.array(eos_token_ids, jnp.int32)).astype(jnp.int32)
    is_kept = (jnp.cumsum(is_eos, axis=0) == is_eos) & (jnp.arange(len(token_ids)) < num_steps)[:, None]
    appended = append(histories, slots, programs.tiers[:1], jnp.where(is_kept, token_ids, -1).T)
    return jax.lax.with_sharding_constraint(appended, programs.axes.whole)
