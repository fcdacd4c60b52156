"""Takes a mesh as the caller made it, whatever its axes' names and kinds.

The step and the proposers leave placement to the compiler, so they see the same chips with automatic axes.
The caller's own functions see the axes that they were written for.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tpu_spec.models.interface import Model


def automatic(mesh: Any) -> Any:
    """Returns a mesh, or an abstract one, with every axis automatic."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def mesh_of(arrays: Any) -> Mesh | None:
    """Returns the mesh of several chips that a pytree's arrays are on, if there is one."""
    for leaf in jax.tree.leaves(arrays):
        sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) and sharding.mesh.size > 1:
            return sharding.mesh
    return None


def spec_of(array: Any) -> PartitionSpec:
    sharding = getattr(array, "sharding", None)
    return sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()


def moved_to(mesh: Mesh, arrays: Any) -> Any:
    """Returns arrays, or their shapes, split as they are but on `mesh`. The same chips need no copy."""

    def move(array: Any) -> Any:
        sharding = NamedSharding(mesh, spec_of(array))
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return jax.device_put(array, sharding)

    return jax.tree.map(move, arrays)


def with_auto_axes(model: Model) -> Model:
    """Returns the model as the step needs it. One without a `mesh` gets that of its parameters."""
    theirs = model.mesh or mesh_of(model.params)
    if theirs is None or AxisType.Explicit not in theirs.axis_types:
        return model if theirs is model.mesh else dataclasses.replace(model, mesh=theirs)
    ours, params = automatic(theirs), jax.tree.map(spec_of, model.params)
    cache = jax.tree.map(spec_of, model.cache_shape(1, 1))
    return dataclasses.replace(
        model,
        params=moved_to(ours, model.params),
        forward=on_explicit_axes(model.forward, theirs, params, cache),
        logits=on_explicit_axes(model.logits, theirs, params),
        cache_shape=lambda *sizes: moved_to(ours, model.cache_shape(*sizes)),
        mesh=ours,
    )


def on_explicit_axes(function: Callable[..., Any], mesh: Mesh | None, *specs: Any) -> Callable[..., Any]:
    """Wraps a function for `mesh`, to be called on its automatic twin.

    `specs` says how the first arguments are split. The others arrive whole.
    """
    if mesh is None or not mesh.explicit_axes:
        return function

    def explicit_part(spec: PartitionSpec) -> PartitionSpec:
        groups = ((names,) if isinstance(names, str) else names or () for names in spec)
        return PartitionSpec(
            *(tuple(x for x in group if x in mesh.explicit_axes) or None for group in groups)
        )

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = jax.tree.map(lambda _: PartitionSpec(), args[len(specs) :])
        in_sharding = (
            (*jax.tree.map(explicit_part, specs), *rest),
            jax.tree.map(lambda _: PartitionSpec(), kwargs),
        )
        with jax.sharding.use_abstract_mesh(automatic(mesh.abstract_mesh)):
            return jax.sharding.explicit_axes(
                lambda args, kwargs: function(*args, **kwargs),
                axes=mesh.explicit_axes,
                in_sharding=in_sharding,
            )(args, kwargs)

    return call
