"""`metadata.thinking` in Triton: follows a request's tokens through the tags of its thinking blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.metadata import layout
from tpu_spec.triton_kernels.batch import column

_TAG_LENGTH = tl.constexpr(layout.MAX_TAG_LENGTH)


class Progress(NamedTuple):
    """The settings of these names. Bit j of a match says that the text ends as the tag's first j + 1 do."""

    num_thinking_tokens: Any
    start_matches: Any
    end_matches: Any
    forced_end_matches: Any


@triton.jit
def load_progress(settings: tl.tensor) -> Progress:
    return Progress(
        tl.load(settings + column("num_thinking_tokens")),
        tl.load(settings + column("start_matches")),
        tl.load(settings + column("end_matches")),
        tl.load(settings + column("forced_end_matches")),
    )


@triton.jit
def store_progress(settings: tl.tensor, progress: Progress) -> None:
    tl.store(settings + column("num_thinking_tokens"), progress.num_thinking_tokens)
    tl.store(settings + column("start_matches"), progress.start_matches)
    tl.store(settings + column("end_matches"), progress.end_matches)
    tl.store(settings + column("forced_end_matches"), progress.forced_end_matches)


@triton.jit
def appended(progress: Progress, tags: tl.tensor, token: tl.tensor) -> Progress:
    """`tags` points to the request's row of `Tables.thinking_tags`."""
    start, has_started = _matched(progress.start_matches, tags, token)
    end, has_ended = _matched(progress.end_matches, tags + _TAG_LENGTH, token)
    forced_end, was_ended = _matched(progress.forced_end_matches, tags + 2 * _TAG_LENGTH, token)
    count = progress.num_thinking_tokens
    count = tl.where(has_ended | was_ended, -1, tl.where(has_started, 0, tl.where(count >= 0, count + 1, -1)))
    return Progress(count, start, end, forced_end)


@triton.jit
def next_of_forced_end(progress: Progress, tags: tl.tensor) -> tl.tensor:
    """Returns the token that continues the longest part of the tag that has been written."""
    # The highest bit, by a float's exponent. ptxas 12.8 to 13.0 miscompile a reduction in so short a branch.
    matches = progress.forced_end_matches.to(tl.uint32)
    num_written = ((matches & ~(matches >> 1)).to(tl.float32) + 0.5).to(tl.int32, bitcast=True) // 2**23 - 126
    return tl.load(tags + 2 * _TAG_LENGTH + num_written) - 1


@triton.jit
def _matched(matches: tl.tensor, tag: tl.tensor, token: tl.tensor) -> tl.tuple:
    """Returns the matches after this token, and whether it completes the tag."""
    places = tl.arange(0, _TAG_LENGTH)
    entries = tl.load(tag + places)
    matches = (matches << 1 | 1) & tl.sum((entries == token + 1).to(tl.int32) << places)
    return matches, (matches >> tl.max(tl.where(entries > 0, places, 0))) & 1 != 0
