"""Measures what speculation gains: the same requests under each proposer, method and K, and under none."""

import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.engine import Engine


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    draft: str | None
    method: str | None
    num_speculative_tokens: int | str  # or "auto"
    temperature: float
    num_tokens: int
    tokens_per_target_step: float
    standard_error: float  # of `tokens_per_target_step`, from its spread over the prompts
    acceptance_by_position: list[float]  # of the drafts made at each position, the share that was emitted
    tokens_per_second: float  # prefill included
    speedup: float  # against no speculation


def measure(
    model: str,
    prompts: Sequence[str],
    params: SamplingParams,
    speculations: Iterable[tuple[Any, Any, Any]],  # a draft, a method and a K
    temperatures: Sequence[float],
    options: Mapping[str, Any],
) -> list[Measurement]:
    """Returns one measurement per speculation and temperature, those without speculation first."""
    plain_speed: dict[float, float] = {}
    measurements = []
    for draft, method, length in [(None, None, 0), *speculations]:
        own = {"draft": draft, "method": method or "coupled", "num_speculative_tokens": length}
        if draft is None:
            own["draft_config"] = None
        engine = Engine.from_pretrained(model, **{**options, **own})
        tokenizer = engine.tokenizer
        chats: Sequence[Any] = (
            [*map(tokenizer.encode_chat, prompts)] if tokenizer and tokenizer.has_chat_template else prompts
        )
        engine.precompile(progress=True)
        for temperature in temperatures:
            engine.reset_prefix_cache()  # or this run would gain from the one before
            # The first call allocates the cache, and pages the weights in.
            engine.generate([[0]], SamplingParams(max_tokens=2))
            seeds = range(params.seed or 0, (params.seed or 0) + len(prompts))
            requests = [dataclasses.replace(params, temperature=temperature, seed=seed) for seed in seeds]
            started = time.perf_counter()
            outputs = engine.generate(chats, requests)
            seconds = time.perf_counter() - started
            if errors := [output.error for output in outputs if output.error]:
                raise ValueError(f"A request failed: {errors[0]}")

            tokens, steps = np.array(
                [(len(output.token_ids), output.num_target_steps) for output in outputs]
            ).T
            drafted = np.sum([output.drafted_by_position for output in outputs], axis=0)
            accepted = np.sum([output.accepted_by_position for output in outputs], axis=0)
            per_step, speed = float(tokens.sum() / steps.sum()), float(tokens.sum() / seconds)
            measurement = Measurement(
                draft="+".join(draft) if isinstance(draft, list) else draft,
                method=method,
                num_speculative_tokens=length,
                temperature=temperature,
                num_tokens=int(tokens.sum()),
                tokens_per_target_step=per_step,
                standard_error=float(np.linalg.norm(tokens - per_step * steps) / steps.sum()),
                acceptance_by_position=(accepted / np.maximum(drafted, 1)).tolist(),
                tokens_per_second=speed,
                speedup=speed / plain_speed.setdefault(temperature, speed),
            )
            measurements.append(measurement)
        del engine  # before the next one's weights are loaded
    return measurements
