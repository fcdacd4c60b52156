"""Each running request's parameters and token history, which stay on the device from step to step.

Under asynchronous scheduling the host prepares a step before it has seen the last one's tokens. So the
program that draws a token also appends it here, and the host only says which slot each row of logits uses.

A slot has room for every distinct token that an output can have, which few outputs come near. So a step works
on the first columns only. It chooses how many on the device, from `Tiers`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.metadata.layout import Capacities, Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import metadata_shape, settings_of
from tpu_spec.serving.table import Table

PADDING_SLOT = 0  # holds no request, and never changes
# Capacities that differ only in their room for distinct outputs, which grows. The histories have the last.
Tiers = tuple[Capacities, ...]


def tiers_of(first: Capacities, most_distinct_outputs: int) -> Tiers:
    """Each tier compiles the sampler once more, so there are at most three."""
    room = first.max_distinct_output_tokens
    rooms = [each for each in (room, 4 * room) if each < most_distinct_outputs] + [most_distinct_outputs]
    return tuple(dataclasses.replace(first, max_distinct_output_tokens=each) for each in rooms)


def take(histories: Table, slots: jax.Array, capacities: Capacities) -> Table:  # i32[B]
    """Returns these slots' rows, cut to the capacities."""
    widths, structure = _layout(histories, capacities)
    tables = zip(jax.tree.leaves(histories), widths, strict=True)
    return jax.tree.unflatten(structure, [x.at[slots, :width].get(mode="clip") for x, width in tables])


def read(histories: Table, slots: jax.Array, tiers: Tiers, num_new: int, use: Callable[[Table], Any]) -> Any:
    """Returns `use(rows)`, for rows with room for `num_new` more tokens."""
    branches = [lambda tier=tier: use(take(histories, slots, tier)) for tier in tiers]
    return lax.switch(_tier_index(histories, slots, tiers, num_new), branches)


def append(histories: Table, slots: jax.Array, tiers: Tiers, token_ids: jax.Array) -> Table:  # i32[B, n]
    token_ids = jnp.where((slots != PADDING_SLOT)[:, None], token_ids, -1)

    def append_in(tier: Capacities, _: Any, histories: Table) -> Table:
        old = take(histories, slots, tier)
        tables, structure = jax.tree.flatten(histories)
        changes = zip(tables, jax.tree.leaves(old), jax.tree.leaves(old.appended(token_ids)), strict=True)
        written = [x if now is was else x.at[slots, : now.shape[1]].set(now) for x, was, now in changes]
        return jax.tree.unflatten(structure, written)

    if len(tiers) == 1:
        return append_in(tiers[0], 0, histories)
    chosen = _tier_index(histories, slots, tiers, token_ids.shape[1])
    for index, tier in enumerate(tiers):  # a loop of one turn or none writes in place, and a branch may copy
        num_turns = (chosen == index).astype(jnp.int32)
        histories = lax.fori_loop(0, num_turns, functools.partial(append_in, tier), histories)
    return histories


def _tier_index(histories: Table, slots: jax.Array, tiers: Tiers, num_new: int) -> jax.Array:
    needed = settings_of(histories.meta).num_distinct_outputs[slots].max() + num_new
    return jnp.sum(needed > jnp.array([tier.max_distinct_output_tokens for tier in tiers[:-1]], jnp.int32))


def empty_histories(num_slots: int, vocab_size: int, capacities: Capacities) -> Table:
    zeros = jax.tree.map(jnp.zeros_like, metadata_shape(num_slots, vocab_size, capacities))
    padding = as_records(HostBatch(1, vocab_size, capacities), [PADDING_SLOT])
    return write_records(Table(zeros), jnp.asarray(padding), capacities)


def as_records(batch: HostBatch, slots: list[int]) -> np.ndarray:  # i32[J, width]
    """Lays each request out in one row, so that one copy takes it to the device: slot, then tables."""
    tables = [
        batch.tables[name].view(np.int32)
        if name in batch.tables
        else np.zeros(batch.shapes[name].shape, np.int32)
        for name in Tables._fields
    ]
    return np.concatenate([np.array(slots, np.int32)[:, None], batch.packed, *tables], axis=1)


def write_records(histories: Table, records: jax.Array, capacities: Capacities) -> Table:  # i32[J, width]
    """The records were packed with these capacities. The rest of each slot is cleared."""
    tables, structure = jax.tree.flatten(histories)
    slots, *parts = lax.split(records, [1, *_layout(histories, capacities)[0]], axis=1)
    rows = [
        lax.bitcast_convert_type(jnp.pad(part, ((0, 0), (0, table.shape[1] - part.shape[1]))), table.dtype)
        for table, part in zip(tables, parts, strict=True)
    ]
    return histories.put(slots[:, 0], jax.tree.unflatten(structure, rows))


def _layout(histories: Table, capacities: Capacities) -> tuple[list[int], Any]:
    """Returns the width of each table under other capacities, and the structure of their pytree."""
    assert histories.meta.vocab_size is not None
    shapes, structure = jax.tree.flatten(Table(metadata_shape(1, histories.meta.vocab_size, capacities)))
    return [shape.shape[1] for shape in shapes], structure
