"""`history.append_tokens` as a torch operator, which keeps `advance` in the graph of `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch

from tpu_spec import torch_devices
from tpu_spec.metadata import history, tensors
from tpu_spec.metadata.layout import Tables

_CHANGED = ("output_ids", "output_counts", "recent_outputs")


def call(_function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Stands in for a device's runner."""
    packed, *changed = _append_tokens(arguments["packed"], list(arguments["tables"]), arguments["token_ids"])
    return packed, dict(zip(_CHANGED, changed, strict=True))


@torch.library.custom_op("tpu_spec::append_tokens", mutates_args=())
def _append_tokens(
    packed: torch.Tensor, tables: list[torch.Tensor], token_ids: torch.Tensor
) -> list[torch.Tensor]:
    token_ids = tensors.to_device("token_ids", token_ids, packed.device)
    arguments = {"packed": packed, "tables": Tables(*tables), "token_ids": token_ids}
    packed, changed = torch_devices.runner_for(packed.device)(history.append_tokens, arguments)
    return [packed, *(changed[name] for name in _CHANGED)]


@_append_tokens.register_fake
def _empty_history(
    packed: torch.Tensor, tables: list[torch.Tensor], token_ids: torch.Tensor
) -> list[torch.Tensor]:
    changed = (getattr(Tables(*tables), name) for name in _CHANGED)
    return [table.new_empty(table.shape) for table in (packed, *changed)]
