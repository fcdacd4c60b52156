"""`TpuSpecRollout`: Tunix's interface for a rollout engine."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common, reshard
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from tpu_spec.integrations.tunix import settings
from tpu_spec.integrations.tunix.targets import build_engine, split_like
from tpu_spec.integrations.tunix.worker import Round, Worker
from tpu_spec.metadata.params import parse_integer
from tpu_spec.models.caller_mesh import mesh_of
from tpu_spec.proposers.loading import Draft
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.intake import derived_seed
from tpu_spec.runtime.stats import EngineStats

_SET_BY_TUNIX = {
    "max_model_len": "Set RolloutConfig.kv_cache_size",
    "logprobs_mode": "Set RolloutConfig.rollout_vllm_logprobs_mode",
    "seed": "Set RolloutConfig.seed",
    "return_sampling_mask": "Tunix's RolloutOutput has no place for masks",
}


class TpuSpecRollout(BaseRollout):
    """For `ClusterConfig(rollout_engine=TpuSpecRollout)`. Give options with `functools.partial`.

    Args:
        rollout_actor: the model. On the trainer's mesh, each round reads the trainer's own weights.
        tokenizer: any that Tunix takes.
        mesh: the chips that draw the rollouts. None for those that the model is on.
        rollout_config: that of training.
        draft: as in `Engine.from_pretrained`, but for "mtp".
        draft_config: settings that replace those in the draft's `config.json`.
        rescore_at_temperature: whether `get_per_token_logps` divides the logits by the temperature, as the
            loss of Tunix's GRPO does. That of its PPO does not.
        **options: those of `Engine`. `max_num_seqs` is by default the size of the first round.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None,
        rollout_config: RolloutConfig,
        *,
        draft: Draft = None,
        draft_config: Mapping[str, Any] | None = None,
        rescore_at_temperature: bool = False,
        **options: Any,
    ) -> None:
        for name in _SET_BY_TUNIX.keys() & options:
            raise ValueError(f"TpuSpecRollout takes no {name}. {_SET_BY_TUNIX[name]}.")
        options["logprobs_mode"] = settings.logprobs_mode(rollout_config)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        # The engine is made in the first round, but what is wrong can be refused now.
        EngineConfig(**options)
        settings.sampling_params(rollout_config, self.eos_id(), {})
        self._config, self._rescores_at_temperature = rollout_config, rescore_at_temperature
        self._graph, self._state = nnx.graphdef(rollout_actor), nnx.state(rollout_actor)
        if mesh is None or mesh.empty:
            mesh = mesh_of(self._state)
        elif not _is_on(mesh, self._state):
            self._state = reshard.reshard_pytree(self._state, nnx.get_named_sharding(self._state, mesh))
        self._module = nnx.merge(self._graph, self._state)
        self._sample_indices = itertools.count()
        dtype = rollout_config.data_type
        self._worker = Worker(
            functools.partial(build_engine, self._graph, mesh, dtype, draft, draft_config, options)
        )

    def generate(self, prompts: Sequence[str], rollout_config: RolloutConfig, **more: Any) -> RolloutOutput:
        """Draws a sample for each prompt. `more` has further fields of `SamplingParams`.

        Any thread may call this, and the samples of calls that overlap share one batch.
        """
        for name in ("data_type", "rollout_vllm_logprobs_mode"):
            if getattr(rollout_config, name) != getattr(self._config, name):
                raise ValueError(f"{name} is compiled in, so every RolloutConfig must have the same.")
        params = settings.sampling_params(rollout_config, self.eos_id(), more)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not len(prompts):
            raise ValueError("prompts is empty.")
        padded = self._padded_tokens(prompts, rollout_config.max_prompt_length)
        requests = []
        for row, index in zip(padded, self._sample_indices, strict=False):
            seed = None if params.seed is None else derived_seed(params.seed, index)
            # The trainer hides every pad token from attention, also one inside a prompt.
            requests.append((row[row != self.pad_id()], dataclasses.replace(params, seed=seed)))
        length = padded.shape[1] + rollout_config.max_tokens_to_generate
        length = max(length, parse_integer("kv_cache_size", rollout_config.kv_cache_size))
        snapshot = jax.tree.map(lambda array: array, self._state)  # the trainer writes to the variables
        tokens, logprobs = [], []
        for output in self._worker.run(Round(snapshot, requests, length)):
            end = len(output.token_ids) - (output.finish_reason == "stop")  # as Tunix's own sampler does
            tokens.append(np.array(output.token_ids[:end], np.int32))
            logprobs.append(np.array([entry.logprob for entry in (output.logprobs or ())[:end]], np.float32))
        return RolloutOutput(
            text=[self._tokenizer.decode(ids.tolist()) for ids in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """Scores with the model's own forward, so that a trainer's first ratio is exactly 1."""
        return common.compute_per_token_logps(
            self._graph,
            self._state,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
            temperature=self._config.temperature if self._rescores_at_temperature else 1.0,
        )

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes all of the model's state, or the part that `filter_types` selects, for the next round."""
        if filter_types is not None:
            shardings = jax.tree.map(lambda array: array.sharding, nnx.state(self._module, filter_types))
            params = reshard.reshard_pytree(jax.tree.map(split_like, params, shardings), shardings)
        state = nnx.merge_state(self._state, params)
        self._module, self._state = nnx.merge(self._graph, state), state

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return self._module

    def stats(self) -> EngineStats | None:
        """Returns the engine's totals, such as the drafts accepted. None before the first round."""
        return self._worker.stats()

    def _padded_tokens(
        self, prompts: Sequence[str], max_prompt_length: int | None
    ) -> np.ndarray:  # i32[B, T]
        """Gives the tokens and the width of Tunix's own sampler."""
        tokenizer = self._tokenizer
        start = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        encoded = {text: tokenizer.dedup_bos_ids(start + tokenizer.encode(text)) for text in set(prompts)}
        longest = max(map(len, encoded.values()))
        fits = max_prompt_length is not None and longest <= max_prompt_length
        width = (
            parse_integer("max_prompt_length", max_prompt_length) if fits else 1 << (longest - 1).bit_length()
        )
        return np.array([[self.pad_id()] * (width - len(encoded[x])) + encoded[x] for x in prompts], np.int32)


def _is_on(mesh: Mesh, state: Any) -> bool:
    shardings = [array.sharding for array in jax.tree.leaves(state)]
    if mesh.size == 1:
        return all(sharding.device_set == {*mesh.devices.flat} for sharding in shardings)
    return mesh_of(state) == mesh
