"""A call on torch tensors, apart from their values: what JAX traces once, and what a cache is keyed by."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from tpu_spec.torch import tensors


class _TensorShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # torch's


class ShapedCall(NamedTuple):
    """`function(**arguments)` with each tensor among the arguments replaced by its shape. It is hashable."""

    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Self, list[Any]]:
        """Returns the call, and its tensors in the order that `apply` takes them."""
        leaves, structure = jax.tree.flatten(arguments)
        inputs = []
        for index, leaf in enumerate(leaves):
            if tensors.is_tensor(leaf):
                inputs.append(leaf)
                leaves[index] = _TensorShape(tuple(leaf.shape), leaf.dtype)
        return cls(function, structure, tuple(leaves)), inputs

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(leaf.shape, str(leaf.dtype).removeprefix("torch."))
            for leaf in self.leaves
            if isinstance(leaf, _TensorShape)
        ]

    def apply(self, *arrays: jax.Array, **replaced: Any) -> Any:
        """Calls the function on JAX arrays in the tensors' places. `replaced` overrides its arguments."""
        supply = iter(arrays)
        leaves = [next(supply) if isinstance(leaf, _TensorShape) else leaf for leaf in self.leaves]
        arguments = self.structure.unflatten(leaves)
        return self.function(**{name: replaced.get(name, value) for name, value in arguments.items()})
