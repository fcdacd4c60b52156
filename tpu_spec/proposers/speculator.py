"""What the drafters that read the target's hidden states have in common."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
from jax.sharding import Mesh

from tpu_spec.models.checkpoint import Name
from tpu_spec.models.layers import attention_for
from tpu_spec.proposers.interface import Proposer


class Speculator(Proposer):
    """A few Llama blocks with a paged cache, for `Engine` or for your own step function."""

    reads_hidden_states = supports_prefix_caching = True
    _other_kind: ClassVar[str]  # what `from_pretrained` says of a checkpoint that is not for this class
    method: str

    def __init__(
        self, config: Any, weights: Any, *, platform: str, mesh: Mesh | None = None, **attention: Any
    ) -> None:
        self.params, self.aux_layers, self.target_copies = weights, config.aux_layers, config.target_copies
        self._config, self._mesh = config, mesh
        self._attention = attention_for(config.block, weights.fc.weight.dtype, platform, mesh, **attention)

    @classmethod
    def from_pretrained(
        cls,
        name: Name,
        *,
        embedding: jax.Array,  # [V, Ht]
        lm_head: jax.Array | None,  # [Ht, V]
        num_target_layers: int,
        method: str | None = None,
        dtype: Any = None,
        config: Mapping[str, Any] | None = None,
    ) -> Self:
        """Calls `load_proposer`, with `config` as its `draft_config`, and checks the drafter's kind.

        With the `method` "mtp", `name` is the target's own. By default the checkpoint decides the method.
        """
        from tpu_spec.proposers.loading import load_proposer  # which imports the subclasses

        target = {"embedding": embedding, "lm_head": lm_head, "num_target_layers": num_target_layers}
        draft = "mtp" if method == "mtp" else Path(name)
        drafter = load_proposer(draft, config, model=name, dtype=dtype, **target)  # type: ignore[arg-type]
        if not isinstance(drafter, cls):
            raise ValueError(f"{os.fspath(name)!r} {cls._other_kind}")
        if method not in (None, drafter.method):
            raise ValueError(f"{method=}, but {os.fspath(name)!r} is an {drafter.method} head.")
        return drafter

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        return [self._attention.cache_shape(num_blocks, block_size)] * len(self._config.block.windows)
