"""Hands a call of `sample` or `verify` to Triton or the reference, where one of them is the back end."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from tpu_spec import call
from tpu_spec.backends import choice
from tpu_spec.sampling.described_rows import Options
from tpu_spec.sampling.sharded.placement import Placement, all_rows

Results = TypeVar("Results")


def or_whole_call(
    by_rows: Callable[..., Results], options: Options, placement: Placement | None, method: str | None = None
) -> Callable[..., Results]:
    """Returns `by_rows` or its equal, which takes the fields of `call.Call` as keywords."""
    fixed = call.Options(
        vocab_size=options.vocab_size,
        logprobs_mode=options.logprobs_mode,
        max_chunk_bytes=options.max_chunk_bytes,
        method=method,
    )
    # Flat rows that are split may leave one request on several chips.
    is_split = placement and (placement.vocab_axes or (placement.batch_axes and options.is_ragged))

    def run(**arrays: Any) -> Results:
        name = options.implementation
        choice.check_implementation(name)
        backend = None if is_split else choice.whole_call(name, arrays["logits"].dtype, options.vocab_size)
        if backend is None:
            return by_rows(**arrays)

        def whole(arrays: dict[str, Any]) -> Results:
            return all_rows(placement, backend(call.Call(**arrays), fixed)[0])

        if name is not None:
            return whole(arrays)
        return lax.platform_dependent(arrays, cuda=whole, default=lambda arrays: by_rows(**arrays))

    return run
