"""Runs a JAX function on torch CPU tensors. DLPack shares their memory both ways."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from tpu_spec.torch import tensors


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    def share(leaf: Any) -> Any:
        return tensors.shared_with_jax(leaf) if tensors.is_tensor(leaf) else leaf

    results = function(**jax.tree.map(share, arguments))
    # The caller may overwrite the inputs as soon as this returns.
    return jax.tree.map(torch.from_dlpack, jax.block_until_ready(results))
