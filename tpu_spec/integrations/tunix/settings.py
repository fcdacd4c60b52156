"""Reads Tunix's `RolloutConfig`. A field that concerns sampling is honoured, or refused by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.params import ENGINE_PARAMETERS, PARAMETERS, SamplingParams, parse_integer, parse_list

HONOURED = {
    "max_tokens_to_generate", "temperature", "top_p", "top_k", "seed", "eos_tokens", "return_logprobs",
    "max_prompt_length", "kv_cache_size", "data_type", "rollout_vllm_logprobs_mode",
    "rollout_vllm_sampling_kwargs",
}  # fmt: skip
# Each has to keep its default, and says what to do instead.
REFUSED = {
    **dict.fromkeys(
        ("tensor_parallel_size", "data_parallel_size", "expert_parallel_size"),
        "The model is spread over all the chips of the rollout's mesh",
    ),
    **dict.fromkeys(
        ("rollout_vllm_kwargs", "rollout_sglang_jax_kwargs"),
        "Give the engine's options as functools.partial(TpuSpecRollout, ...)",
    ),
}
# These say how another engine loads, places and batches its own copy of the model.
OF_OTHER_ENGINES = {
    "rollout_mapping_config",
    *(f"rollout_vllm_{name}" for name in (
        "server_mode", "model_version", "lora_config", "hbm_utilization", "init_with_random_weights",
        "tpu_backend_type", "async_scheduling", "hf_config_path", "additional_config", "enable_dp_attention",
        "delete_dst_buffers", "max_num_batched_tokens", "max_num_seqs", "reshard_chunk_size",
    )),
    *(f"rollout_sglang_jax_{name}" for name in (
        "model_version", "context_length", "mem_fraction_static", "init_with_random_weights",
        "disable_radix_cache", "enable_deterministic_sampling", "use_sort_for_toppk_minp",
        "enable_static_lora", "enable_single_process", "lora_target_modules", "max_lora_rank", "lora_scaling",
        "precompile_bs_paddings", "precompile_token_paddings", "chunked_prefill_size", "page_size",
        "load_format", "max_running_requests", "log_level",
    )),
}  # fmt: skip
# A `RolloutOutput` has no place for what these give, or they touch the prompt or the text, which are Tunix's.
_NOT_IN_A_ROLLOUT = {
    *ENGINE_PARAMETERS, "logprob_token_ids", "ignore_eos", "trace_decode_token_ids"
} - {"repetition_detection"}  # fmt: skip
_LOGPROBS_MODES = {"raw_logprobs": "raw", "processed_logprobs": "processed_logprobs"}


def sampling_params(config: Any, eos_id: int | None, more: Mapping[str, Any]) -> SamplingParams:
    """Returns a sample's parameters, with the run's seed. `more` has further fields of `SamplingParams`."""
    _refuse_unsupported(config)
    eos_tokens = parse_list("eos_tokens", () if config.eos_tokens is None else config.eos_tokens)
    fields = {
        "max_tokens": parse_integer("max_tokens_to_generate", config.max_tokens_to_generate, low=1),
        "temperature": 0 if config.top_p is None else config.temperature,  # as in Tunix's own sampler
        "top_p": 1 if config.top_p is None else config.top_p,
        "top_k": 0 if config.top_k is None else config.top_k,
        "seed": _seed(config.seed),
        "stop_token_ids": eos_tokens or ([] if eos_id is None else [eos_id]),
        "logprobs": 0 if config.return_logprobs else None,
    }
    more = {**config.rollout_vllm_sampling_kwargs, **more}
    for name in more:
        if name in fields:  # the trainer reads them there too
            raise ValueError(f"{name} cannot be a sampling keyword. Set RolloutConfig's own field for it.")
        if name not in PARAMETERS or name in _NOT_IN_A_ROLLOUT:
            raise ValueError(f"TpuSpecRollout cannot honour the sampling keyword {name}.")
    return SamplingParams(**fields, **more)


def logprobs_mode(config: Any) -> str:
    if (mode := config.rollout_vllm_logprobs_mode) not in _LOGPROBS_MODES:
        raise ValueError(f"rollout_vllm_logprobs_mode={mode!r} must be {' or '.join(_LOGPROBS_MODES)}.")
    return _LOGPROBS_MODES[mode]


def _refuse_unsupported(config: Any) -> None:
    """A field that a later Tunix or a subclass adds may concern sampling, so it has to keep its default."""
    for field in dataclasses.fields(config):
        if field.name not in HONOURED and field.name not in OF_OTHER_ENGINES:
            value, factory = getattr(config, field.name), field.default_factory
            default: Any = field.default if factory is dataclasses.MISSING else factory()
            if not np.array_equal(value, default):
                remedy = REFUSED.get(field.name, "It does not know this field")
                raise ValueError(f"TpuSpecRollout cannot honour {field.name}={value!r}. {remedy}.")


def _seed(seed: Any) -> Any:
    """Takes an integer or a JAX key. `jax.random.key(7)` is the seed 7, and a longer key is folded."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if np.ndim(seed) == 1 and getattr(seed, "dtype", None) == np.uint32:
        return int.from_bytes(np.asarray(seed).astype(">u4").tobytes(), "big") % (2**64 - 1)
    return seed
