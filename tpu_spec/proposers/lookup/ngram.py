"""Prompt lookup: what followed the sequence's last few tokens before is likely to follow them again."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.proposers.interface import CachelessProposer

# The search goes only as far as the longest sequence, so its cost does not follow `max_model_len`.
_TOKENS_PER_PASS = 2048


class Match(NamedTuple):
    """An earlier occurrence of each sequence's last tokens."""

    length: jax.Array  # i32[B]; 0 where there is none
    continuation: jax.Array  # i32[B, K]: what followed it, up to the first -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class NgramProposer(CachelessProposer):
    """Copies what followed the longest earlier match of the sequence's end, the latest among equals."""

    min_ngram: int = 1
    max_ngram: int = 4

    def __post_init__(self) -> None:
        if not 1 <= self.min_ngram <= self.max_ngram:
            raise ValueError(f"min_ngram={self.min_ngram} must be from 1 to max_ngram={self.max_ngram}.")

    def guess(self, token_ids: jax.Array, lengths: jax.Array, num_speculative_tokens: int) -> jax.Array:
        match = longest_match(token_ids, lengths, self.max_ngram, num_speculative_tokens)
        return jnp.where(match.length[:, None] >= self.min_ngram, match.continuation, -1)


def longest_match(
    token_ids: jax.Array,  # i32[B, L]
    lengths: jax.Array,  # i32[B]
    max_length: int,
    num_drafts: int,
) -> Match:
    """Finds the longest end of each sequence that occurs earlier in it, the latest among equals."""
    width, last = token_ids.shape[1], lengths[:, None] - 1
    span = min(width, _TOKENS_PER_PASS + max_length)
    backs = jnp.arange(max_length, dtype=jnp.int32)
    wanted = jnp.take_along_axis(token_ids, last - backs[None], axis=1, mode="clip")

    def search(index: jax.Array, best: jax.Array) -> jax.Array:
        """Scores the matches that end in one stretch: by their length, then by their end.

        Stretches overlap, so a match that one of them cuts short lies whole in the one before.
        """
        start = jnp.minimum(index * _TOKENS_PER_PASS, width - span)
        ends = start + jnp.arange(span, dtype=jnp.int32)[None]
        stretch = jax.lax.dynamic_slice_in_dim(token_ids, start, span, axis=1)
        stretch = jnp.pad(stretch, ((0, 0), (max_length, 0)), constant_values=-1)
        still_matches, match_lengths = ends < last, jnp.zeros((len(last), span), jnp.int32)
        for back in range(max_length):
            still_matches &= stretch[:, max_length - back :][:, :span] == wanted[:, back, None]
            match_lengths += still_matches
        scores = jnp.where(match_lengths > 0, match_lengths * width + ends, 0)
        return jnp.maximum(best, scores.max(axis=1, keepdims=True).astype(best.dtype))

    num_passes = 1 if span == width else -(-lengths.max() // _TOKENS_PER_PASS)
    best = jax.lax.fori_loop(0, num_passes, search, jnp.zeros_like(last), unroll=span == width or None)
    length, end = jnp.divmod(best, width)
    # A match close to the end runs into its own copy, so the continuation repeats with that period.
    sources = end + 1 + jnp.arange(num_drafts)[None] % jnp.maximum(last - end, 1)
    continuation = jnp.take_along_axis(token_ids, sources, axis=1, mode="clip")
    return Match(length[:, 0], jnp.where(length > 0, continuation, -1))
