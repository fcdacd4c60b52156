"""The requests that are running, one in each row. The table stays on the device from step to step."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, with_settings
from tpu_spec.proposers.drafts import Drafts


class Table(NamedTuple):
    """A host that keeps the sequences and drafts itself, as vLLM does, needs only the metadata."""

    meta: TPUSupportedSamplingMetadata  # each request's parameters, history and position
    token_ids: Any = None  # i32[B, max_model_len]; while decoding, the target has not read the last one
    scope: Any = None  # i32[B, SCOPE_WORDS]; see `TargetStep.scopes`
    is_decoding: Any = None  # bool[B]: past its prompt, and not finished
    drafts: Any = None  # the `Drafts` for the next step

    @classmethod
    def joining(
        cls, meta: TPUSupportedSamplingMetadata, token_ids: jax.Array, length: jax.Array, scope: jax.Array
    ) -> Self:
        """Returns rows for new requests, whose first `length` tokens are known. They have no drafts yet."""
        return cls(with_settings(meta, position=length), token_ids, scope, jnp.zeros(len(length), bool))

    @property
    def length(self) -> jax.Array:  # i32[B]
        return settings_of(self.meta).position

    def take(self, rows: jax.Array) -> Self:  # i32[n]; a row past the last reads as the last
        return jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), self)

    def put(self, rows: jax.Array, new: "Table") -> Self:
        """Writes the fields that `new` has. A row past the last is dropped."""
        given = {name: x for name, x in new._asdict().items() if x is not None}
        return self._replace(**put_rows({name: getattr(self, name) for name in given}, rows, given))

    def appended(self, token_ids: jax.Array) -> Self:  # i32[B, n], padded with -1
        table = self._replace(meta=self.meta.advance(token_ids))
        if self.token_ids is None:
            return table
        num_rows, max_length = self.token_ids.shape
        places = self.length[:, None] + jnp.arange(token_ids.shape[1])[None]
        written = self.token_ids.at[
            jnp.arange(num_rows)[:, None], jnp.where(token_ids >= 0, places, max_length)
        ]
        return table._replace(token_ids=written.set(token_ids, mode="drop"))

    def tokens_at(self, positions: jax.Array) -> jax.Array:  # i32[B, n] -> i32[B, n]
        return jnp.take_along_axis(self.token_ids, positions, axis=1, mode="clip")

    def decode_inputs(self) -> tuple[jax.Array, jax.Array]:  # i32[B, K + 1], i32[B]
        """Returns each newest token followed by its drafts, and how many of those the target is to read."""
        token_ids = jnp.concatenate([self.tokens_at(self.length[:, None] - 1), self.drafts.token_ids], axis=1)
        return jnp.maximum(token_ids, 0), jnp.where(self.is_decoding, (token_ids >= 0).sum(axis=1), 0)

    def with_num_drafts(self, k: int) -> Self:
        """Cuts or pads the drafts. K varies only under "coupled", where they come without logits."""
        kept = self.drafts.token_ids[:, :k]
        token_ids = jnp.pad(kept, ((0, 0), (0, k - kept.shape[1])), constant_values=-1)
        return self._replace(drafts=Drafts(token_ids, self.drafts.logits))


def put_rows(arrays: Any, rows: jax.Array, new: Any) -> Any:
    return jax.tree.map(lambda x, own: x.at[rows].set(own, mode="drop"), arrays, new)


def where_rows(condition: jax.Array, chosen: Any, others: Any) -> Any:  # bool[B], and pytrees of [B, ...]
    return jax.tree.map(
        lambda a, b: jnp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others
    )
