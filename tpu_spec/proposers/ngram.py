"""Prompt lookup: what followed the sequence's last few tokens before is likely to follow them again."""

import dataclasses

import jax
import jax.numpy as jnp

from tpu_spec.proposers.interface import CachelessProposer


@dataclasses.dataclass(frozen=True, kw_only=True)
class NgramProposer(CachelessProposer):
    """Copies what followed the longest earlier match of the sequence's end, the latest among equals."""

    min_ngram: int = 1
    max_ngram: int = 4

    def __post_init__(self) -> None:
        if not 1 <= self.min_ngram <= self.max_ngram:
            raise ValueError(f"min_ngram={self.min_ngram} must be from 1 to max_ngram={self.max_ngram}.")

    def guess(self, token_ids: jax.Array, lengths: jax.Array, num_speculative_tokens: int) -> jax.Array:
        width, last = token_ids.shape[1], lengths[:, None] - 1
        ends = jnp.arange(width)
        still_matches, match_lengths = ends < last, jnp.zeros_like(token_ids)
        for back in range(self.max_ngram):
            wanted = jnp.take_along_axis(token_ids, last - back, axis=1, mode="clip")
            still_matches &= (ends >= back) & (jnp.roll(token_ids, back, axis=1) == wanted)
            match_lengths += still_matches
        best = jnp.max(match_lengths * width + ends, axis=1, keepdims=True)
        end, is_found = best % width, best // width >= self.min_ngram
        # A match close to the end runs into its own copy, so the continuation repeats with that period.
        sources = end + 1 + jnp.arange(num_speculative_tokens) % jnp.maximum(last - end, 1)
        return jnp.where(is_found, jnp.take_along_axis(token_ids, sources, axis=1, mode="clip"), -1)
