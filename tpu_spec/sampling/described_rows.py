"""What `sample` and `verify` say about their rows of logits, for the code that draws from them."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.layout import DEFAULT_CHUNK_BYTES
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampling.whole_rows import RowOperations


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What is fixed when a program is compiled."""

    vocab_size: int
    logprobs_mode: str
    implementation: str | None
    max_chunk_bytes: int = DEFAULT_CHUNK_BYTES
    is_ragged: bool = False  # otherwise every request has the same number of rows


class Rows(NamedTuple):
    """What each row of logits stands for, all [R]. A request's rows are consecutive."""

    request: jax.Array  # i32
    offset: jax.Array  # i32: how many of the request's drafts come before this row
    params: DrawParams


class RatioTest(Protocol):
    """A way to verify drafts that needs the drafter's logits."""

    @property
    def draft_logits(self) -> jax.Array: ...  # [B, K, >=V]

    @property
    def is_block(self) -> bool: ...

    def redirect(
        self, logits: jax.Array, rows: Rows, row: RowOperations
    ) -> tuple[jax.Array, DrawParams, jax.Array]:
        """Takes a chunk's adjusted logits.

        Returns the logits and parameters to draw with, and the tokens that need no draw (negative elsewhere).
        """


def for_each_row(per_request: Any, request: jax.Array, options: Options) -> Any:
    """Returns `x[request]` of each array in a pytree, for all the rows. A TPU gathers slowly."""
    if options.is_ragged:
        return jax.tree.map(lambda x: x[request], per_request)
    return jax.tree.map(lambda x: jnp.repeat(x, len(request) // len(x), axis=0), per_request)


def history_of_rows(
    meta: TPUSupportedSamplingMetadata, rows: Rows, draft_token_ids: jax.Array
) -> TPUSupportedSamplingMetadata:
    """Returns metadata with one entry per row, which has seen the drafts before that row."""
    row_meta = jax.tree.map(lambda x: x[rows.request], meta)
    if num_drafts := draft_token_ids.shape[1]:
        is_seen = jnp.arange(num_drafts) < rows.offset[:, None]
        return row_meta.advance(jnp.where(is_seen, draft_token_ids[rows.request], -1))
    return row_meta
