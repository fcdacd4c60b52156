"""What a back end offers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tpu_spec.backends.batch import Batch, Drawn
from tpu_spec.call import Call, Options
from tpu_spec.results import Answer


class Summaries(NamedTuple):
    """The two halves of a draw from rows whose columns are spread over chips."""

    # Takes one chip's columns and the first one's id. Gives a pytree of 32-bit arrays, [R, ...] each.
    summarise: Callable[[Batch, jax.Array, Options], Any]
    # Takes every chip's summaries, [R, chips, ...] each, and reads none of the batch's logits.
    select: Callable[[Any, Batch, Options], Drawn]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    parameters: frozenset[str]  # the fields of `SamplingParams` that it implements
    run: Callable[[Call, Options], Answer]  # on one chip
    # With this, a mesh may split flat logits in the middle of a request.
    draw_rows: Callable[[Batch, Options], Drawn] | None = None
    # With these too, only fallback rows travel whole. Without, the chips trade all their columns for rows.
    summaries: Summaries | None = None
