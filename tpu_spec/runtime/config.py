"""An engine's options. All of them are fixed when its programs are compiled."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from tpu_spec.core.call import METHODS
from tpu_spec.metadata.buckets import padding_buckets
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE, Capacities
from tpu_spec.metadata.params import parse_integer, parse_list, parse_token_ids
from tpu_spec.models.interface import Model
from tpu_spec.models.tpu_attention import block_tables_fit
from tpu_spec.sampler import arguments
from tpu_spec.sampler.backends import choice

_LOWEST = {
    "max_num_seqs": 1,
    "min_batch_bucket": 1,
    "max_model_len": 2,
    "num_steps": 1,
    "max_queue_len": 1,
}
_BY_PLATFORM: Any = None  # until `for_platform` fills it in
_BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
# Each is a program to compile for every batch bucket. The best K is mostly from 1 to 4.
_AUTO_WIDTHS = (0, 1, 2, 4, 7, 15)
_DEFAULT_K, _AUTO_MAX_K = 4, 7
_MAX_ADMITTED_TOKENS = 1 << 15
_PREFILL_TOKENS_PER_SEQ, _SMALL_MODEL_WEIGHTS = 64, 500_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/engine.md describes each option."""

    num_speculative_tokens: int | str = _DEFAULT_K  # or "auto"
    method: str = "coupled"
    max_num_seqs: int = 8
    min_batch_bucket: int = 1
    max_model_len: int = 2048
    num_steps: int = 8
    prefill_chunk_size: int = _BY_PLATFORM
    max_prefill_seqs: int = _BY_PLATFORM
    block_size: int = _BY_PLATFORM
    num_blocks: int | None = None
    enable_prefix_caching: bool = True
    max_queue_len: int = 4096
    logprobs_mode: str = "raw"
    return_sampling_mask: bool = False
    thinking_tags: Sequence[str | Sequence[int]] | None = None  # the start and the end; empty for none
    implementation: str | None = None
    capacities: Capacities | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, low in _LOWEST.items():
            object.__setattr__(self, name, parse_integer(name, getattr(self, name), low=low))
        for name in ("prefill_chunk_size", "max_prefill_seqs", "block_size", "num_blocks"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse_integer(name, getattr(self, name), low=1))
        if not isinstance(k := self.num_speculative_tokens, str):
            object.__setattr__(self, "num_speculative_tokens", parse_integer("num_speculative_tokens", k))
        elif k != "auto":
            raise ValueError(f"num_speculative_tokens must be an integer or 'auto', not {k!r}.")
        for name in ("enable_prefix_caching", "return_sampling_mask"):
            object.__setattr__(self, name, arguments.check_flag(name, getattr(self, name)))
        object.__setattr__(self, "thinking_tags", _parse_tags(self.thinking_tags))
        arguments.check_choice("method", self.method, METHODS)
        arguments.check_logprobs_mode(self.logprobs_mode)
        if not isinstance(self.capacities, Capacities | None):
            raise ValueError(f"capacities must be a Capacities, not {self.capacities!r}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ValueError(f"cache_dir must be a folder's path, not {self.cache_dir!r}.")
        choice.check_implementation(self.implementation)

    def for_model(self, model: Model, platform: str | None = None) -> Self:
        """Returns the options as they apply to this model. Its parameters may be shapes."""
        context_length = model.context_length
        config = dataclasses.replace(self, max_model_len=min(self.max_model_len, context_length))
        if config != self:
            warnings.warn(
                f"max_model_len={self.max_model_len} is cut to the context, {context_length}.", stacklevel=3
            )
        config = config.for_platform(platform, sum(map(np.size, jax.tree.leaves(model.params))))
        if config.pool_size < config.blocks_per_sequence:
            raise ValueError(
                f"num_blocks={self.num_blocks} is too few for max_model_len={config.max_model_len}."
                f" Raise it to {config.blocks_per_sequence}, or lower max_model_len."
            )
        return config

    def for_platform(self, platform: str | None = None, num_weights: float = math.inf) -> Self:
        """Fills in the defaults that depend on the kind of device, by default JAX's."""
        platform = platform or jax.default_backend()
        # A CPU pays for every row of padding. An accelerator takes hundreds in the time of one, and a GPU
        # runs a small model on a thousand in less time than its host takes to launch the pass.
        is_bound_by_launches = platform == "gpu" and num_weights <= _SMALL_MODEL_WEIGHTS
        num_seqs = 1 if platform == "cpu" else 16 if is_bound_by_launches else 8
        return dataclasses.replace(
            self,
            prefill_chunk_size=self.prefill_chunk_size or num_seqs * _PREFILL_TOKENS_PER_SEQ,
            max_prefill_seqs=self.max_prefill_seqs or num_seqs,
            block_size=self._block_size_on(platform),
        )

    def _block_size_on(self, platform: str) -> int:
        def fits(block_size: int) -> bool:
            blocks_per_sequence = -(-self.max_model_len // block_size)
            return platform != "tpu" or block_tables_fit(self.max_num_seqs, blocks_per_sequence)

        smallest = next(filter(fits, _BLOCK_SIZES), None)
        if (block_size := self.block_size or smallest) and fits(block_size):
            return block_size
        remedy = f"Raise block_size to {smallest}, leave it out, or lower" if smallest else "Lower"
        raise ValueError(
            f"With block_size={self.block_size or _BLOCK_SIZES[-1]}, the block tables of"
            f" {self.max_num_seqs} requests of {self.max_model_len} tokens do not fit a TPU's scalar memory."
            f" {remedy} max_num_seqs or max_model_len."
        )

    def draft_widths(self, most_drafts: int | None = None) -> tuple[int, ...]:
        """Returns the values of K to compile for, rising. `most_drafts` is the drafter's own limit."""
        if not isinstance(self.num_speculative_tokens, str):
            return (self.num_speculative_tokens,)
        largest = min(most_drafts or _AUTO_MAX_K, _AUTO_WIDTHS[-1])
        if self.method != "coupled":  # a seed's text then depends on K, so it must not depend on the clock
            return (min(_DEFAULT_K, largest),)
        return (*(k for k in _AUTO_WIDTHS if k < largest), largest)

    @property
    def prefill_widths(self) -> dict[int, int]:
        """Each request's tokens in a pass, by the number of requests: one, or several that share a chunk."""
        count = min(self.max_prefill_seqs, self.max_num_seqs, self.prefill_chunk_size)
        return {rows: self.prefill_chunk_size // rows for rows in (1, count)}

    @property
    def num_admitted_at_once(self) -> int:
        """As many as a prefill pass takes, unless their padding would make the copy slow."""
        return max(min(max(self.prefill_widths), _MAX_ADMITTED_TOKENS // self.max_model_len), 1)

    def bucket_for(self, num_reqs: int) -> int:
        return next(size for size in self.batch_buckets if size >= num_reqs)

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def pool_size(self) -> int:
        """The KV cache's blocks. By default every slot can reach `max_model_len` at once."""
        return self.num_blocks or self.max_num_seqs * self.blocks_per_sequence

    @property
    def batch_buckets(self) -> list[int]:
        return padding_buckets(self.max_num_seqs, smallest=self.min_batch_bucket)

    @property
    def request_capacities(self) -> Capacities:
        """By default no output can overflow its history."""
        return self.capacities or _default_capacities(self.max_model_len)


@functools.cache
def _default_capacities(max_model_len: int) -> Capacities:
    return Capacities(max_distinct_output_tokens=max_model_len)


def _parse_tags(value: Any) -> tuple[str | tuple[int, ...], ...] | None:
    if value is None:
        return None
    tags = tuple(
        tag if isinstance(tag, str) else tuple(parse_token_ids("thinking_tags", tag, MAX_VOCAB_SIZE).tolist())
        for tag in parse_list("thinking_tags", value)
    )
    if len(tags) not in (0, 2) or not all(tags):
        raise ValueError(
            f"thinking_tags must be a start and an end, as texts or lists of ids, not {value!r}."
        )
    return tags
