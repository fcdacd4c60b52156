"""What a back end offers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tpu_spec.backends.batch import Batch, Drawn
from tpu_spec.call import Call, Options


class Answer(NamedTuple):
    output: Any  # a `SampleOutput` or a `VerifyOutput`
    num_fallbacks: jax.Array  # i32[]
    kept_logits: jax.Array | None = None  # f32[B, V], for `Options.keeps_logits`


class Stages(NamedTuple):
    """The steps that a mesh puts its exchanges between. A batch's logits may be one shard's columns."""

    draw: Callable[[Batch, Options], Drawn]  # from whole rows
    summarise: Callable[[Batch, Options], jax.Array]  # f32[tiles, R, 128]
    select: Callable[[jax.Array, Batch, Options], Drawn]  # from [shards, tiles, R, 128]
    adjust: Callable[[Batch, Options], jax.Array]  # f32[R, columns], after masks, bias and penalties


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    parameters: frozenset[str]  # the fields of `SamplingParams` that it implements
    run: Callable[[Call, Options], Answer]  # on one chip
    stages: Stages | None = None  # without them it cannot take a split vocabulary
    why_not: Callable[[Call, Options], str | None] = lambda call, options: None
