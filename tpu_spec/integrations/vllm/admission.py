"""Refuses, in the front end, the modes and requests that could not be served rightly.

An error in the worker would stop every request, so nothing that passes here may raise there.
"""

import json
from collections.abc import Callable
from typing import Any

from tpu_inference.platforms.tpu_platform import TpuPlatform
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams as VllmSamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from tpu_spec.integrations.vllm import parameters
from tpu_spec.integrations.vllm.hooks import around, switch_off
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams

# The TPU runner reads none of these, so one is refused unless `SamplingParams` has it.
_IGNORED_PARAMETERS = (
    "logprob_token_ids",
    "prompt_logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


class Refusal(VLLMValidationError, ValueError):
    """vLLM's server answers this with a 400 and its text. A plain `ValueError` gets a bare 500."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        VLLMValidationError.__init__(self, message, parameter=parameter)


def install() -> None:
    check_config = TpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        _check_modes(vllm_config)
        check_config(cls, vllm_config)

    TpuPlatform.check_and_update_config = classmethod(check_and_update_config)
    around(InputProcessor, "process_inputs", _process_inputs)
    # All that these do is refuse seeds, and under speculation min_p and logit_bias.
    switch_off(TpuPlatform, "validate_request")
    switch_off(VllmSamplingParams, "_validate_spec_decode")


def _check_modes(config: Any) -> None:
    parameters.capacities_of(config)
    if config.additional_config.get("enable_continue_decode"):
        if config.scheduler_config.async_scheduling:
            _refuse_mode("enable_continue_decode with async scheduling", "Add --no-async-scheduling.")
        if config.speculative_config:
            _refuse_mode("enable_continue_decode with speculative decoding", "Choose one of them.")
    if model := config.model_config:
        if model.logprobs_mode.endswith("_logits"):
            _refuse_mode(f"--logprobs-mode {model.logprobs_mode}", "Use raw_logprobs or processed_logprobs.")
        if model.logits_processors:
            _refuse_mode("--logits-processors", "Start vLLM without it.")


def _refuse_mode(mode: str, remedy: str) -> None:
    raise ValueError(f"tpu-spec refuses {mode}, because vLLM on TPU gives wrong results with it. {remedy}")


def _process_inputs(process_inputs: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the finished request has its bad words as tokens, and the model's own stop tokens."""
    request = process_inputs(processor, *args, **kwargs)
    if request.sampling_params is not None:  # a pooling request has none
        _check_runner_can_serve(request.sampling_params, processor.vllm_config)
        _check_sampler_can_serve(request.sampling_params, processor.vllm_config)
    return request


def _check_runner_can_serve(params: Any, config: Any) -> None:
    for name in _IGNORED_PARAMETERS:
        if name not in parameters.SAMPLER_FIELDS and getattr(params, name, None) is not None:
            raise Refusal(f"vLLM on TPU does not implement {name}. Leave it out.", parameter=name)
    if params.prompt_logprobs is not None and (
        config.speculative_config or config.model_config.is_multimodal_model
    ):
        raise Refusal(
            "vLLM on TPU gives no prompt_logprobs with speculative decoding or a multimodal model. Leave it"
            " out, with echo, or use a server of a text model that has no --speculative-config.",
            parameter="prompt_logprobs",
        )
    if params.structured_outputs is not None and config.sharding_config.total_dp_size > 1:
        raise Refusal(
            "vLLM on TPU has no structured outputs with data parallelism inside one engine. Leave out"
            " structured_outputs and response_format, or use a server that has no data parallelism.",
            parameter="structured_outputs",
        )


def _check_sampler_can_serve(vllm_params: Any, config: Any) -> None:
    vocab_size, capacities = config.model_config.get_vocab_size(), parameters.capacities_of(config)
    try:
        params = parameters.convert(vllm_params, vocab_size)
        _check_capacities(params, capacities)
        HostBatch(1, vocab_size, capacities).add(0, params, prompt_token_ids=())
    except ValueError as error:
        raise Refusal(str(error)) from None


def _check_capacities(params: SamplingParams, capacities: Capacities) -> None:
    needs = {
        "max_logit_bias": ("logit_bias", len(params.logit_bias or ())),
        "max_stop_token_ids": ("stop_token_ids, with min_tokens,", len(params.stop_token_ids or ())),
        "max_bad_words_tokens": ("bad_words, as tokens,", sum(map(len, params.bad_words_token_ids or ()))),
    }
    for name, (what, count) in needs.items():
        if count > (limit := getattr(capacities, name)):
            raise ValueError(
                f"{what} has {count} entries, but this server takes {limit}. Send fewer, or start vLLM with"
                f" --additional-config '{json.dumps({parameters.CONFIG_KEY: {name: count}})}'."
            )
    length, limit = max(map(len, params.bad_words_token_ids or ()), default=0), capacities.max_bad_word_length
    if length > limit:
        raise ValueError(f"One of bad_words has {length} tokens, but this server takes {limit}. Shorten it.")
