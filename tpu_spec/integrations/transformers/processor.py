"""The sampler, for `transformers.generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from tpu_spec.integrations.transformers import generate_settings
from tpu_spec.integrations.transformers.seeds import with_seed
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.torch import tensors
from tpu_spec.torch.public_calls import sample

# What a logits processor cannot do, and what does it.
_LEFT_TO_GENERATE = {
    "max_tokens": "max_new_tokens",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_id",
    "ignore_eos": "eos_token_id",
    "logprobs": "output_logits",
    "prompt_logprobs": "output_logits",
    "n": "a row for each sample",
}


class SamplingLogitsProcessor(transformers.LogitsProcessor):
    """Draws each row's token, and leaves `generate` no other. See docs/torch.md.

    A draw depends only on the logits, the seed and the tokens so far. So a seed gives the same text under
    `assistant_model=` or `prompt_lookup_num_tokens=`, and the assistant drafts with the target's noise.

    Args:
        params: one for all rows, or one each.
        input_ids: the prompts [B, T], as `generate` gets them.
        attention_mask: 0 for padding, which then changes no seeded token.
        eos_token_ids: what `min_tokens` holds back.
        capacities: the room for each request's lists.
    """

    def __init__(
        self,
        params: SamplingParams | Sequence[SamplingParams],
        input_ids: Any,
        attention_mask: Any = None,
        *,
        eos_token_ids: Sequence[int] = (),
        capacities: Capacities | None = None,
    ) -> None:
        self._input_ids = tensors.to_numpy(input_ids)
        is_token = (
            np.ones_like(self._input_ids) if attention_mask is None else tensors.to_numpy(attention_mask)
        )
        if self._input_ids.ndim != 2 or is_token.shape != self._input_ids.shape:
            raise ValueError(
                f"input_ids {self._input_ids.shape} and attention_mask {is_token.shape} must both be (B, T)."
            )
        self._prompts = [row[mask != 0] for row, mask in zip(self._input_ids, is_token, strict=True)]
        params = [params] * len(self._prompts) if isinstance(params, SamplingParams) else params
        if not isinstance(params, Sequence) or len(params) != len(self._prompts):
            raise ValueError(
                f"params must be one SamplingParams, or one for each of {len(self._prompts)} rows."
            )
        for request in params:
            _check(request, eos_token_ids)
        self._params = list(params)
        # One call of `generate`, and the requests with the seeds that all of its steps share.
        self._config: Any = None
        self._seeded: list[SamplingParams] = []
        self._eos_token_ids, self._capacities = eos_token_ids, capacities or Capacities()

    def __call__(self, input_ids: Any, scores: Any) -> Any:  # i64[B, T + n], f32[B, V] -> f32[B, V]
        token_ids, (num_rows, width) = tensors.to_numpy(input_ids), self._input_ids.shape
        if not np.array_equal(token_ids[:, :width], self._input_ids):
            raise ValueError(
                "generate has other input_ids than this processor was made for. It cannot follow num_beams,"
                " num_return_sequences, inputs_embeds, or an assistant with another tokenizer."
            )
        model, config = generate_settings.running_call()
        if config is not None and config is not self._config:
            has_penalty = any(request.repetition_penalty != 1 for request in self._params)
            generate_settings.check_call(model, config, has_repetition_penalty=has_penalty)
            self._config, self._seeded = config, []
        self._seeded = self._seeded or [*map(with_seed, self._params)]
        meta = TPUSupportedSamplingMetadata.from_params(
            self._seeded,
            num_rows,
            scores.shape[1],
            eos_token_ids=self._eos_token_ids,
            prompt_token_ids=self._prompts,
            output_token_ids=list(token_ids[:, width:]),
            capacities=self._capacities,
            device=scores.device,
        )
        drawn: Any = sample(scores, meta)
        # Not -inf: prompt lookup would take that for a ban, and drop its drafts.
        forced = torch.full_like(scores, torch.finfo(scores.dtype).min / 2)
        forced = forced.scatter(1, drawn.token_ids.clamp(min=0).long()[:, None], 0.0)
        for row, status in enumerate(drawn.status.tolist()):
            if status:
                raise RuntimeError(f"No token can be drawn for row {row}: {Status(status).name}.")
        return forced


def _check(params: Any, eos_token_ids: Sequence[int]) -> None:
    if not isinstance(params, SamplingParams):
        raise ValueError(f"params must be a SamplingParams, not {params!r}.")
    for name, instead in _LEFT_TO_GENERATE.items():
        if getattr(params, name) not in (getattr(SamplingParams, name), ()):
            raise ValueError(f"A logits processor cannot honour {name}. Give generate {instead}.")
    if params.min_tokens and not len(eos_token_ids):
        raise ValueError("min_tokens needs eos_token_ids.")
