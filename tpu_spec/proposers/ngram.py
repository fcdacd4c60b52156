"""Prompt lookup: what followed the sequence's last few tokens before is likely to follow them again."""

import dataclasses

import jax
import jax.numpy as jnp

from tpu_spec.proposers.interface import CachelessProposer

# The search goes only as far as the longest sequence, so its cost does not follow `max_model_len`.
_TOKENS_PER_PASS = 2048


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
        backs, span = jnp.arange(self.max_ngram), min(width, _TOKENS_PER_PASS + self.max_ngram)
        wanted = jnp.take_along_axis(token_ids, last - backs, axis=1, mode="clip")

        def search(index: jax.Array, best: jax.Array) -> jax.Array:
            """Scores the matches that end in one stretch: by their length, then by their end.

            Stretches overlap, so a match that one of them cuts short lies whole in the one before.
            """
            start = jnp.minimum(index * _TOKENS_PER_PASS, width - span)
            ends = start + jnp.arange(span)
            stretch = jax.lax.dynamic_slice_in_dim(token_ids, start, span, axis=1)
            still_matches, match_lengths = ends < last, jnp.zeros((len(last), span), jnp.int32)
            for back in range(self.max_ngram):
                is_equal = jnp.roll(stretch, back, axis=1) == wanted[:, back, None]
                still_matches &= (ends - start >= back) & is_equal
                match_lengths += still_matches
            scores = jnp.where(match_lengths > 0, match_lengths * width + ends, 0)
            return jnp.maximum(best, scores.max(axis=1, keepdims=True))

        best = jax.lax.fori_loop(0, -(-lengths.max() // _TOKENS_PER_PASS), search, jnp.zeros_like(last))
        end, is_found = best % width, best // width >= self.min_ngram
        # A match close to the end runs into its own copy, so the continuation repeats with that period.
        sources = end + 1 + jnp.arange(num_speculative_tokens) % jnp.maximum(last - end, 1)
        return jnp.where(is_found, jnp.take_along_axis(token_ids, sources, axis=1, mode="clip"), -1)
