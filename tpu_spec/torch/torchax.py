"""Runs a JAX function on torchax's tensors, which wrap JAX arrays. It works inside `jax_jit` too."""

from collections.abc import Callable
from typing import Any

import jax
from torch.utils import _pytree

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.torch import tensors

# `jax_jit` finds the tensors in its arguments and results through torch's pytrees.
if TPUSupportedSamplingMetadata not in _pytree.SUPPORTED_NODES:
    _pytree.register_pytree_node(
        TPUSupportedSamplingMetadata,
        lambda meta: jax.tree.flatten(meta),
        lambda leaves, structure: structure.unflatten(leaves),
    )


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    arguments = jax.tree.map(lambda leaf: leaf.jax() if tensors.is_tensor(leaf) else leaf, arguments)
    return jax.tree.map(tensors.as_torchax, function(**arguments))
