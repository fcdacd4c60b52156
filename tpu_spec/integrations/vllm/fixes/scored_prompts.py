"""The runner stops scoring a prompt when the scores are read, which only one of several hosts does.

The others would go on running the scoring program, and wait in its collectives for ever.
"""

from collections.abc import Callable
from typing import Any

from tpu_inference.runner import tpu_runner

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(tpu_runner, "compute_prompt_logprobs", _forget_after_last_chunk)


def _forget_after_last_chunk(
    score: Callable[..., Any], logits: Any, counts: dict[str, int], *args: Any, **kwargs: Any
) -> Any:
    scores = score(logits, counts, *args, **kwargs)
    for chunk in scores.req_snaps if scores else ():
        if chunk.is_last_chunk:
            counts.pop(chunk.req_id, None)
    return scores
