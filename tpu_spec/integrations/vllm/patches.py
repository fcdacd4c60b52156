"""Puts these parts in place of tpu-inference's. It starts no JAX back end, as that claims the TPU."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from tpu_inference.layers.jax.sample import rejection_sampler, sampling, sampling_metadata
from tpu_inference.logger import init_logger
from tpu_inference.platforms.tpu_platform import TpuPlatform
from tpu_inference.runner import decode_loop
from tpu_inference.runner.input_batch import InputBatch
from tpu_inference.spec_decode.jax import utils as spec_decode_utils
from vllm import sampling_params

from tpu_spec.integrations.vllm import admission, batch, sampler, speculation


@functools.cache
def apply() -> None:
    _replace(sampling.sample, sampler.sample)
    _replace(sampling_metadata.TPUSupportedSamplingMetadata, batch.SamplingMetadata)
    _replace(rejection_sampler.RejectionSampler, speculation.RejectionSampler)
    _replace(spec_decode_utils.process_and_extend_logits, speculation.process_and_extend_logits)
    _replace(decode_loop.continue_decode, _numbering_steps(decode_loop.continue_decode))
    _record_requests()
    _check_requests()
    init_logger("tpu_inference.tpu_spec").info("Sampling and verification are done by tpu-spec.")


def _replace(old: Any, new: Any) -> None:
    """Rebinds the defining module, and every loaded one that has imported the name."""
    name = old.__name__
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == "tpu_inference" and vars(module).get(name) is old:
            setattr(module, name, new)


def _numbering_steps(continue_decode: Callable[..., Any]) -> Callable[..., Any]:
    """The loop tells `sample` nothing of its step but the step's key, so the metadata gets every key."""
    signature = inspect.signature(continue_decode)

    @functools.wraps(continue_decode)
    def run(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        keys, _ = decode_loop._split_rngs(
            given["rng"], given["static_max_decode_steps"], given["max_decode_steps"]
        )
        num_rows = len(given["init_state"].current_tokens)
        given["sampling_metadata"] = given["sampling_metadata"].for_loop(given["mesh"], num_rows, keys)
        return continue_decode(**given)

    return run


def _record_requests() -> None:
    init, add_request = InputBatch.__init__, InputBatch.add_request

    @functools.wraps(init)
    def recording_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        batch.track(self)

    @functools.wraps(add_request)
    def recording_add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        batch.record(self, request)
        if getattr(request.sampling_params, "allowed_token_ids", None):
            # tpu-inference raises a TypeError while it builds a mask that it never reads.
            params = request.sampling_params
            request.sampling_params = copy.copy(params)
            request.sampling_params.allowed_token_ids = None
            try:
                add_request(self, request, *args, **kwargs)
            finally:
                request.sampling_params = params
        else:
            add_request(self, request, *args, **kwargs)

    InputBatch.__init__, InputBatch.add_request = recording_init, recording_add_request


def _check_requests() -> None:
    check_config, server = TpuPlatform.check_and_update_config.__func__, admission.Server()

    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        nonlocal server
        check_config(cls, vllm_config)
        server = admission.Server.of(vllm_config)

    def validate_request(cls: type, processed_inputs: Any, params: Any) -> None:
        if isinstance(params, sampling_params.SamplingParams):
            admission.check(params, server)

    TpuPlatform.check_and_update_config = classmethod(check_and_update_config)
    TpuPlatform.validate_request = classmethod(validate_request)
    # All that this does is refuse min_p and logit_bias, which vLLM's own verifier cannot honour.
    sampling_params.SamplingParams._validate_spec_decode = lambda self, speculative_config: None
