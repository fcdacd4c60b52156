"""What a back end offers."""

import dataclasses
from collections.abc import Callable

from tpu_spec.backends.batch import Batch, Drawn
from tpu_spec.call import Call, Options
from tpu_spec.results import Answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    parameters: frozenset[str]  # the fields of `SamplingParams` that it implements
    run: Callable[[Call, Options], Answer]  # on one chip
    # With this, a mesh may split flat logits in the middle of a request.
    draw_rows: Callable[[Batch, Options], Drawn] | None = None
