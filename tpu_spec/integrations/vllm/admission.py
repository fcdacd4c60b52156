"""Reads vLLM's request parameters, and refuses in the front end those that could not be honoured exactly.

An error in the worker would stop every request, so nothing that passes `check` may raise there.
"""

import dataclasses
from typing import Any, Self

from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams

_GREEDY_BELOW = 1e-5  # vLLM's threshold
_SAME_FIELDS = (
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_tokens",
)
_READ_OUTPUT_TOKENS = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# A word is tokenized later, into at most its bytes and a prefix. `Capacities` allows 255 tokens.
_MAX_BAD_WORD_BYTES = 250
# vLLM computes the logprobs itself.
CAPACITIES = Capacities(max_logprobs=1)


@dataclasses.dataclass(frozen=True)
class Server:
    """The settings that decide what the worker knows of a request when it samples."""

    vocab_size: int = MAX_VOCAB_SIZE
    is_async: bool = False
    speculates: bool = False
    loops_on_device: bool = False

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        return cls(
            vocab_size=vllm_config.model_config.get_vocab_size(),
            is_async=bool(vllm_config.scheduler_config.async_scheduling),
            speculates=vllm_config.speculative_config is not None,
            loops_on_device=bool(vllm_config.additional_config.get("enable_continue_decode")),
        )


def convert(params: Any, vocab_size: int) -> SamplingParams:
    """Returns the part of a vLLM `SamplingParams` that bears on the draw. vLLM itself ends the request."""
    stops = params.all_stop_token_ids if params.min_tokens else ()
    return SamplingParams(
        temperature=0 if params.temperature < _GREEDY_BELOW else params.temperature,
        allowed_token_ids=params.allowed_token_ids or None,
        # A tokenizer may know ids that the model never gives.
        bad_words_token_ids=[
            word for word in params.bad_words_token_ids or () if word and max(word) < vocab_size
        ],
        stop_token_ids=[token for token in stops if 0 <= token < vocab_size],
        **{name: getattr(params, name) for name in _SAME_FIELDS},
    )


def check(vllm_params: Any, server: Server) -> None:
    """Raises a ValueError that names the parameter, and the setting that is in its way."""
    params = convert(vllm_params, server.vocab_size)
    without_late_lists = dataclasses.replace(params, bad_words_token_ids=None, stop_token_ids=None)
    HostBatch(1, server.vocab_size, CAPACITIES).add(0, without_late_lists)
    if any(len(word.encode()) > _MAX_BAD_WORD_BYTES for word in vllm_params.bad_words or ()):
        raise ValueError(f"Each of bad_words may have at most {_MAX_BAD_WORD_BYTES} bytes.")

    need_tokens = [
        name for name in _READ_OUTPUT_TOKENS if getattr(params, name) != getattr(SamplingParams, name)
    ]
    need_tokens += ["bad_words"] if vllm_params.bad_words or params.bad_words_token_ids else []
    need_length = ["seed"] if params.seed is not None and params.temperature else []
    need_length += ["min_tokens"] if params.min_tokens else []
    if server.is_async:
        remedy = "Start vLLM with --no-async-scheduling."
        _refuse(need_tokens, "async scheduling, which samples before the last token is known", remedy)
        if server.speculates or server.loops_on_device:
            other = "speculative decoding" if server.speculates else "enable_continue_decode"
            _refuse(
                need_length, f"async scheduling and {other}, which leave the output's length unknown", remedy
            )
    if server.loops_on_device:
        _refuse(need_tokens, "enable_continue_decode, whose loop keeps no history", "Start vLLM without it.")


def _refuse(names: list[str], mode: str, remedy: str) -> None:
    if names:
        raise ValueError(f"{', '.join(names)} cannot be honoured exactly with {mode}. {remedy}")
