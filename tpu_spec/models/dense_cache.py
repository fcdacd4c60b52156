"""Makes a `Model` from a forward function that keeps an ordinary dense KV cache.

The cache is stored in pages, like any model's. Each pass gathers a sequence's pages into the dense layout,
and writes the new entries back. So preemption, prefix caching and every proposer work unchanged.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.metadata.params import parse_integer
from tpu_spec.models import caller_mesh
from tpu_spec.models.interface import Model, ModelOutput, PagedBatch


def dense_cache_model(
    params: Any,
    forward: Callable[..., tuple[Any, Any]],
    init_cache: Callable[[int, int], Any],
    *,
    vocab_size: int,
    context_length: int,
    logits: Callable[[Any, jax.Array], jax.Array] | None = None,
    mesh: Mesh | None = None,
    token_by_token: bool = False,
) -> Model:
    """Returns a model for `Engine`, or for `DraftModelProposer`. See docs/own-model.md.

    Args:
        params: a pytree of arrays, sharded as you like.
        forward: `(params, token_ids [1, Q], positions [1, Q], cache, attention_mask bool[1, Q, L])` to
            `(logits [1, Q, >=V], cache)`. It sees one sequence, and is mapped over the batch. It writes
            token i at `positions[0, i]` of the cache.
        init_cache: `(batch_size, length)` to an empty cache. Only its shapes are read. An integer array with
            no axis of that length is taken for the write index, and is set before each call.
        vocab_size: the number of token ids.
        context_length: the longest sequence.
        logits: `(params, hidden [N, H]) -> [N, >=V]`. With it, `forward` returns hidden states [1, Q, H], or
            for a draft head a `ModelOutput`, and a prompt's logits are never made.
        mesh: by default that of `params`. Its axes may have any names and kinds.
        token_by_token: for a `forward` that takes only Q = 1. It is then slow on prompts and drafts.
            `Engine` turns it on for one whose wider passes disagree with its plain forward.

    Raises:
        ValueError: naming an array of the cache that is not dense, such as a ring buffer.
    """
    vocab_size = parse_integer("vocab_size", vocab_size, low=1)
    context_length = parse_integer("context_length", context_length, low=2)
    theirs = mesh or caller_mesh.mesh_of(params)
    ours = theirs and caller_mesh.automatic(theirs)
    layout = _Layout.of(init_cache, context_length, theirs)
    specs = jax.tree.map(caller_mesh.spec_of, params)

    run_forward = caller_mesh.on_explicit_axes(
        lambda params, cache, token_ids, positions, mask: forward(params, token_ids, positions, cache, mask),
        theirs,
        specs,
        layout.specs,
    )

    def run_sequence(params: Any, entries: Any, token_ids: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        places = start + jnp.arange(len(token_ids), dtype=jnp.int32)
        mask = jnp.arange(len(entries[0])) <= places[:, None]
        # Padding may lie past the context, where a table of positions has no row.
        positions = jnp.minimum(places, context_length - 1)
        output, cache = run_forward(
            params, layout.as_cache(entries, start), token_ids[None], positions[None], mask[None]
        )
        output = output if isinstance(output, ModelOutput) else ModelOutput(output)
        return jax.tree.map(lambda x: x[0], output), layout.entries_of(cache)

    return Model(
        params=caller_mesh.moved_to(ours, params) if ours else params,
        forward=DenseForward(run_sequence, token_by_token),
        logits=caller_mesh.on_explicit_axes(logits, theirs, specs) if logits else lambda _, rows: rows,
        cache_shape=functools.partial(layout.page_shapes, ours),
        vocab_size=vocab_size,
        context_length=context_length,
        mesh=ours,
        supports_prefix_caching=True,
    )


@dataclasses.dataclass(frozen=True)
class DenseForward:
    """A `Model.forward`, made of the caller's pass over one sequence."""

    # (params, entries, token_ids [Q], start) -> (ModelOutput, entries). `_Layout` says what entries are.
    run_at_once: Callable[[Any, Any, jax.Array, jax.Array], tuple[Any, Any]]
    token_by_token: bool

    def __call__(self, params: Any, pages: Any, token_ids: jax.Array, batch: PagedBatch) -> tuple[Any, Any]:
        run = functools.partial(self.run, params)
        output, dense = jax.vmap(run)([_gather(x, batch) for x in pages], token_ids, batch.positions[:, 0])
        return output, [_write_back(x, new, batch) for x, new in zip(pages, dense, strict=True)]

    def run(self, params: Any, entries: Any, token_ids: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        if not self.token_by_token:
            return self.run_at_once(params, entries, token_ids, start)

        def step(carry: tuple[Any, jax.Array], token_id: jax.Array) -> tuple[Any, Any]:
            output, entries = self.run_at_once(params, carry[0], token_id[None], carry[1])
            return (entries, carry[1] + 1), jax.tree.map(lambda x: x[0], output)

        (entries, _), outputs = jax.lax.scan(step, (entries, start), token_ids)
        return outputs, entries


class _Leaf(NamedTuple):
    """One array of a single sequence's cache."""

    shape: tuple[int, ...]
    dtype: Any
    spec: PartitionSpec
    length_axis: int | None  # None for a write index


class _Layout(NamedTuple):
    """Turns the caller's cache into its entries, a list of arrays [L, ...], and back."""

    structure: Any
    leaves: list[_Leaf]

    @classmethod
    def of(cls, init_cache: Callable[[int, int], Any], context_length: int, mesh: Mesh | None) -> Self:
        """Finds each array's axes by how its shape follows the batch size and the length."""
        size = mesh.size if mesh else 1  # which every sharding divides
        length = size * (context_length + 1)
        with jax.set_mesh(mesh):
            small = init_cache(size, size)
            wide = jax.tree.leaves(jax.eval_shape(lambda: init_cache(2 * size, size)))
            long = jax.tree.leaves(jax.eval_shape(lambda: init_cache(size, length)))
        leaves = []
        for (path, array), wider, longer in zip(jax.tree.leaves_with_path(small), wide, long, strict=True):
            sizes = list(zip(array.shape, wider.shape, longer.shape, strict=True))
            growing = [axis for axis, (a, _, b) in enumerate(sizes) if a != b]
            is_dense = len(growing) == 1 and sizes[growing[0]] == (size, size, length)
            if not is_dense and (growing or not jnp.issubdtype(array.dtype, jnp.integer)):
                raise ValueError(
                    f"cache{jax.tree_util.keystr(path)} has shape {longer.shape} for a length of {length}."
                    " It needs one entry a position: a ring buffer or a recurrent state cannot drop a draft."
                )
            split = (*caller_mesh.spec_of(array), *[None] * array.ndim)
            spec = PartitionSpec(
                *(split[axis] if a == b == c else None for axis, (a, b, c) in enumerate(sizes))
            )
            shape = tuple(a if a == b else a // size for a, b, _ in sizes)
            leaves.append(_Leaf(shape, array.dtype, spec, growing[0] if growing else None))
        if all(leaf.length_axis is None for leaf in leaves):
            raise ValueError("init_cache(batch_size, length) returned no array with an axis of that length.")
        return cls(jax.tree.structure(small), leaves)

    @property
    def specs(self) -> Any:
        return self.structure.unflatten(leaf.spec for leaf in self.leaves)

    def page_shapes(self, mesh: Mesh | None, num_blocks: int, block_size: int) -> list[jax.ShapeDtypeStruct]:
        def pages(leaf: _Leaf) -> jax.ShapeDtypeStruct:
            others = [axis for axis in range(len(leaf.shape)) if axis != leaf.length_axis]
            spec = PartitionSpec(None, None, *(leaf.spec[axis] for axis in others))
            shape = (num_blocks, block_size, *(leaf.shape[axis] for axis in others))
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=mesh and NamedSharding(mesh, spec))

        return [pages(leaf) for leaf in self.leaves if leaf.length_axis is not None]

    def as_cache(self, entries: list[jax.Array], start: jax.Array) -> Any:
        supply = iter(entries)
        return self.structure.unflatten(
            jnp.full(leaf.shape, start, leaf.dtype)
            if leaf.length_axis is None
            else jnp.moveaxis(next(supply), 0, leaf.length_axis)
            for leaf in self.leaves
        )

    def entries_of(self, cache: Any) -> list[jax.Array]:
        if (structure := jax.tree.structure(cache)) != self.structure:
            raise ValueError(
                f"forward returned the cache {structure}, but init_cache gives {self.structure}."
            )
        return [
            jnp.moveaxis(array, leaf.length_axis, 0).astype(leaf.dtype)
            for array, leaf in zip(jax.tree.leaves(cache), self.leaves, strict=True)
            if leaf.length_axis is not None
        ]


def _gather(pages: jax.Array, batch: PagedBatch) -> jax.Array:  # [blocks, block size, ...] -> [B, L, ...]
    """L leaves room for a whole pass after the longest sequence, as a slice that overhangs would be moved."""
    (num_reqs, width), rest = batch.positions.shape, pages.shape[2:]
    tables = jnp.pad(batch.block_tables, ((0, 0), (0, -(-width // pages.shape[1]))))
    dense = jnp.take(pages, tables, axis=0, mode="clip").reshape(num_reqs, -1, *rest)
    # Past a sequence's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
    is_written = jnp.arange(dense.shape[1])[None] < batch.positions[:, :1]
    return jnp.where(is_written.reshape(is_written.shape + (1,) * len(rest)), dense, jnp.zeros_like(dense))


def _write_back(pages: jax.Array, dense: jax.Array, batch: PagedBatch) -> jax.Array:
    new = dense[jnp.arange(len(dense))[:, None], batch.positions]
    blocks, offsets = jnp.divmod(batch.slot_mapping, pages.shape[1])
    return pages.at[jnp.where(blocks < 0, len(pages), blocks), offsets].set(new, mode="drop")
