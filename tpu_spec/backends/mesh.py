"""Runs a back end on a mesh.

With a split vocabulary each chip summarises its columns, the chips exchange the summaries once, and each
selects for its share of the rows. Only fallback rows travel whole. A back end that has no summaries gets all
of its share whole.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tpu_spec.backends.batch import Batch, Drawn, answer_of
from tpu_spec.backends.interface import Backend
from tpu_spec.backends.placement import Axes, Placement
from tpu_spec.call import Call, Options
from tpu_spec.results import Answer

# Each trip moves this many rows to every chip, however few have fallen back.
_FALLBACK_ROWS_PER_CHIP = 4


def run(backend: Backend, placement: Placement, call: Call, options: Options) -> Answer:
    """The answer is replicated, but for a draft's logits, which stay on the chips that drew from them."""
    is_flat, vocab_axes = call.cu_num_logits is not None, placement.vocab_axes
    can_split = not is_flat or (backend.draw_rows is not None and call.draft_logits is None)
    batch_axes = row_axes = placement.batch_axes if can_split else ()
    summaries = backend.summaries if vocab_axes and not options.is_draft else None
    trades_columns = vocab_axes and summaries is None
    if trades_columns and can_split and len(call.logits) % placement.size(batch_axes + vocab_axes) == 0:
        row_axes += vocab_axes
    # The compiler would carry a split of the requests back into the caller's model. So along axes that the
    # model does not split them by, they come in whole, and each chip takes its own.
    request_axes = () if is_flat or options.is_draft else batch_axes
    taken_axes = () if is_flat else row_axes[len(request_axes) :]

    def whole_rows(columns: jax.Array) -> jax.Array:
        if row_axes == batch_axes:  # too few rows to share out
            return lax.all_gather(columns, vocab_axes, axis=columns.ndim - 1, tiled=True)
        return _trade(columns, vocab_axes)

    def on_each_chip(part: Call) -> Answer:
        if taken_axes:
            requests = part._replace(logits=None, draft_logits=None, grammar_bitmask=None)
            own = jax.tree.map(lambda x: _own_share(x, taken_axes), requests)
            part = own._replace(grammar_bitmask=part.grammar_bitmask, **_logits_of(part))
        if call.drafts is not None and part.drafts is None:
            part = part._replace(drafts=jnp.zeros((part.num_requests, 0), jnp.int32))
        if trades_columns:
            part = part._replace(**jax.tree.map(whole_rows, _logits_of(part)))
        if backend.draw_rows is None or not (summaries or (is_flat and row_axes)):
            output, num_fallbacks, kept_logits = backend.run(part, options)
            return _gather(Answer(output, num_fallbacks), row_axes)._replace(kept_logits=kept_logits)
        # Flat logits are split by row, and every request is here. Dense ones are split by request.
        by_row, by_request = (row_axes, ()) if is_flat else ((), row_axes)
        batch = Batch.of(part, options, placement.size(by_row), lax.axis_index(by_row) if by_row else 0)
        if summaries:
            drawn = _from_summaries(*summaries, batch, vocab_axes, options)
            drawn = _finish_fallbacks(backend.draw_rows, drawn, batch, vocab_axes, batch_axes, options)
        else:
            drawn = backend.draw_rows(batch, options)
        return _gather(answer_of(_gather(drawn, by_row), part, placement.size(by_row)), by_request)

    # jax 0.11 crashes on an empty input, so each chip makes its own drafts for K = 0.
    given = call._replace(drafts=call.drafts if call.num_drafts else None)
    if vocab_axes:
        width = call.logits.shape[-1] + -call.logits.shape[-1] % placement.size(vocab_axes)
        given = given._replace(**jax.tree.map(lambda x: _with_width(x, width), _logits_of(call)))
    rows, columns = batch_axes or None, vocab_axes or None
    specs = jax.tree.map(lambda _: PartitionSpec(request_axes or None), given)._replace(
        **jax.tree.map(lambda x: PartitionSpec(rows, *[None] * (x.ndim - 2), columns), _logits_of(call)),
        grammar_bitmask=None if call.grammar_bitmask is None else PartitionSpec(row_axes or None),
    )
    mesh = placement.mesh
    if AxisType.Explicit in mesh.axis_types:
        given = jax.sharding.reshard(given, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    return jax.shard_map(
        on_each_chip,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=Answer(PartitionSpec(), PartitionSpec(), PartitionSpec(row_axes or None)),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(given)


def _from_summaries(
    summarise: Callable[..., Any], select: Callable[..., Drawn], batch: Batch, axes: Axes, options: Options
) -> Drawn:
    num_chips, chip = lax.axis_size(axes), lax.axis_index(axes)
    share = -(-len(batch) // batch.group_size // num_chips)  # in groups

    def exchange(words: jax.Array) -> jax.Array:  # i32[R, n] -> i32[this chip's rows, chips, n]
        words = jnp.pad(words, ((0, num_chips * share * batch.group_size - len(words)), (0, 0)))
        return _trade(words, axes).reshape(-1, num_chips, words.shape[1])

    summaries = _in_one_round(exchange, summarise(batch, chip * batch.logits.shape[-1], options))
    drawn = select(summaries, batch.take(chip * share + jnp.arange(share)), options)
    return jax.tree.map(lambda x: x[: len(batch)], _gather(drawn, axes))


def _finish_fallbacks(
    draw_rows: Callable[[Batch, Options], Drawn],
    drawn: Drawn,
    batch: Batch,
    axes: Axes,
    batch_axes: Axes,
    options: Options,
) -> Drawn:
    """Moves each group that has a fallback row to one chip, and draws it there."""
    size, num_chips = batch.group_size, lax.axis_size(axes)
    is_left = drawn.is_fallback.reshape(-1, size).any(axis=1)
    share = min(max(_FALLBACK_ROWS_PER_CHIP // size, 1), -(-len(is_left) // num_chips))
    queue_places, per_trip = jnp.where(is_left, jnp.cumsum(is_left) - 1, -1), share * num_chips

    @jax.named_scope("fallback_trip")
    def trip(index: jax.Array, drawn: Drawn) -> Drawn:
        places = queue_places - index * per_trip
        is_at = places == jnp.arange(per_trip)[:, None]
        groups = jnp.where(is_at, jnp.arange(len(is_left)), len(is_left)).min(axis=1)
        own = batch.take(_own_share(groups, axes))
        whole_rows = jax.tree.map(functools.partial(_trade, axes=axes), _logits_of(batch.take(groups)))
        finished = _gather(draw_rows(dataclasses.replace(own, **whole_rows), options), axes)
        is_done = jnp.repeat(is_at.any(axis=0), size)
        row_ids = (places[:, None] * size + jnp.arange(size)).reshape(-1)

        def merge(new: jax.Array, old: jax.Array) -> jax.Array:
            new = jnp.take(new, row_ids, axis=0, mode="clip")
            return jnp.where(is_done.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        return jax.tree.map(merge, finished._replace(is_fallback=jnp.ones_like(finished.is_fallback)), drawn)

    # Every chip must meet the same collectives, so all make as many trips as any needs.
    num_trips = -(-is_left.sum() // per_trip)
    return lax.fori_loop(0, lax.pmax(num_trips, batch_axes) if batch_axes else num_trips, trip, drawn)


def _logits_of(owner: Call | Batch) -> dict[str, Any]:
    return {"logits": owner.logits, "draft_logits": owner.draft_logits}


def _own_share(array: jax.Array, axes: Axes) -> jax.Array:  # [chips * n, ...] -> [n, ...]
    size = len(array) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(array, lax.axis_index(axes) * size, size)


def _trade(columns: jax.Array, axes: Axes) -> jax.Array:  # [chips * n, ..., W] -> [n, ..., chips * W]
    return lax.all_to_all(columns, axes, 0, columns.ndim - 1, tiled=True)


def _gather(per_row: Any, axes: Axes) -> Any:
    """Returns every chip's rows."""
    return _in_one_round(lambda words: lax.all_gather(words, axes, tiled=True), per_row) if axes else per_row


def _in_one_round(collective: Callable[[jax.Array], jax.Array], per_row: Any) -> Any:
    """Applies a collective to a pytree of 32-bit arrays, [R, ...] each, as the columns of one table."""
    leaves, structure = jax.tree.flatten(per_row)
    words = [lax.bitcast_convert_type(leaf, jnp.int32).reshape(len(leaf), -1) for leaf in leaves]
    table = collective(jnp.concatenate(words, axis=1))
    parts = lax.split(table, [part.shape[1] for part in words], axis=table.ndim - 1)
    arrived = [
        lax.bitcast_convert_type(part, leaf.dtype).reshape(*table.shape[:-1], *leaf.shape[1:])
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrived)


def _with_width(logits: jax.Array, width: int) -> jax.Array:
    """Adds or drops padding columns."""
    if logits.shape[-1] >= width:
        return logits[..., :width]
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, width - logits.shape[-1])])
