"""Each running request's parameters and token history, which stay on the device from step to step.

Under asynchronous scheduling the host prepares a step before it has seen the last one's tokens. So the
program that draws a token also appends it here, and the host only says which slot each row of logits uses.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.metadata.layout import Capacities, Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.serving.table import Table

PADDING_SLOT = 0  # holds no request, and never changes


def append(histories: Table, slots: jax.Array, token_ids: jax.Array) -> Table:  # i32[B], i32[B, n]
    return histories.appended_at(slots, jnp.where((slots != PADDING_SLOT)[:, None], token_ids, -1))


def empty_histories(num_slots: int, vocab_size: int, capacities: Capacities) -> Table:
    zeros = jax.tree.map(jnp.zeros_like, metadata_shape(num_slots, vocab_size, capacities))
    return write_records(
        Table(zeros), jnp.asarray(as_records(HostBatch(1, vocab_size, capacities), [PADDING_SLOT]))
    )


def widen_histories(histories: Table, capacities: Capacities) -> Table:
    """Returns the same requests with more room for their outputs."""
    meta = histories.meta
    assert meta.vocab_size is not None
    shapes, structure = jax.tree.flatten(metadata_shape(meta.padded_num_reqs, meta.vocab_size, capacities))
    tables = zip(jax.tree.leaves(meta), shapes, strict=True)
    padded = [jnp.pad(table, ((0, 0), (0, wide.shape[1] - table.shape[1]))) for table, wide in tables]
    return Table(jax.tree.unflatten(structure, padded))


def as_records(batch: HostBatch, slots: list[int]) -> np.ndarray:  # i32[J, width]
    """Lays each request out in one row, so that one copy takes it to the device: slot, then tables."""
    tables = [
        batch.tables[name].view(np.int32)
        if name in batch.tables
        else np.zeros(batch.shapes[name].shape, np.int32)
        for name in Tables._fields
    ]
    return np.concatenate([np.array(slots, np.int32)[:, None], batch.packed, *tables], axis=1)


def write_records(histories: Table, records: jax.Array) -> Table:  # i32[J, width]
    tables, structure = jax.tree.flatten(histories)
    slots, *parts = lax.split(records, [1, *(table.shape[1] for table in tables)], axis=1)
    rows = [lax.bitcast_convert_type(part, table.dtype) for table, part in zip(tables, parts, strict=True)]
    return histories.put(slots[:, 0], jax.tree.unflatten(structure, rows))
