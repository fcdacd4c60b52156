"""Figures for a server to export."""

import dataclasses
from collections.abc import Mapping
from typing import Any

FINISH_REASONS = ("stop", "length", "repetition", "abort", "error")

Outcome = tuple[int, int]  # of one request's step: `num_sampled` and `num_rejected`


def step_totals(counts: Mapping[Outcome, int], num_drafts: int) -> dict[str, Any]:
    """Returns the fields that `EngineStats` and `Completion` share, from how often each outcome came."""
    num_steps, drafted, accepted = 0, [0] * num_drafts, [0] * num_drafts
    for (num_sampled, num_rejected), count in counts.items():
        num_steps += count * (num_sampled > 0)
        for position in range(num_sampled + num_rejected - 1):
            drafted[position] += count
            accepted[position] += count * (position < num_sampled - 1)
    return {"num_target_steps": num_steps, "drafted_by_position": drafted, "accepted_by_position": accepted}


@dataclasses.dataclass(kw_only=True)
class EngineStats:
    """The first four fields are the present state. The others count from the engine's start.

    Each of a request's `n` samples counts as a request.
    """

    num_waiting: int = 0
    num_running: int = 0
    num_blocks: int
    num_free_blocks: int
    num_finished: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(FINISH_REASONS, 0))
    num_preemptions: int = 0
    num_prefill_tokens: int = 0  # with those computed again after a preemption
    num_cached_tokens: int = 0  # that needed no prefill, because their KV blocks were there
    num_output_tokens: int = 0
    num_target_steps: int = 0  # summed over requests, as in `RequestOutput`
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    num_steps_by_k: dict[int, int] = dataclasses.field(default_factory=dict)  # each for a whole batch
    num_fallback_rows: int = 0  # rows of the target's logits that took the sampler's slow path
    num_compiles: int = 0  # programs that a request had to wait for, because `precompile` was not called

    @property
    def tokens_per_step(self) -> float:
        return self.num_output_tokens / max(self.num_target_steps, 1)

    @property
    def acceptance_by_position(self) -> list[float]:
        """Of the drafts made at each position, the share that was emitted."""
        pairs = zip(self.accepted_by_position, self.drafted_by_position, strict=True)
        return [accepted / max(drafted, 1) for accepted, drafted in pairs]
