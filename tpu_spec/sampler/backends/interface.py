"""What a back end offers."""

import dataclasses
from collections.abc import Callable
from typing import Self

from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer
from tpu_spec.sampler.backends import masks
from tpu_spec.sampler.backends.batch import Batch, Drawn, answer_of

# What every back end implements, besides the rules that ban tokens.
BASE_PARAMETERS = frozenset(
    {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "max_tokens", "stop_token_ids"}
    | {"ignore_eos", "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty"}
    | {"logprob_token_ids"}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    parameters: frozenset[str]  # the fields of `SamplingParams` that it implements
    run: Callable[[Call, Options], Answer]  # on one chip
    # With this, a mesh may split flat logits in the middle of a request.
    draw_rows: Callable[[Batch, Options], Drawn] | None = None

    @classmethod
    def of_rows(cls, name: str, draw_rows: Callable[[Batch, Options], Drawn]) -> Self:
        """Returns a back end that draws a token for each row, and takes its bans from `masks`."""

        def run(call: Call, options: Options) -> Answer:
            return answer_of(draw_rows(Batch.of(call, options), options), call)

        return cls(name=name, parameters=BASE_PARAMETERS | masks.PARAMETERS, run=run, draw_rows=draw_rows)
