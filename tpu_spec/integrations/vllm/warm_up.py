"""Compiles the plug-in's programs during vLLM's warm-up, in place of the samplers that they replace."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from tpu_inference.runner.compilation_manager import CompilationManager
from tpu_inference.spec_decode.jax.dflash import DFlashProposer
from tpu_inference.utils import to_jax_dtype
from tpu_inference.worker.tpu_worker import TPUWorker

from tpu_spec.integrations.vllm import prompt_logprobs
from tpu_spec.integrations.vllm.fixes import grammars
from tpu_spec.integrations.vllm.hooks import around, switch_off
from tpu_spec.integrations.vllm.sampler import sampler_of

_REPLACED = (
    "rejection_sampler", "structured_decoding", "gather_logprobs", "process_and_extend_logits",
    "extend_logits_simple", "select_from_array_spec_decode",
)  # fmt: skip


def install() -> None:
    for replaced in _REPLACED:
        switch_off(CompilationManager, f"_precompile_{replaced}")
    around(TPUWorker, "determine_available_memory", _after_allocating)
    around(CompilationManager, "_precompile_sampling", _precompile_sampling)
    around(DFlashProposer, "propose", _with_warmed_up_states)


def _samples(runner: Any) -> bool:
    return runner.is_last_rank and not runner.is_pooling_model


def _after_allocating(measure_memory: Callable[..., int], worker: Any) -> int:
    """The KV cache takes the memory that is free now, so the requests' histories have to be there first."""
    if _samples(worker.model_runner):
        jax.block_until_ready(sampler_of(worker.model_runner).slots.histories)
    return measure_memory(worker)


def _precompile_sampling(replaced: Callable[..., None], manager: Any) -> None:
    """The worker calls this before it allocates the KV cache, so the kernel's trial has memory to run in."""
    runner, manager._sampling_precompiled = manager.runner, True
    if _samples(runner):
        with (
            runner.maybe_setup_dummy_loras(runner.lora_config),
            jax.set_mesh(runner.mesh),
            _in_step_with_other_hosts(sampler_of(runner).programs),
        ):
            _warm_up(runner)


@contextlib.contextmanager
def _in_step_with_other_hosts(programs: Any) -> Iterator[None]:
    """A host that enters a program's collective while another still compiles it can hang a TPU."""

    def compile_then_run(name: str, program: Any, *args: Any, **kwargs: Any) -> Any:
        program.lower(*args, **kwargs).compile()
        multihost_utils.sync_global_devices(name)
        return jax.block_until_ready(program(*args, **kwargs))

    jitted = {name: each for name, each in vars(programs).items() if isinstance(each, jax.stages.Wrapped)}
    if jax.process_count() > 1:
        for name, program in jitted.items():
            setattr(programs, name, functools.partial(compile_then_run, name, program))
    try:
        yield
    finally:
        vars(programs).update(jitted)


def _warm_up(runner: Any) -> None:
    sampler, num_ranks = sampler_of(runner), runner.dp_size
    sampler.slots.warm_up()
    prompt_logprobs.warm_up(runner)
    for num_rows, request_counts in _buckets(runner).items():
        logits = _blank_logits(runner, num_rows * num_ranks)
        grammars.warm_up(runner, logits)
        if not runner.speculative_config:
            sampler.sample(logits)
            continue
        drafts = jnp.zeros(len(logits), jnp.int32, device=sampler.axes.by_rank)
        for num_reqs in request_counts:
            sampler.verify(logits, drafts, np.zeros(num_reqs * num_ranks, np.int32), {})


def _with_warmed_up_states(
    propose: Callable[..., Any],
    proposer: Any,
    kv_caches: Any,
    input_ids: jax.Array,
    attn_metadata: Any,
    last_token_indices: jax.Array,
    target_hidden_states: tuple[jax.Array, ...],
) -> Any:
    """vLLM warms DFlash up with states in the model's dtype, but a step always gives it bfloat16."""
    states, *rest = target_hidden_states
    as_in_a_step = (states.astype(jnp.bfloat16), *rest)
    return propose(proposer, kv_caches, input_ids, attn_metadata, last_token_indices, as_in_a_step)


def _buckets(runner: Any) -> dict[int, list[int]]:
    """Returns each padded number of rows that a rank can have, with its padded numbers of requests."""
    request_counts = runner.num_reqs_paddings_per_dp
    if not runner.speculative_config:
        return {count: [count] for count in request_counts}
    most_rows = runner.scheduler_config.max_num_seqs * (runner.speculative_config.num_speculative_tokens + 1)
    largest = min((rows for rows in runner.num_logits_paddings if rows >= most_rows), default=most_rows)
    return {rows: request_counts for rows in runner.num_logits_paddings if rows <= largest}


def _blank_logits(runner: Any, num_rows: int) -> jax.Array:
    hidden_size, dtype = runner.model_config.get_hidden_size(), to_jax_dtype(runner.model_config.dtype)
    with runner.maybe_select_dummy_loras(runner.lora_config, np.array([num_rows], np.int32)):
        logits = jax.eval_shape(
            runner.compute_logits_fn,
            runner.state_leaves,
            jax.ShapeDtypeStruct((num_rows, hidden_size), dtype),
            runner.lora_utils.extract_lora_metadata(),
        )
    return jnp.zeros(logits.shape, logits.dtype, device=sampler_of(runner).axes.logits)
