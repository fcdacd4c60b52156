"""The runner warms EAGLE-3 and MTP up with bfloat16 states, so for a float32 model a step compiles again."""

from collections.abc import Callable
from typing import Any

from tpu_inference.spec_decode.jax.eagle3 import Eagle3Proposer
from tpu_inference.utils import to_jax_dtype

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(Eagle3Proposer, "prepare_inputs", _in_the_models_dtype)


def _in_the_models_dtype(
    prepare: Callable[..., Any], proposer: Any, attention: Any, input_ids: Any, states: Any, *args: Any
) -> Any:
    dtype = to_jax_dtype(proposer.runner.model_config.dtype)
    return prepare(proposer, attention, input_ids, type(states)(each.astype(dtype) for each in states), *args)
