"""Runs vLLM's own engine. Each gets a process, forked from one that has done the slow imports."""

import concurrent.futures
import dataclasses
import importlib
import multiprocessing
import os
import traceback

import jax
import pydantic

from tests.integrations.real_vllm.expected import REASONING, Answer
from tests.integrations.real_vllm.tiny_models import MAX_LENGTH
from tpu_spec.compilation.compile_counter import record_compiles

SETTINGS = {
    "dtype": "float32",
    "max_model_len": MAX_LENGTH,
    "max_num_seqs": 5,
    "max_num_batched_tokens": 32,
    "block_size": 16,
}
PREEMPTING = {"num_gpu_blocks_override": 12}
SMALL_LISTS = {  # they make a step on a CPU several times faster
    "max_logit_bias": 8,
    "max_stop_token_ids": 8,
    "max_bad_words_tokens": 128,
    "max_bad_word_length": 4,
}
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["vllm.entrypoints.llm", "tpu_inference.worker.tpu_worker", __name__])


@dataclasses.dataclass
class Run:
    answers: list[Answer]
    counters: dict[str, int]  # vLLM's metrics
    late_compiles: list[str]  # those that the plug-in caused after start-up


def run(model, requests, **options):
    """Serves the requests with the plug-in on. `options` are those of `_run`, and vLLM's own."""
    with concurrent.futures.ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(_run, model, requests, **options).result()


def _run(model, requests, *, without=None, warms_up=False, before_step=None, variables=(), **settings):
    """`without` names a module of the plug-in to leave out. `before_step(llm, index)` may interfere."""
    os.environ.update(
        TPU_SPEC_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", SKIP_JAX_PRECOMPILE="0" if warms_up else "1"
    )
    os.environ.update(variables)
    os.environ["MIN_TOKEN_BUCKET"] = "32"  # one size to compile
    devices = settings.get("tensor_parallel_size", 1) * settings.get("data_parallel_size", 1)
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)  # the engines share most programs
    if without:
        importlib.import_module(f"tpu_spec.integrations.vllm.{without}").install = lambda: None
    from vllm import LLM
    from vllm.config import ReasoningConfig

    settings.setdefault("additional_config", {"tpu_spec": SMALL_LISTS})
    settings |= {"enable_trace_replay": True, "reasoning_config": ReasoningConfig(**REASONING)}
    try:
        llm = LLM(model, disable_log_stats=False, **SETTINGS | settings)
    except pydantic.ValidationError as error:  # it cannot be pickled
        raise ValueError(error.errors()[0]["msg"]) from None
    engine, outputs, late_compiles = llm.llm_engine, {}, []
    try:
        with record_compiles(lambda name, _: late_compiles.extend([name] * _is_called_by_plug_in())):
            for index, request in enumerate(requests):
                # The ids sort in another order than the requests arrive in.
                engine.add_request(str(-index), {"prompt_token_ids": request["prompt"]}, _params(request))
            for index in range(100_000):
                if not engine.has_unfinished_requests():
                    break
                if before_step:
                    before_step(llm, index)
                outputs |= {output.request_id: output for output in engine.step()}
        counters = {
            each.name.removeprefix("vllm:"): getattr(each, "value", None) for each in llm.get_metrics()
        }
    finally:
        engine.engine_core.shutdown()
    return Run([_answer(outputs[str(-index)]) for index in range(len(requests))], counters, late_compiles)


def _is_called_by_plug_in():
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    callers = [path for path in paths if "/tpu_inference/" in path or "/integrations/vllm/" in path]
    return bool(callers) and "/integrations/vllm/" in callers[0]


def _params(request):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    given = {name: value for name, value in request.items() if name not in ("prompt", "regex")}
    grammar = StructuredOutputsParams(regex=request["regex"]) if "regex" in request else None
    return SamplingParams(structured_outputs=grammar, **given)


def _answer(output):
    def plain(logprobs):
        return [{token: each.logprob for token, each in place.items()} for place in logprobs or () if place]

    (only,) = output.outputs
    logprobs = plain(only.logprobs), plain(output.prompt_logprobs)
    mask = only.sampling_mask and only.sampling_mask.token_ids
    ranks = [place[token].rank for token, place in zip(only.token_ids, only.logprobs or (), strict=False)]
    return Answer(list(only.token_ids), *logprobs, only.finish_reason, only.stop_reason, mask, ranks)
