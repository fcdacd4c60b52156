"""Decides at start-up which of vLLM's modes are served. One that would be ignored or wrong is refused."""

import types
from collections.abc import Callable
from typing import Any

from tpu_inference.platforms.tpu_platform import TpuPlatform
from vllm.config import VllmConfig

from tpu_spec.integrations.vllm import parameters
from tpu_spec.integrations.vllm.hooks import around

_LEAVE_OUT = "Start vLLM without it."


def install() -> None:
    around(TpuPlatform, "check_and_update_config", _check_config)
    around(VllmConfig, "_verify_sampling_replay_config", _whatever_the_runner)
    around(VllmConfig, "_verify_trace_replay_config", _whatever_the_runner)


def _whatever_the_runner(verify: Callable[..., None], config: Any) -> None:
    """vLLM allows sampling masks and traces only with the GPU runner that has them."""
    verify(types.SimpleNamespace(**vars(config), use_v2_model_runner=True))


def _check_config(update_config: Callable[..., None], vllm_config: Any) -> None:
    if vllm_config.model_config:
        check(vllm_config)
    update_config(vllm_config)


def check(config: Any) -> None:
    model, drafting = config.model_config, config.speculative_config
    parameters.tiers(config)
    if config.additional_config.get("enable_continue_decode"):
        if config.scheduler_config.async_scheduling:
            _refuse("enable_continue_decode with async scheduling", "Add --no-async-scheduling.")
        if drafting:
            _refuse("enable_continue_decode with speculative decoding", "Choose one of them.")
    if model.max_logprobs == -1:
        _refuse("--max-logprobs -1", "Give a number: every step has room for that many.")
    if model.logits_processors:
        _refuse("--logits-processors", _LEAVE_OUT)
    if model.use_fp64_gumbel:
        _refuse("--use-fp64-gumbel", _LEAVE_OUT)
    if config.watermark_config is not None:
        _refuse("--watermark-config", _LEAVE_OUT)
    if drafting and drafting.rejection_sample_method not in ("standard", "block"):  # those two are exact
        _refuse(f"rejection_sample_method={drafting.rejection_sample_method!r}", _LEAVE_OUT)
    if drafting and drafting.enable_adaptive_verification:
        _refuse("enable_adaptive_verification", _LEAVE_OUT)


def _refuse(mode: str, remedy: str) -> None:
    raise ValueError(f"tpu-spec refuses {mode}, because vLLM on TPU gives wrong results with it. {remedy}")
