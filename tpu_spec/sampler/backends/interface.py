"""What a back end offers."""

import dataclasses
from collections.abc import Callable

from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer
from tpu_spec.sampler.backends.batch import Batch, Drawn

# What every back end implements, besides the rules that ban tokens.
BASE_PARAMETERS = frozenset(
    {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "max_tokens", "stop_token_ids"}
    | {"ignore_eos", "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty"}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    parameters: frozenset[str]  # the fields of `SamplingParams` that it implements
    run: Callable[[Call, Options], Answer]  # on one chip
    # With this, a mesh may split flat logits in the middle of a request.
    draw_rows: Callable[[Batch, Options], Drawn] | None = None
