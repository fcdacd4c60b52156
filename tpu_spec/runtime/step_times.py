"""Times the decoding programs on made-up requests, for `num_speculative_tokens="auto"`."""

import time

import numpy as np

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.devices import from_first_host
from tpu_spec.runtime.runner import Runner

_CONTEXT_TOKENS = 256
_NUM_ROUNDS = 4
# Several calls in a row, where steps are short: in serving, a launch hides behind the call before it.
_SECONDS_PER_TRY, _MOST_CALLS = 0.06, 8


def measure_step_seconds(runner: Runner) -> dict[int, list[float]]:
    """Returns a step's time at each of `draft_widths`, by batch bucket. No request may be running."""
    config, widths, mesh = runner.step.config, runner.step.draft_widths, runner.step.target.mesh
    seconds = {}
    for bucket in config.batch_buckets:
        best, num_steps = np.full(len(widths), np.inf), 1
        for _ in range(_NUM_ROUNDS):
            times = np.array([_time_steps(runner, bucket, k, num_steps) for k in widths], np.float32)
            if mesh is not None and mesh.is_multi_process:
                times = from_first_host(times)
            best = np.minimum(best, times)
            num_steps = int(np.clip(_SECONDS_PER_TRY / best[0], 1, _MOST_CALLS * config.num_steps))
        # Disturbances only add time, and a narrower step is never truly slower.
        seconds[bucket] = np.minimum.accumulate(best[::-1])[::-1].tolist()
    runner.clear()
    return seconds


def _time_steps(runner: Runner, num_reqs: int, k: int, num_steps: int) -> float:
    config, vocab_size = runner.step.config, runner.step.target.vocab_size
    length = min(_CONTEXT_TOKENS, config.max_model_len // 2)
    batch = HostBatch(1, vocab_size, config.request_capacities)
    batch.add(0, SamplingParams(seed=0, max_tokens=config.max_model_len - length))
    # Random tokens, so that a lookup does not spare a draft head its work.
    prompts = np.random.default_rng(0).integers(0, vocab_size, (num_reqs, length), np.int32)
    tables = np.arange(num_reqs * config.blocks_per_sequence, dtype=np.int32) % config.pool_size
    runner.start_without_prefill(prompts, batch)
    started, slots, most = time.perf_counter(), range(num_reqs), config.num_steps
    reports = [
        runner.decode(slots, tables.reshape(num_reqs, -1), k, min(num_steps - done, most), None).send()
        for done in range(0, num_steps, most)
    ]
    num_run = sum(report.on_host().num_steps_run for report in reports)
    return (time.perf_counter() - started) / max(num_run, 1)
