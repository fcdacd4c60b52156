"""A request on the host: its `n` samples, and the one output that they make together."""

import dataclasses
from collections.abc import Hashable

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
    def params(self) -> SamplingParams:
        return self.samples[0].params

    @property
    def unfinished(self) -> list[Generation]:
        return [sample for sample in self.samples if not sample.has_had_last_update]

    def score_prompt_anew(self) -> None:
        """Drops the prompt's logprobs, and leaves them to the next prefill of the first unfinished sample."""
        if self.params.prompt_logprobs is not None:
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
