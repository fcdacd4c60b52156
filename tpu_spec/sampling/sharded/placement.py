"""Which axes of a mesh split the vocabulary and which the rows, and the `shard_map` that follows from it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

VocabAxis = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Axes of one chip are left out."""

    mesh: Mesh | AbstractMesh
    vocab_axes: tuple[str, ...]
    batch_axes: tuple[str, ...]

    @classmethod
    def of(
        cls, mesh: Any, vocab_axis: VocabAxis, arrays: Any, num_rows: int, implementation: str | None
    ) -> Self | None:
        """Splits the rows over each other axis that divides them. Returns None for one chip.

        Without a mesh it takes that of `arrays`, a pytree that starts with the logits. The compiler cannot
        place a kernel on several chips by itself.
        """
        if mesh is None:
            if vocab_axis is not None:
                raise ValueError(f"{vocab_axis=} needs the mesh that it names: pass mesh= too.")
            mesh, vocab_axis = _mesh_of(jax.tree.leaves(arrays))
            if mesh is None:
                return None
            vocab_axis = vocab_axis if implementation in (None, "xla") else None
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
        named = (vocab_axis,) if isinstance(vocab_axis, str) else tuple(vocab_axis or ())
        if not set(named) <= set(mesh.axis_names):
            raise ValueError(f"{vocab_axis=} must be among the mesh's axes, {mesh.axis_names}.")
        if (context := jax.sharding.get_abstract_mesh()).manual_axes:  # the caller's own `shard_map`
            if set(named) & set(context.manual_axes):
                raise ValueError(
                    f"{vocab_axis=} is already mapped: pass whole rows, or call outside shard_map with mesh=."
                )
            mesh = context
        if implementation == "pallas":  # the chips trade their columns for whole rows, in one all-to-all
            named = ()
        vocab_axes = tuple(axis for axis in named if mesh.shape[axis] > 1)
        if vocab_axes and implementation not in (None, "xla"):
            raise ValueError(
                f"{implementation=} needs whole rows. With a vocab_axis, use None, 'xla' or 'pallas'."
            )
        batch_axes = []
        for axis, size in mesh.shape.items():
            if axis not in (*named, *mesh.manual_axes) and size > 1 and num_rows % size == 0:
                batch_axes.append(axis)
                num_rows //= size
        return cls(mesh, vocab_axes, tuple(batch_axes))


def run_placed(
    placement: Placement | None,
    function: Callable[..., Any],
    logits: dict[str, jax.Array | None],  # [rows, ..., >=V]; the first sets the width
    per_row: dict[str, Any],
    shared: dict[str, Any],
) -> Any:
    """Calls `function` with each chip's part of these keyword arguments. It returns what all chips share."""
    arguments = {**logits, **per_row, **shared}
    if placement is None:
        return function(**arguments)
    mesh, rows, columns = placement.mesh, placement.batch_axes or None, placement.vocab_axes or None
    num_shards = math.prod(mesh.shape[axis] for axis in placement.vocab_axes)
    given = {name: array for name, array in logits.items() if array is not None}
    width = -(-next(iter(given.values())).shape[-1] // num_shards) * num_shards
    specs = jax.tree.map(lambda _: PartitionSpec(), arguments)
    specs |= jax.tree.map(lambda x: PartitionSpec(rows) if x.ndim else PartitionSpec(), per_row)
    for name, array in given.items():
        arguments[name] = _with_width(array, width) if columns else array
        specs[name] = PartitionSpec(rows, *[None] * (array.ndim - 2), columns)
    if AxisType.Explicit in mesh.axis_types:
        arguments = jax.sharding.reshard(arguments, jax.tree.map(lambda x: NamedSharding(mesh, x), specs))
    # jax 0.11 crashes on an empty input, such as drafts with K = 0, so each chip makes its own.
    empty_shapes = {}
    for name in [name for name, x in arguments.items() if isinstance(x, jax.Array) and not x.size]:
        num_parts = num_row_shards(placement) if name in per_row else 1
        empty_shapes[name] = (len(arguments.pop(name)) // num_parts, 0)
        del specs[name]
    on_each_chip = jax.shard_map(
        lambda parts: function(
            **parts, **{name: jnp.zeros(x, jnp.int32) for name, x in empty_shapes.items()}
        ),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=PartitionSpec(),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return on_each_chip(arguments)


def num_row_shards(placement: Placement | None) -> int:
    return math.prod(placement.mesh.shape[axis] for axis in placement.batch_axes) if placement else 1


def own_rows(placement: Placement | None, per_row: Any) -> Any:
    """Returns this chip's rows of a pytree that has them all."""
    if placement is None or not placement.batch_axes:
        return per_row
    index, count = lax.axis_index(placement.batch_axes), num_row_shards(placement)
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:])[index], per_row)


def all_rows(placement: Placement | None, per_row: Any) -> Any:
    """Returns every chip's rows of a pytree of 32-bit arrays, in one round."""
    if placement is None or not placement.batch_axes:
        return per_row
    leaves, structure = jax.tree.flatten(per_row)
    words = [lax.bitcast_convert_type(leaf, jnp.int32).reshape(len(leaf), -1) for leaf in leaves]
    gathered = lax.all_gather(jnp.concatenate(words, axis=1), placement.batch_axes, tiled=True)
    parts = lax.split(gathered, [part.shape[1] for part in words], axis=1)
    whole = [
        lax.bitcast_convert_type(part, leaf.dtype).reshape(-1, *leaf.shape[1:])
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, whole)


def _mesh_of(arrays: list[Any]) -> tuple[Mesh | AbstractMesh | None, VocabAxis]:
    """Inside `jax.jit`, automatic axes do not show what they split."""
    if (context := jax.sharding.get_abstract_mesh()).manual_axes:
        return context, None
    for array in arrays:
        is_traced = isinstance(array, jax.core.Tracer)
        sharding = jax.typeof(array).sharding if is_traced else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            is_split = array is arrays[0] and len(sharding.spec) == array.ndim
            return sharding.mesh, sharding.spec[-1] if is_split else None
    return (context if context.size > 1 else None), None


def _with_width(logits: jax.Array, width: int) -> jax.Array:
    """Adds or drops padding columns."""
    if logits.shape[-1] >= width:
        return logits[..., :width]
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, width - logits.shape[-1])])
