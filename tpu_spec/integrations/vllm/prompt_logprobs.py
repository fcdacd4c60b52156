"""Scores prompts from the step's hidden states, a few positions at a time.

For `prompt_logprobs` the runner would compute the logits of every token of the step, gather them, and compile
programs that its warm-up lacks. So it is not told of these requests until it asks for their scores.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from tpu_inference.layers.jax.sample import sampling
from tpu_inference.runner import tpu_runner
from tpu_inference.runner.input_batch import InputBatch
from tpu_inference.utils import to_jax_dtype

from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.programs import LogprobColumns
from tpu_spec.integrations.vllm.sampler import sampler_of


class _SeeminglyEmpty(dict[str, int]):
    def __bool__(self) -> bool:
        return False


class Logits:
    """Stands in for the logits of all the step's tokens, of which the runner reads the length and mesh."""

    def __init__(self, runner: Any, hidden_states: jax.Array) -> None:  # [T, H]
        self._runner, self._hidden_states = runner, hidden_states
        self.shape, self.sharding = hidden_states.shape, sampler_of(runner).axes.whole

    def astype(self, dtype: Any) -> Self:
        return self

    def scores(self, token_ids: jax.Array, max_top: int) -> LogprobColumns:  # i32[T]
        runner, sampler = self._runner, sampler_of(self._runner)
        return sampler.programs.score(
            runner.compute_logits_fn,
            runner.model_config.get_vocab_size(),
            max_top,
            runner.state_leaves,
            runner.lora_utils.extract_lora_metadata(),
            jax.device_put(self._hidden_states, _by_token(runner)),
            token_ids,
            np.int32(max(runner.input_batch.num_prompt_logprobs.values(), default=-1)),
        )


def install() -> None:
    around(InputBatch, "__init__", _hide_requests)
    around(tpu_runner, "compute_prompt_logprobs", _show_requests)
    around(sampling, "compute_and_gather_prompt_logprobs", lambda _, logits, *rest: logits.scores(*rest))


def warm_up(runner: Any) -> None:
    model, whole = runner.model_config, sampler_of(runner).axes.whole
    for count in runner.num_tokens_paddings:
        states = jnp.zeros(
            (count, model.get_hidden_size()), to_jax_dtype(model.dtype), device=_by_token(runner)
        )
        with runner.maybe_select_dummy_loras(runner.lora_config, np.array([count], np.int32)):
            Logits(runner, states).scores(jnp.zeros(count, jnp.int32, device=whole), model.max_logprobs)


def _by_token(runner: Any) -> NamedSharding:
    return NamedSharding(runner.mesh, PartitionSpec(sampler_of(runner).axes.ranks, None))


def _hide_requests(init: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
    init(batch, *args, **kwargs)
    batch.num_prompt_logprobs = _SeeminglyEmpty()


def _show_requests(
    compute: Callable[..., Any], logits: Logits, counts: Any, *args: Any, **kwargs: Any
) -> Any:
    return compute(logits, dict(counts), *args, **kwargs)
