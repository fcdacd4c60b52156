"""What the engine returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    logprob: float
    rank: int  # how many tokens are at or above this one
    top: dict[int, float]  # the most likely token ids and their logprobs, best first


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One of a request's `n` samples."""

    prompt_token_ids: list[int]
    token_ids: list[int]  # a stop token is included
    text: str  # by default without a stop token or stop string; empty if the model has no tokenizer
    finish_reason: str  # "stop", "length", "repetition", "abort" or "error"
    error: str | None
    num_target_steps: int  # the target passes that gave tokens, the one that ends the prefill included
    drafted_by_position: list[int]  # for each of the K draft positions, how often it held a draft
    accepted_by_position: list[int]
    logprobs: list[TokenLogprobs] | None  # one per token, if they were asked for
    cumulative_logprob: float | None = None  # their sum
    stop_reason: int | str | None = None  # the stop token or string that ended it, or "repetition_detected"
    sampling_mask: list[list[int]] | None = None  # each token's kept set, under `return_sampling_mask`
    # These two say where an output came from. Outputs that differ only in them are equal.
    seed: int | None = dataclasses.field(default=None, compare=False)  # with `n=1`, it repeats this sample
    weights_versions: list[int] | None = dataclasses.field(default=None, compare=False)  # one per token


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOutput(Completion):
    """A request's result. The fields that it has from `Completion` are those of its first sample."""

    outputs: list[Completion] = dataclasses.field(default_factory=list, repr=False)
    # One per prompt token, if they were asked for. Nothing predicts the first token, so its entry is None.
    prompt_logprobs: list[TokenLogprobs | None] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamUpdate:
    """What one sample of a request has gained since its last update."""

    request_id: Any  # as given to `add_request`; in `stream`, the prompt's index
    token_ids: list[int]
    text: str
    output: RequestOutput | None  # in a request's last update, its whole result
    index: int = 0  # which of the `n` samples
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`, if they were asked for
    sampling_mask: list[list[int]] | None = None  # likewise
    weights_versions: list[int] | None = dataclasses.field(default=None, compare=False)  # likewise
