"""No sampling field or sampler flag of the installed vLLM is dropped. No engine starts.

When one of these fails on a new release, find out who reads the new name on a TPU. Then honour it, refuse it,
or list it as vLLM's own.
"""

import dataclasses
import re
import types
from pathlib import Path

import numpy as np
import pytest
import vllm
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from tpu_spec.integrations.vllm import admission, modes, parameters

# `vllm serve` makes its flags from the first, and --speculative-config sets the second.
FLAGS = {field.name for config in (EngineArgs, SpeculativeConfig) for field in dataclasses.fields(config)}
SAMPLING_WORDS = (
    "sampl|logit|logprob|gumbel|watermark|trace_replay|reason|think|seed|reject|accept|verif|penalt|temperat"
)
SAMPLERS_OF_VLLM = (
    "v1/sample/**/*.py",
    "v1/worker/gpu/sample/**/*.py",
    "v1/worker/gpu/spec_decode/rejection*.py",
)
HONOURED_FLAGS = {
    "seed", "max_logprobs", "logprobs_mode", "return_sampling_mask", "enable_trace_replay",
    "reasoning_config", "reasoning_parser", "speculative_config", "num_speculative_tokens",
}  # fmt: skip
FLAGS_LEFT_TO_VLLM = {
    "reasoning_parser_plugin",
    "watermark",
    "kv_cache_metrics_sample",
}  # two are the KV cache's
FLAGS_OF_SPEED_ALONE = {"draft_sample_method", "enable_batch_sharded_sampling"}
# vLLM allows these only beside rejection_sample_method="synthetic".
FLAGS_OF_A_REFUSED_MODE = {"synthetic_acceptance_rates", "synthetic_acceptance_length"}
REFUSED_FLAGS = {
    "logits_processors": ["some.Processor"],
    "use_fp64_gumbel": True,
    "watermark_config": {"key": 1},
    "rejection_sample_method": "synthetic",
    "enable_adaptive_verification": True,
}
REFUSED_FIELDS = {"prompt_logprob_token_ids": np.ones((2, 2), int), "prompt_logprob_start": 0}


def sampler_flags():
    """Those with a word of sampling in their name, and those that vLLM's own samplers read."""
    paths = [path for pattern in SAMPLERS_OF_VLLM for path in Path(vllm.__file__).parent.glob(pattern)]
    read = {name for path in paths for name in re.findall(r"_config\.(\w+)", path.read_text())}
    assert "num_speculative_tokens" in read
    return {name for name in FLAGS if name in read or re.search(SAMPLING_WORDS, name)}


def default_config(**changes):
    """One namespace stands for vLLM's configuration and for each of its parts."""
    classes = (VllmConfig, SpeculativeConfig, EngineArgs)
    config = types.SimpleNamespace(
        **{f.name: f.default for each in classes for f in dataclasses.fields(each)}
    )
    parts = dict.fromkeys(("model_config", "speculative_config"), config)
    sizes = {"max_model_len": 64, "get_vocab_size": lambda: 100, "additional_config": {}}
    vars(config).update(parts | sizes | {"max_logprobs": 20} | changes)
    return config


def test_every_sampler_flag_is_honoured_left_to_vllm_or_refused():
    known = {
        *HONOURED_FLAGS,
        *FLAGS_LEFT_TO_VLLM,
        *FLAGS_OF_SPEED_ALONE,
        *FLAGS_OF_A_REFUSED_MODE,
        *REFUSED_FLAGS,
    }
    assert sampler_flags() == known & FLAGS


@pytest.mark.parametrize(("name", "value"), [*REFUSED_FLAGS.items(), ("max_logprobs", -1)])
def test_a_refused_flag_is_named(name, value):
    modes.check(default_config())
    with pytest.raises(ValueError, match=f"refuses (--)?{name.replace('_', '.')}"):
        modes.check(default_config(**{name: value}))


def test_every_sampling_field_is_honoured_left_to_vllm_or_refused():
    assert admission.refused_fields().keys() == REFUSED_FIELDS.keys()
    assert all(hasattr(vllm.SamplingParams(), name) for name in parameters.HONOURED_FIELDS)


@pytest.mark.parametrize(("name", "value"), REFUSED_FIELDS.items())
def test_a_field_that_nothing_reads_is_refused_by_name(name, value):
    request = types.SimpleNamespace(sampling_params=vllm.SamplingParams(), mm_features=None)
    admission._check_runner_can_serve(request, default_config())
    setattr(request.sampling_params, name, value)
    with pytest.raises(ValueError, match=f"does not implement {name}"):
        admission._check_runner_can_serve(request, default_config())


def test_prompt_logprobs_are_refused_for_a_prompt_with_an_image():
    params = vllm.SamplingParams(prompt_logprobs=1)
    request = types.SimpleNamespace(sampling_params=params, mm_features=["an image"])
    with pytest.raises(ValueError, match="prompt_logprobs for a prompt with images"):
        admission._check_runner_can_serve(request, default_config())
