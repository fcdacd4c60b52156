"""Which axes of a mesh split the vocabulary, and which the rows."""

import dataclasses
from typing import Any, Self

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from tpu_spec.core.call import Call
from tpu_spec.metadata.sampling_metadata import packed_of

Axes = tuple[str, ...]
VocabAxis = str | Axes | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Axes of one chip are left out."""

    mesh: Mesh | AbstractMesh
    vocab_axes: Axes = ()
    batch_axes: Axes = ()

    @classmethod
    def of(cls, call: Call, mesh: Any, vocab_axis: VocabAxis) -> Self | None:
        """Splits the rows over each other axis that divides them. Returns None without a mesh.

        If none is given it takes that of the call's arrays. The compiler cannot place a kernel on several
        chips by itself.
        """
        if mesh is None:
            if vocab_axis is not None:
                raise ValueError(f"{vocab_axis=} needs the mesh that it names: pass mesh= too.")
            mesh, vocab_axis = _mesh_of([call.logits, call.positions, packed_of(call.meta)])
            if mesh is None:
                return None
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
        # Flat rows do not line up with their requests' draft logits, so the two cannot be split alike.
        num_rows = len(call.logits) if call.cu_num_logits is None or call.draft_logits is None else 1
        batch_axes = []
        for axis, size in mesh.shape.items():
            if axis not in (*named, *mesh.manual_axes) and size > 1 and num_rows % size == 0:
                batch_axes.append(axis)
                num_rows //= size
        return cls(mesh, tuple(axis for axis in named if mesh.shape[axis] > 1), tuple(batch_axes))


def _mesh_of(arrays: list[Any]) -> tuple[Mesh | AbstractMesh | None, VocabAxis]:
    """Inside `jax.jit`, automatic axes do not show what they split."""
    if (context := jax.sharding.get_abstract_mesh()).manual_axes:
        return context, None
    for array in arrays:
        is_traced = isinstance(array, jax.core.Tracer)
        sharding = jax.typeof(array).sharding if is_traced else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and _needs_mapping(sharding.mesh):
            is_split = array is arrays[0] and len(sharding.spec) == array.ndim
            return sharding.mesh, sharding.spec[-1] if is_split else None
    return (context if _needs_mapping(context) else None), None


def _needs_mapping(mesh: Mesh | AbstractMesh) -> bool:
    """Explicit axes are part of an array's type even on one chip, and a kernel refuses such a type."""
    return mesh.size > 1 or AxisType.Explicit in mesh.axis_types
