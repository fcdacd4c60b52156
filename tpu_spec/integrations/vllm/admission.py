"""Refuses, in the front end, the requests that could not be served rightly.

An error in the worker would stop every request, so nothing that passes here may raise there.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from tpu_inference.platforms.tpu_platform import TpuPlatform
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams as VllmSamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from tpu_spec.integrations.vllm import parameters
from tpu_spec.integrations.vllm.hooks import around, switch_off
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams


class Refusal(VLLMValidationError, ValueError):
    """vLLM's server answers this with a 400 and its text. A plain `ValueError` gets a bare 500."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        VLLMValidationError.__init__(self, message, parameter=parameter)


def install() -> None:
    around(InputProcessor, "process_inputs", _process_inputs)
    around(InputProcessor, "_validate_params", _as_the_clients_error)
    # All that these do is refuse seeds, and under speculation min_p, logit_bias and traces.
    switch_off(TpuPlatform, "validate_request")
    switch_off(VllmSamplingParams, "_validate_spec_decode")
    around(
        VllmSamplingParams,
        "_validate_trace_replay",
        lambda check, params, model, _: check(params, model, None),
    )


@functools.cache
def refused_fields() -> dict[str, Any]:
    """Returns the default of each field of vLLM's that nothing here would read, a newer release's too."""
    defaults, known = VllmSamplingParams(), parameters.HONOURED_FIELDS | parameters.FIELDS_LEFT_TO_VLLM
    public = (name for name in defaults.__struct_fields__ if not name.startswith("_"))
    return {name: getattr(defaults, name) for name in public if name not in known}


def _as_the_clients_error(check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some of vLLM's own checks, as of a trace, raise a plain `ValueError` too."""
    try:
        return check(*args, **kwargs)
    except VLLMValidationError:
        raise
    except ValueError as error:
        raise Refusal(str(error)) from None


def _process_inputs(process_inputs: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the finished request has its bad words as tokens, and the model's own stop tokens."""
    request = process_inputs(processor, *args, **kwargs)
    if request.sampling_params is not None:  # a pooling request has none
        _check_runner_can_serve(request, processor.vllm_config)
        _as_the_clients_error(_check_sampler_can_serve, request.sampling_params, processor.vllm_config)
    return request


def _check_runner_can_serve(request: Any, config: Any) -> None:
    params = request.sampling_params
    for name, default in refused_fields().items():
        if not np.array_equal(getattr(params, name), default):
            raise Refusal(f"vLLM on TPU does not implement {name}. Leave it out.", parameter=name)
    if params.prompt_logprobs is not None and request.mm_features:
        raise Refusal(
            "vLLM on TPU gives no prompt_logprobs for a prompt with images, audio or video. Leave it out,"
            " with echo.",
            parameter="prompt_logprobs",
        )
    if params.structured_outputs is not None and config.sharding_config.total_dp_size > 1:
        raise Refusal(
            "vLLM on TPU has no structured outputs with data parallelism inside one engine. Leave out"
            " structured_outputs and response_format, or use a server that has no data parallelism.",
            parameter="structured_outputs",
        )


def _check_sampler_can_serve(vllm_params: Any, config: Any) -> None:
    model, capacities = config.model_config, parameters.tiers(config)[0]
    params = parameters.convert(vllm_params, model.get_vocab_size())
    if params.trace_decode_token_ids and params.logprobs is not None and "processed" in model.logprobs_mode:
        raise ValueError(
            f"trace_decode_token_ids has no logprobs under --logprobs-mode {model.logprobs_mode}, as a forced"
            " token is the only one kept. Leave out logprobs, or use a server in a raw mode."
        )
    kept = min(params.top_k, model.get_vocab_size()) if model.return_sampling_mask else 0
    _check_capacities(params, kept, capacities)
    tags = parameters.thinking_tags(params, config)
    HostBatch(1, model.get_vocab_size(), capacities).add(0, params, prompt_token_ids=(), thinking_tags=tags)


def _check_capacities(params: SamplingParams, mask_size: int, capacities: Capacities) -> None:
    needs = {
        "max_logit_bias": ("logit_bias", len(params.logit_bias or ())),
        "max_stop_token_ids": ("stop_token_ids, with min_tokens,", len(params.stop_token_ids or ())),
        "max_bad_words_tokens": ("bad_words, as tokens,", sum(map(len, params.bad_words_token_ids or ()))),
        "max_sampling_mask": ("The sampling mask that top_k asks for", mask_size),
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
