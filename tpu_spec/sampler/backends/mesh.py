"""Runs a back end on a mesh. The chips share out the rows, and trade their columns for whole rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.sampling_metadata import settings_of, with_settings
from tpu_spec.sampler.backends import chunks
from tpu_spec.sampler.backends.batch import Batch, Share, answer_of, requests_of
from tpu_spec.sampler.backends.interface import Backend
from tpu_spec.sampler.backends.placement import Axes, Placement


def run(backend: Backend, placement: Placement, call: Call, options: Options) -> Answer:
    """The answer is replicated, but for a draft's logits, which stay on the chips that drew from them."""
    is_flat, mesh, vocab_axes = call.cu_num_logits is not None, placement.mesh, placement.vocab_axes
    by_row = is_flat and backend.draw_rows is not None and call.draft_logits is None
    batch_axes = placement.batch_axes if by_row or not is_flat else ()
    shares = _Shares(batch_axes, vocab_axes)

    def on_each_chip(part: Call) -> Answer:
        if call.drafts is not None and part.drafts is None:
            part = part._replace(drafts=jnp.zeros((part.num_requests, 0), jnp.int32))
        if not batch_axes + vocab_axes:
            return backend.run(part, options)
        if by_row:
            return _by_row(backend, shares, part, options)
        if is_flat:
            return _as_dense(lambda dense: _by_request(backend, shares, dense, options), part)
        return _by_request(backend, shares, part, options)

    # jax 0.11 crashes on an empty input, so each chip makes its own drafts for K = 0.
    given = call._replace(drafts=call.drafts if call.num_drafts else None)
    if vocab_axes:
        width = call.logits.shape[-1] + -call.logits.shape[-1] % math.prod(mesh.shape[x] for x in vocab_axes)
        given = given._replace(**jax.tree.map(lambda x: _with_width(x, width), _logits_of(call)))
    rows, columns = batch_axes or None, vocab_axes or None
    # The compiler would carry a split of the requests back into the caller's model. So along axes that the
    # model does not split them by, they come in whole, and each chip takes its own.
    requests = None if is_flat or options.is_draft else rows
    specs = jax.tree.map(lambda _: PartitionSpec(requests), given)._replace(
        **jax.tree.map(lambda x: PartitionSpec(rows, *[None] * (x.ndim - 2), columns), _logits_of(call)),
        grammar_bitmask=None if call.grammar_bitmask is None else PartitionSpec(rows),
    )
    if AxisType.Explicit in mesh.axis_types:
        given = jax.sharding.reshard(given, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    return jax.shard_map(
        on_each_chip,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=Answer(PartitionSpec(), PartitionSpec(), PartitionSpec(rows)),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(given)


class _Shares(NamedTuple):
    """The chips along `vocab_axes` have the same rows. Each takes a share of them, the last ones padded."""

    batch_axes: Axes
    vocab_axes: Axes

    def own(self, array: jax.Array) -> jax.Array:  # [R, ...] -> [share, ...]
        return _own_part(self._padded(array), self.vocab_axes)

    def whole_rows(self, columns: jax.Array) -> jax.Array:  # [R, ..., W] -> [share, ..., chips * W]
        if not self.vocab_axes:
            return columns
        return lax.all_to_all(self._padded(columns), self.vocab_axes, 0, columns.ndim - 1, tiled=True)

    def gathered(self, per_row: Any, num_rows: int) -> Any:
        """Returns every chip's rows of a pytree of 32-bit arrays, less the padding, in one collective."""
        leaves, structure = jax.tree.flatten(per_row)
        words = [lax.bitcast_convert_type(leaf, jnp.int32).reshape(len(leaf), -1) for leaf in leaves]
        table = lax.all_gather(jnp.concatenate(words, axis=1), self.batch_axes + self.vocab_axes, tiled=True)
        table = table.reshape(lax.axis_size(self.batch_axes), -1, table.shape[1])[:, :num_rows]
        parts = lax.split(table, [part.shape[1] for part in words], axis=2)
        arrived = [
            lax.bitcast_convert_type(part, leaf.dtype).reshape(-1, *leaf.shape[1:])
            for part, leaf in zip(parts, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, arrived)

    def _padded(self, array: jax.Array) -> jax.Array:
        missing = -len(array) % lax.axis_size(self.vocab_axes)
        return jnp.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))


def _by_request(backend: Backend, shares: _Shares, call: Call, options: Options) -> Answer:
    requests = call._replace(logits=None, draft_logits=None)
    if options.is_draft:
        requests = jax.tree.map(lambda x: _own_part(x, shares.batch_axes), requests)
    own = jax.tree.map(shares.own, requests)._replace(**jax.tree.map(shares.whole_rows, _logits_of(call)))
    # A row of zeros is a greedy one that emits nothing, but it would ask for logprobs.
    num_logprobs = shares.own(settings_of(requests.meta).num_logprobs + 1) - 1
    own = own._replace(meta=with_settings(own.meta, num_logprobs=num_logprobs))
    output, num_fallbacks, kept_logits = backend.run(own, options)
    return shares.gathered(Answer(output, num_fallbacks), len(call.logits))._replace(kept_logits=kept_logits)


def _by_row(backend: Backend, shares: _Shares, call: Call, options: Options) -> Answer:
    """Flat logits are split in the middle of a request, and every chip has all the requests."""
    assert backend.draw_rows is not None
    num_rows, logits = len(call.logits), shares.whole_rows(call.logits)
    first = _index(shares.batch_axes) * num_rows
    total = lax.axis_size(shares.batch_axes) * num_rows
    share = Share(first + _index(shares.vocab_axes) * len(logits), first + num_rows, total)
    own = call._replace(logits=logits, grammar_bitmask=jax.tree.map(shares.own, call.grammar_bitmask))
    drawn = backend.draw_rows(Batch.of(own, options, share), options)
    return answer_of(shares.gathered(drawn, num_rows), call)


def _as_dense(run_dense: Callable[[Call], Answer], call: Call) -> Answer:
    """Gives each request K + 1 of the flat rows, for a back end that needs a request's rows together."""
    drafts, is_live, is_misshapen = requests_of(call, len(call.logits))
    row_ids = call.cu_num_logits[:-1, None] + jnp.arange(call.num_drafts + 1)
    logits, grammar_bitmask = jax.tree.map(
        lambda x: chunks.gather_rows(x, row_ids.reshape(-1)).reshape(*row_ids.shape, -1),
        (call.logits, call.grammar_bitmask),
    )
    is_idle = ~is_live | is_misshapen
    answer = run_dense(
        call._replace(
            logits=logits,
            grammar_bitmask=grammar_bitmask,
            drafts=drafts,
            cu_num_logits=None,
            in_prefill=is_idle,
        )
    )
    has_failed, output = is_live & is_misshapen, answer.output
    is_reached = has_failed & (settings_of(call.meta).max_tokens_left > 0)
    output = dataclasses.replace(
        output,
        num_rejected=jnp.where(has_failed, (drafts >= 0).sum(axis=1) + 1, output.num_rejected),
        status=jnp.where(is_reached, Status.TOO_MANY_ROWS, output.status),
    )
    return answer._replace(output=output)


def _logits_of(call: Call) -> dict[str, Any]:
    return {"logits": call.logits, "draft_logits": call.draft_logits}


def _index(axes: Axes) -> Any:
    return lax.axis_index(axes) if axes else 0


def _own_part(array: jax.Array, axes: Axes) -> jax.Array:  # [chips * n, ...] -> [n, ...]
    size = len(array) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(array, _index(axes) * size, size)


def _with_width(logits: jax.Array, width: int) -> jax.Array:
    """Adds or drops padding columns."""
    if logits.shape[-1] >= width:
        return logits[..., :width]
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, width - logits.shape[-1])])
