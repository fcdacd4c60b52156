"""Each running request's parameters and token history, which stay on the device from step to step.

Under asynchronous scheduling the host prepares a step before it has seen the last one's tokens. So the
program that draws a token also appends it here, and the host only says which slot each row of logits uses.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.metadata.layout import Capacities, Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, metadata_shape

PADDING_SLOT = 0  # holds no request, and never changes


class Histories(NamedTuple):
    meta: TPUSupportedSamplingMetadata  # a row for each slot
    positions: jax.Array  # i32[S]: the index in its sequence of each request's next token

    def take(self, slots: jax.Array) -> Self:  # i32[B]
        return jax.tree.map(lambda table: table[slots], self)

    def after(self, token_ids: jax.Array) -> "Histories":  # i32[S, n], padded with -1
        return Histories(
            self.meta.advance(token_ids), self.positions + (token_ids >= 0).sum(axis=1, dtype=jnp.int32)
        )

    def append(self, slots: jax.Array, token_ids: jax.Array) -> Self:  # i32[B], i32[B, n]
        rows = self.take(slots)
        advanced = rows.after(jnp.where((slots != PADDING_SLOT)[:, None], token_ids, -1))
        return jax.tree.map(
            lambda table, old, new: table if new is old else table.at[slots].set(new), self, rows, advanced
        )


def empty_histories(num_slots: int, vocab_size: int, capacities: Capacities) -> Histories:
    shapes = metadata_shape(num_slots, vocab_size, capacities)
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    padding = as_records(HostBatch(1, vocab_size, capacities), [PADDING_SLOT], [0])
    return write_records(Histories(zeros, jnp.zeros(num_slots, jnp.int32)), jnp.asarray(padding))


def widen_histories(histories: Histories, capacities: Capacities) -> Histories:
    """Returns the same requests with more room for their lists."""
    meta = histories.meta
    assert meta.vocab_size is not None
    shapes, structure = jax.tree.flatten(metadata_shape(meta.padded_num_reqs, meta.vocab_size, capacities))
    blanks = [-1] + [0] * len(Tables._fields)  # the first table ends with the stop tokens
    tables = [
        jnp.pad(table, ((0, 0), (0, shape.shape[1] - table.shape[1])), constant_values=blank)
        for table, shape, blank in zip(jax.tree.leaves(meta), shapes, blanks, strict=True)
    ]
    return histories._replace(meta=jax.tree.unflatten(structure, tables))


def as_records(batch: HostBatch, slots: list[int], positions: list[int]) -> np.ndarray:  # i32[J, width]
    """Lays each request out in one row, so that one copy takes it to the device: slot, tables, position."""
    tables = [
        batch.tables[name].view(np.int32)
        if name in batch.tables
        else np.zeros(batch.shapes[name].shape, np.int32)
        for name in Tables._fields
    ]
    slot_column, position_column = np.array([slots, positions], np.int32)[:, :, None]
    return np.concatenate([slot_column, batch.packed, *tables, position_column], axis=1)


def write_records(histories: Histories, records: jax.Array) -> Histories:  # i32[J, width]
    tables, structure = jax.tree.flatten(histories.meta)
    slots, *parts, positions = jnp.split(records, np.cumsum([1, *(t.shape[1] for t in tables)]), axis=1)
    written = [
        table.at[slots[:, 0]].set(lax.bitcast_convert_type(part, table.dtype))
        for table, part in zip(tables, parts, strict=True)
    ]
    return Histories(
        jax.tree.unflatten(structure, written), histories.positions.at[slots[:, 0]].set(positions[:, 0])
    )
