"""Times the vLLM plug-in's own work on the host, in real vLLM, for 256 running requests with penalties.

    scripts/vllm_on_cpu/run python scripts/benchmarks/vllm_host_time.py

It adds up the engine thread's CPU time inside every hook, less the time in the vLLM code that the hook wraps.
Starting a device program counts. Running it does not, as other threads do that.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from tests.integrations.real_vllm import tiny_models
from tpu_spec.integrations.vllm import hooks

NUM_REQUESTS, NUM_STEPS = 256, 20


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._around = 0.0, hooks.around

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def timed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self.counted(1, wrapper)(self.counted(-1, original), *args, **kwargs)

        self._around(owner, name, timed)

    def counted(self, sign: int, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.thread_time() - start)
            return result

        return run


def main() -> None:
    os.environ.update(TPU_SPEC_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", SKIP_JAX_PRECOMPILE="1")
    os.environ.update(VLLM_ON_CPU_MEMORY_MB="64", MIN_TOKEN_BUCKET="512", VLLM_LOGGING_LEVEL="ERROR")
    watch = Stopwatch()
    hooks.around = watch.around
    from vllm import LLM, SamplingParams
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    jax.config.update("jax_cpu_enable_async_dispatch", True)  # as on a TPU; the tokens do not matter here
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.write_target(Path(folder) / "model", tiny_models.RANDOM)
        sizes = {"max_model_len": 64, "max_num_seqs": NUM_REQUESTS, "max_num_batched_tokens": 512}
        engine = LLM(model, dtype="float32", block_size=16, **sizes).llm_engine
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.5}
    params = SamplingParams(max_tokens=60, ignore_eos=True, **penalties)

    def add(index: int) -> None:
        engine.add_request(str(index), {"prompt_token_ids": [5, 6]}, params)

    def step(replaced: int | None = None) -> float:
        if replaced is not None:
            engine.abort_request([str(replaced)])
            add(NUM_REQUESTS + replaced)
        watch.seconds = 0
        engine.step()
        return 1e3 * watch.seconds

    for index in range(NUM_REQUESTS):
        add(index)
    for _ in range(4):  # these compile
        step()
    for name, replaced in {"no request joins": [None] * NUM_STEPS, "one joins": range(NUM_STEPS)}.items():
        times = [step(index) for index in replaced]
        print(f"{name}: median {statistics.median(times):.2f} ms a step, at most {max(times):.2f} ms")
    assert engine.get_num_unfinished_requests() == NUM_REQUESTS


if __name__ == "__main__":
    main()
