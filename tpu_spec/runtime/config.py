"""An engine's options. All of them are fixed when its programs are compiled."""

import dataclasses

from tpu_spec.metadata.buckets import padding_buckets
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import parse_integer
from tpu_spec.sampling import arguments, backends
from tpu_spec.verification.verify import METHODS


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/engine.md describes each option."""

    num_speculative_tokens: int = 4
    method: str = "coupled"
    max_num_seqs: int = 8
    min_batch_bucket: int = 1
    max_model_len: int = 2048
    num_steps: int = 8
    prefill_chunk_size: int = 64
    block_size: int = 16
    logprobs_mode: str = "raw"
    implementation: str | None = None
    capacities: Capacities | None = None

    def __post_init__(self) -> None:
        lowest = dict.fromkeys(
            ("max_num_seqs", "min_batch_bucket", "num_steps", "prefill_chunk_size", "block_size"), 1
        )
        for name, low in (lowest | {"num_speculative_tokens": 0, "max_model_len": 2}).items():
            object.__setattr__(self, name, parse_integer(name, getattr(self, name), low=low))
        arguments.check_choice("method", self.method, METHODS)
        arguments.check_logprobs_mode(self.logprobs_mode)
        if not isinstance(self.capacities, Capacities | None):
            raise ValueError(f"capacities must be a Capacities, not {self.capacities!r}.")
        backends.resolve(self.implementation)

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def num_blocks(self) -> int:
        return self.max_num_seqs * self.blocks_per_sequence

    @property
    def batch_buckets(self) -> list[int]:
        return padding_buckets(self.max_num_seqs, smallest=self.min_batch_bucket)

    @property
    def request_capacities(self) -> Capacities:
        """By default no output can overflow its history."""
        return self.capacities or Capacities(max_distinct_output_tokens=self.max_model_len)
