"""Times the decoding programs on made-up requests, for `num_speculative_tokens="auto"`."""

import time

import jax
import numpy as np

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.devices import from_first_host
from tpu_spec.runtime.runner import Runner

_CONTEXT_TOKENS = 256
_NUM_ROUNDS = 4
_SECONDS_PER_CALL = 0.04


def measure_step_seconds(runner: Runner) -> dict[int, list[float]]:
    """Returns a step's time at each of `draft_widths`, by batch bucket. No request may be running."""
    config, widths, mesh = runner.step.config, runner.step.draft_widths, runner.step.target.mesh
    seconds = {}
    for bucket in config.batch_buckets:
        best, num_steps = np.full(len(widths), np.inf), 1
        for _ in range(_NUM_ROUNDS):
            times = np.array([_time_call(runner, bucket, k, num_steps) for k in widths], np.float32)
            if mesh is not None and mesh.is_multi_process:
                times = from_first_host(times)
            best = np.minimum(best, times)
            num_steps = int(np.clip(_SECONDS_PER_CALL / best[0], 1, config.num_steps))
        # Disturbances only add time, and a narrower step is never truly slower.
        seconds[bucket] = np.minimum.accumulate(best[::-1])[::-1].tolist()
    runner.clear()
    return seconds


def _time_call(runner: Runner, num_reqs: int, k: int, num_steps: int) -> float:
    config, vocab_size = runner.step.config, runner.step.target.vocab_size
    length = min(_CONTEXT_TOKENS, config.max_model_len // 2)
    batch = HostBatch(1, vocab_size, config.request_capacities)
    batch.add(0, SamplingParams(seed=0, max_tokens=config.max_model_len - length))
    # Random tokens, so that a lookup does not spare a draft head its work.
    prompts = np.random.default_rng(0).integers(0, vocab_size, (num_reqs, length), np.int32)
    tables = np.arange(num_reqs * config.blocks_per_sequence, dtype=np.int32) % config.pool_size
    runner.start_without_prefill(prompts, batch)
    started = time.perf_counter()
    report = runner.decode(range(num_reqs), tables.reshape(num_reqs, -1), k, num_steps, None)
    num_sampled = jax.device_get(report.steps.num_sampled)
    return (time.perf_counter() - started) / max(int(num_sampled.any(axis=1).sum()), 1)
