"""Tensor parallelism: what each chip of a mesh holds of a model. Without a mesh there is one part."""

from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.models.config import LlamaConfig

AXIS = "model"


class Split(NamedTuple):
    """A dimension of a checkpoint, dealt out to the chips. Zeros fill each part up to `width`."""

    size: int
    width: int
    parts: tuple[range, ...]

    @classmethod
    def evenly(cls, size: int, mesh: Mesh | None) -> Self:
        width = -(-size // num_chips(mesh))
        return cls(size, width, tuple(range(size)[chip * width :][:width] for chip in range(num_chips(mesh))))

    @classmethod
    def whole(cls, size: int, mesh: Mesh | None) -> Self:
        return cls(size, size, (range(size),) * num_chips(mesh))


def num_chips(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def split_heads(config: LlamaConfig, mesh: Mesh | None) -> tuple[Split, Split]:
    """Returns the splits of the queries and of the keys. Any number of heads fits any number of chips.

    A query head stays with its KV head. With more chips than KV heads, several hold a copy of each and share
    out its query heads. A head of zeros, where the numbers do not divide, adds nothing to the output.
    """
    size, chips = config.head_dim, num_chips(mesh)
    copies, group = max(chips // config.num_kv_heads, 1), config.num_heads // config.num_kv_heads
    key_width = -(-config.num_kv_heads // chips) * size
    query_width = -(-group // copies) * key_width
    keys = [
        range(config.num_kv_heads * size)[chip // copies * key_width :][:key_width] for chip in range(chips)
    ]
    queries = [
        range(part.start * group, part.stop * group)[chip % copies * query_width :][:query_width]
        for chip, part in enumerate(keys)
    ]
    return (
        Split(config.num_heads * size, query_width, tuple(queries)),
        Split(config.num_kv_heads * size, key_width, tuple(keys)),
    )


def axes_of(mesh: Mesh | None) -> Any:
    """Returns the name, or the names, that parts are split along: every axis of the mesh."""
    if mesh is None:
        return None
    return mesh.axis_names[0] if len(mesh.axis_names) == 1 else tuple(mesh.axis_names)


def along(axis: int | None, mesh: Mesh | None = None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axes_of(mesh) or AXIS)


def joined(part: jax.ShapeDtypeStruct, mesh: Mesh | None, axis: int | None) -> jax.ShapeDtypeStruct:
    """Describes the array of which each chip holds such a part, or for an `axis` of None a copy."""
    if mesh is None:
        return part
    shape = [size * mesh.size if index == axis else size for index, size in enumerate(part.shape)]
    return jax.ShapeDtypeStruct(shape, part.dtype, sharding=NamedSharding(mesh, along(axis, mesh)))


def as_whole_rows(logits: jax.Array, mesh: Mesh | None) -> jax.Array:  # [B, V]
    """Trades each chip's columns for its share of the rows, or for all of them if they do not divide."""
    if mesh is None:
        return logits
    # Without the first step the compiler may gather the LM head instead.
    for spec in (along(1, mesh), along(None if len(logits) % mesh.size else 0, mesh)):
        logits = jax.lax.with_sharding_constraint(logits, NamedSharding(mesh, spec))
    return logits


def put_parts(like: Any, mesh: Mesh | None, part_for: Any) -> jax.Array:
    """Makes an array from `part_for(chip)`, one part at a time, and only for this host's chips.

    Unlike `jax.device_put`, this never waits to compare the values of several hosts.
    """
    if mesh is None:
        return jax.device_put(part_for(0))
    chips = [
        (i, chip) for i, chip in enumerate(mesh.devices.flat) if chip.process_index == jax.process_index()
    ]
    parts = [jax.device_put(part_for(index), chip) for index, chip in chips]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)


def put_copies(values: Any, mesh: Mesh | None) -> jax.Array:
    like = mesh and joined(jax.ShapeDtypeStruct(values.shape, values.dtype), mesh, None)
    return put_parts(like, mesh, lambda _: values)
