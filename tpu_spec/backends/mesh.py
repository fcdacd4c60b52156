"""Runs a back end on a mesh. With a split vocabulary: summarise on each chip, exchange once, select.

Every chip must meet the same collectives. So all of them learn which rows are left, and make the same trips.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tpu_spec.backends import rows
from tpu_spec.backends.batch import Batch, Drawn, Shard
from tpu_spec.backends.interface import Answer, Backend, Stages
from tpu_spec.backends.placement import Placement
from tpu_spec.call import Call, Options

_FALLBACKS_PER_CHIP = 8  # a kernel takes this many groups as quickly as one


def run(backend: Backend, placement: Placement, call: Call, options: Options) -> Answer:
    """The output is replicated, and kept logits are split like the given ones."""
    if backend.stages is None and call.cu_num_logits is not None:  # a request's rows may lie on several chips
        placement = dataclasses.replace(placement, batch_axes=())
    by_row, columns = placement.batch_axes or None, placement.vocab_axes or None
    width = -(-call.logits.shape[-1] // placement.num_shards) * placement.num_shards
    logits = {name: x for name in ("logits", "draft_logits") if (x := getattr(call, name)) is not None}
    call = call._replace(**{name: _with_width(x, width) for name, x in logits.items()})
    # jax 0.11 crashes on an empty input, so each chip makes its own drafts for K = 0.
    has_empty_drafts = call.drafts is not None and not call.num_drafts
    call = call._replace(drafts=None) if has_empty_drafts else call
    specs = jax.tree.map(lambda x: PartitionSpec(*[by_row][: x.ndim if backend.stages is None else 0]), call)
    specs = specs._replace(
        **{name: PartitionSpec(by_row, *[None] * (x.ndim - 2), columns) for name, x in logits.items()},
        grammar_bitmask=None if call.grammar_bitmask is None else PartitionSpec(by_row),
    )
    if AxisType.Explicit in placement.mesh.axis_types:
        call = jax.sharding.reshard(call, jax.tree.map(lambda x: NamedSharding(placement.mesh, x), specs))

    def on_each_chip(part: Call) -> Answer:
        if has_empty_drafts:
            part = part._replace(drafts=jnp.zeros((part.num_requests, 0), jnp.int32))
        if backend.stages is not None:
            return _run_stages(backend.stages, placement, part, options)
        answer = backend.run(part, options)
        return answer._replace(output=_gather(answer.output, placement.batch_axes))

    answer = jax.shard_map(
        on_each_chip,
        mesh=placement.mesh,
        in_specs=(specs,),
        out_specs=Answer(PartitionSpec(), PartitionSpec(), PartitionSpec(by_row, columns)),  # type: ignore[arg-type]
        axis_names=set(placement.mesh.axis_names) - set(placement.mesh.manual_axes),
        check_vma=False,
    )(call)
    return answer._replace(
        kept_logits=jax.tree.map(lambda x: _with_width(x, options.vocab_size), answer.kept_logits)
    )


def _run_stages(stages: Stages, placement: Placement, call: Call, options: Options) -> Answer:
    whole = rows.describe(call, options, placement.num_row_shards)
    size, width = len(whole) // placement.num_row_shards, call.logits.shape[-1]
    batch = whole.without_logits().slice(_index(placement.batch_axes) * size, size)
    batch = batch.replace(
        logits=whole.logits,
        draft_logits=whole.draft_logits,
        grammar_bitmask=whole.grammar_bitmask,
        first_rows=whole.first_rows,
    )
    if placement.vocab_axes:
        has_padding = width * placement.num_shards > options.vocab_size
        batch = batch.replace(shard=Shard(_index(placement.vocab_axes) * width, width, has_padding))
    if options.keeps_logits:
        batch = batch.adjusted(stages.adjust(batch, options))
    if placement.vocab_axes:
        drawn = _finish_fallbacks(
            stages, placement, batch, _from_summaries(stages, placement, batch, options), options
        )
    else:
        drawn = _gather(stages.draw(batch, options), placement.batch_axes)
    kept = None
    if options.keeps_logits:
        kept = rows.kept_logits(batch, jax.tree.map(lambda x: _own(x, placement.batch_axes), drawn))
    return Answer(rows.emit(drawn, call, options, placement.num_row_shards), drawn.is_fallback.sum(), kept)


def _from_summaries(stages: Stages, placement: Placement, batch: Batch, options: Options) -> Drawn:
    """Each chip gets all the summaries of its share of the groups. The result has the whole mesh's rows."""
    axes, num_shards, num_rows = placement.vocab_axes, placement.num_shards, len(batch.rows.request)
    size, summaries = -(-len(batch) // num_shards), stages.summarise(batch, options)
    summaries = jnp.pad(summaries, ((0, 0), (0, num_shards * size * batch.num_positions - num_rows), (0, 0)))
    summaries = lax.all_to_all(
        summaries.reshape(len(summaries), num_shards, -1, summaries.shape[2]), axes, 1, 0
    )
    first, described = _index(axes) * size, batch.without_logits()
    own = (
        described.take(first + jnp.arange(size)) if len(batch) % num_shards else described.slice(first, size)
    )
    drawn = _gather(stages.select(summaries, own, options), placement.batch_axes + axes)
    return jax.tree.map(lambda x: _by_row_shard(x, placement)[:, :num_rows].reshape(-1, *x.shape[1:]), drawn)


def _finish_fallbacks(
    stages: Stages, placement: Placement, batch: Batch, drawn: Drawn, options: Options
) -> Drawn:
    """Moves the groups that have a fallback row to one chip each, whole, and draws them there."""
    axes, positions = placement.vocab_axes, batch.num_positions if options.has_draft_logits else 1
    num_groups, num_shards = len(batch.rows.request) // positions, placement.num_shards
    is_left = drawn.is_fallback.reshape(-1, num_groups, positions).any(axis=2)  # bool[row shards, groups]
    size = min(-(-num_groups // num_shards), _FALLBACKS_PER_CHIP)
    per_trip = size * num_shards

    def whole_rows(columns: jax.Array) -> jax.Array:  # [shards * size, ..., W] -> [size, ..., shards * W]
        return lax.all_to_all(columns, axes, 0, columns.ndim - 1, tiled=True)

    def trip(index: jax.Array, drawn: Drawn) -> Drawn:
        # Where each group comes in this trip. Those that do not take part are outside it.
        places = jnp.where(is_left, jnp.cumsum(is_left, axis=1) - 1 - index * per_trip, -1)
        is_at = _own(places, placement.batch_axes) == jnp.arange(per_trip)[:, None]
        groups = jnp.where(is_at, jnp.arange(num_groups), num_groups).min(axis=1)
        sent, own = batch.by_row().take(groups), batch.by_row().take(_own(groups, axes))
        logits, draft_logits = jax.tree.map(whole_rows, (sent.logits, sent.draft_logits))
        own = own.replace(logits=logits, draft_logits=draft_logits, shard=None)
        finished = _gather(stages.draw(own, options), placement.batch_axes + axes)
        is_done = jnp.repeat((places >= 0) & (places < per_trip), positions).reshape(-1)
        places += per_trip * jnp.arange(len(places))[:, None]
        row_ids = (places[:, :, None] * positions + jnp.arange(positions)).reshape(-1)

        def merge(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(
                is_done.reshape(-1, *[1] * (old.ndim - 1)), jnp.take(new, row_ids, axis=0, mode="clip"), old
            )

        return jax.tree.map(merge, finished, drawn)._replace(is_fallback=drawn.is_fallback)

    return lax.fori_loop(0, -(-is_left.sum(axis=1).max() // per_trip), trip, drawn)


def _index(axes: tuple[str, ...]) -> Any:
    return lax.axis_index(axes) if axes else 0


def _own(array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Returns this chip's share of the first axis."""
    size = len(array) // math.prod(map(lax.axis_size, axes))
    return lax.dynamic_slice_in_dim(array, _index(axes) * size, size)


def _by_row_shard(array: jax.Array, placement: Placement) -> jax.Array:
    return array.reshape(placement.num_row_shards, -1, *array.shape[1:])


def _gather(per_row: Any, axes: tuple[str, ...]) -> Any:
    """Returns every chip's rows of a pytree of 32-bit arrays, in one round."""
    if not axes:
        return per_row
    leaves, structure = jax.tree.flatten(per_row)
    words = [lax.bitcast_convert_type(leaf, jnp.int32).reshape(len(leaf), -1) for leaf in leaves]
    gathered = lax.all_gather(jnp.concatenate(words, axis=1), axes, tiled=True)
    parts = lax.split(gathered, [part.shape[1] for part in words], axis=1)
    return structure.unflatten(
        lax.bitcast_convert_type(part, leaf.dtype).reshape(-1, *leaf.shape[1:])
        for part, leaf in zip(parts, leaves, strict=True)
    )


def _with_width(logits: jax.Array, width: int) -> jax.Array:
    """Adds or drops padding columns."""
    if logits.shape[-1] >= width:
        return logits if logits.shape[-1] == width else logits[..., :width]
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, width - logits.shape[-1])])
