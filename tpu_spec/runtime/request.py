"""A request on the host: its `n` samples, and the one output that they make together."""

import dataclasses
from collections.abc import Hashable

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate


@dataclasses.dataclass(frozen=True, eq=False)
class HostRequest:
    samples: list[Generation]  # the first also scores the prompt

    @property
    def request_id(self) -> Hashable:
        return self.samples[0].request_id

    @property
    def params(self) -> SamplingParams:
        return self.samples[0].params

    @property
    def unfinished(self) -> list[Generation]:
        return [sample for sample in self.samples if not sample.has_had_last_update]

    def take_update(self, sample: Generation) -> StreamUpdate:
        """The last update of the last sample to finish holds the output."""
        update = sample.take_update()
        if not (sample.is_finished and all(x is sample or x.has_had_last_update for x in self.samples)):
            return update
        completions = [sample.completion() for sample in self.samples]
        output = RequestOutput(
            **vars(completions[0]),
            outputs=completions,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.samples[0].prompt_logprobs,
        )
        return dataclasses.replace(update, output=output)
