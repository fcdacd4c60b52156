"""A request on the host: its `n` samples, and the one output that they make together."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tpu_spec.metadata.packing import naming_request
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate


@dataclasses.dataclass(frozen=True, eq=False)
class HostRequest:
    samples: list[Generation]

    @property
    def request_id(self) -> Hashable:
        return self.samples[0].request_id

    @property
    def unfinished(self) -> list[Generation]:
        return [sample for sample in self.samples if not sample.has_had_last_update]

    def score_prompt_anew(self) -> None:
        """Drops the prompt's logprobs, and leaves them to the next prefill of the first unfinished sample."""
        if self.samples[0].params.prompt_logprobs is not None:
            scorer = self.unfinished[0]
            for sample in self.samples:
                sample.prompt_logprobs = [None] if sample is scorer else None

    def take_update(self, sample: Generation) -> StreamUpdate:
        """The last update of the last sample to finish holds the output."""
        update = sample.take_update()
        others = (x for x in reversed(self.samples) if x is not sample)  # the last tend to finish last
        if not (sample.is_finished and all(x.has_had_last_update for x in others)):
            return update
        prompt_token_ids = sample.prompt.tolist()
        completions = [sample.completion(prompt_token_ids) for sample in self.samples]
        output = RequestOutput(
            **vars(completions[0]),
            outputs=completions,
            prompt_logprobs=next((x.prompt_logprobs for x in self.samples if x.prompt_logprobs), None),
        )
        return dataclasses.replace(update, output=output)


def accept_each(accept: Callable[..., Any], prompts: Any, params: Any, **lists: Any) -> list[Any]:
    """Calls `accept(index, prompt, params, *one of each list)`, and names the request in its errors."""
    prompts, requests = _as_prompts(prompts), []
    lists = {"params": [params] * len(prompts) if isinstance(params, SamplingParams) else params, **lists}
    for name, values in lists.items():
        if values is not None and (not isinstance(values, Sequence) or len(values) != len(prompts)):
            raise ValueError(f"{name} must be a list with one entry for each of the {len(prompts)} prompts.")
    for index, prompt in enumerate(prompts):
        with naming_request(index):
            requests.append(accept(index, prompt, *(values and values[index] for values in lists.values())))
    return requests


def _as_prompts(prompts: Any) -> list[Any]:
    """One prompt counts as a list of one. Ids may come as NumPy, JAX or torch arrays."""
    if isinstance(prompts, str):
        return [prompts]
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, bytes | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"prompts must be a text, a list of ids, or a list of those, not a {type(prompts).__name__}."
        )
    prompts = prompts if isinstance(prompts, Sequence) else list(prompts)
    is_single = len(prompts) > 0 and (
        isinstance(prompts[0], numbers.Number) or getattr(prompts[0], "ndim", 1) == 0
    )
    return [prompts] if is_single else list(prompts)
