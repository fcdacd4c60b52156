"""What the metadata's methods do to tensors: the functions of `metadata.jax_arrays`, for torch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata import history, jax_arrays
from tpu_spec.metadata.history import Arrays
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.torch import devices, tensor_calls, tensors

to_numpy = tensors.to_numpy


def upload(batch: HostBatch, name: str, device: Any) -> Arrays:
    device = tensors.parse_device(name, device)
    if device.type in tensors.SHARING_DEVICE_TYPES:
        return tensors.shared.batch(batch, device)
    tables = {
        key: tensors.from_numpy(batch.tables[key], device)
        if key in batch.tables
        else tensors.zeros(x, device)
        for key, x in batch.shapes.items()
    }
    return tensors.from_numpy(batch.packed, device), Tables(**tables)


def advance(arrays: Arrays, token_ids: Any) -> Arrays:
    device = arrays[0].device if tensors.is_tensor(arrays[0]) else None
    if tensors.is_being_compiled(token_ids) and token_ids.device == device:
        from tpu_spec.torch import operators

        return history.advance(arrays, token_ids, operators.append_tokens)
    return tensors.call_uncompiled(_advance_eagerly, arrays, token_ids, device)


def _advance_eagerly(arrays: Arrays, token_ids: Any, device: Any) -> Arrays:
    if tensors.is_tensor(token_ids) and token_ids.device.type != "cpu" and token_ids.device != device:
        device, arrays = token_ids.device, _on_device(arrays, token_ids.device)
        if device.type not in tensors.SHARING_DEVICE_TYPES:
            arrays = jax.tree.map(lambda tensor: tensor.clone(), arrays)
    if device is None:
        return jax_arrays.advance(arrays, token_ids)
    return history.advance(arrays, tensors.to_device("token_ids", token_ids, device), append_tokens)


def append_tokens(changing: list[Any], token_ids: Any, thinking_tags: Any) -> list[Any]:
    arguments = {"token_ids": token_ids, "changing": changing, "thinking_tags": thinking_tags}
    return devices.runner_for(token_ids.device)(history.append_tokens, arguments)


def finished(packed: Any, token_ids: Any) -> Any:
    device = tensor_calls.device_among((token_ids, packed))
    token_ids = tensors.to_device("token_ids", token_ids, device)
    return history.finished(tensors.to_device("meta", packed, device), token_ids)


def select_rows(is_new: Any, new: Arrays, old: Arrays) -> Arrays:
    is_new, new = jax.tree.map(lambda array: tensors.from_numpy(array, old[0].device), (is_new, new))
    return jax.tree.map(lambda row, rows: row.where(is_new, rows), new, old)


def overwrite(arrays: Arrays, sources: Arrays) -> Arrays:
    sources = _on_device(sources, arrays[0].device)
    if arrays[0].device.type in tensors.SHARING_DEVICE_TYPES:  # other batches hold these tensors too
        return sources
    return jax.tree.map(lambda old, new: old if old is new else old.copy_(new), arrays, sources)


def column(packed: Any, name: str, on_host: Callable[[], np.ndarray]) -> Any:  # [B]
    if name == "position" or packed.device.type not in tensors.SHARING_DEVICE_TYPES:
        return tensors.column(packed, name)
    # Cut from the table on the device, it would make a lazy graph depend on whether it was read before.
    return tensors.shared.array(name, tensors.column(on_host(), name), packed.device)


def _on_device(arrays: Arrays, device: Any) -> Arrays:
    return jax.tree.map(lambda array: tensors.to_device("meta", array, device), arrays)
