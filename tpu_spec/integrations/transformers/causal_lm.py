"""Runs a `transformers` causal model at fixed shapes, with each row at a position of its own."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from tpu_spec.metadata.params import parse_integer
from tpu_spec.models.interface import ModelOutput
from tpu_spec.serving.dense import Pass


class _RowCache(transformers.Cache):
    """A static cache that is written by position. `StaticCache` has one length for all its rows."""

    def __init__(self, length: int) -> None:
        super().__init__(layers=[])
        self.length = length
        self.entries: dict[int, list[torch.Tensor]] = {}  # each layer's keys and values, [B, heads, L, D]
        self.places: Any = None  # i64[B, Q]

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if layer_idx not in self.entries:
            shapes = [(*x.shape[:2], self.length, x.shape[3]) for x in (keys, values)]
            self.entries[layer_idx] = [torch.zeros(x, dtype=keys.dtype, device=keys.device) for x in shapes]
        for stored, new in zip(self.entries[layer_idx], (keys, values), strict=True):
            stored.scatter_(2, self.places[:, None, :, None].expand(new.shape), new)
        return tuple(self.entries[layer_idx])


class CausalLM:
    """A model and its KV cache. A rejected draft's entries are overwritten before they are read."""

    def __init__(self, model: Any, num_rows: int, length: int, aux_layers: tuple[int, ...] = ()) -> None:
        self.model, self._aux_layers = model, aux_layers
        self._windows = _windows(model.config.get_text_config())
        self._layers = _decoder_layers(model, aux_layers) if aux_layers else []
        self._cache_keyword = cache_keyword(model)
        self._cache = _RowCache(length + 1)  # padding is written to the last entry, which nothing reads
        # One pass shows the cache's shapes. After it every step is the same graph, the first one too.
        zeros = torch.zeros(num_rows, dtype=torch.int32, device=model.device)
        self(Pass(zeros[:, None], zeros, zeros), last_only=True)
        if not self._cache.entries:
            raise ValueError(
                f"{type(model).__name__} does not keep its keys and values in the cache it is given."
            )
        self.change_cache(torch.zeros_like)

    def change_cache(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:  # [B, heads, L, D]
        for pair in self._cache.entries.values():
            pair[:] = map(change, pair)

    def clear(self, is_new: torch.Tensor) -> None:  # bool[B]
        """Forgets these rows. A mask alone would not do, as a weight of 0 does not cancel a NaN."""
        self.change_cache(lambda stored: stored.masked_fill_(is_new[:, None, None, None], 0))

    def __call__(self, tokens: Pass, *, last_only: bool) -> tuple[Any, ModelOutput]:
        """The logits are [B, Q, >=V], or for each row's last real token alone [B, 1, >=V]."""
        token_ids, starts, num_tokens = (x.long() for x in tokens[:3])
        offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
        is_token = offsets < num_tokens[:, None]
        positions = (starts[:, None] + offsets) * is_token
        self._cache.places = positions.masked_fill(~is_token, self._cache.length - 1)
        states: dict[int | None, torch.Tensor] = {}

        def before_lm_head(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            # Picking rows here keeps what the model then does to its logits, such as a cap.
            hidden = states[None] = inputs[0]
            last = (num_tokens - 1).clamp(min=0)[:, None, None].expand(-1, 1, hidden.shape[2])
            return hidden.gather(1, last) if last_only else hidden

        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(before_lm_head))
            for index in self._aux_layers:
                stack.enter_context(self._keep_state(index, states))
            logits = self.model(
                input_ids=token_ids,
                position_ids=positions,
                attention_mask=self._masks(positions),
                use_cache=True,
                **{self._cache_keyword: self._cache},
            ).logits
        self._cache.places = None
        return logits, ModelOutput(states[None], tuple(states[index] for index in self._aux_layers))

    def _keep_state(self, index: int, states: dict[int | None, torch.Tensor]) -> Any:
        """Hooks the input of a layer, or the last one's output. `output_hidden_states` norms that one."""

        def keep(_: Any, inputs: tuple[torch.Tensor, ...], output: Any = None) -> None:
            state = inputs if output is None else output
            states[index] = state[0] if isinstance(state, tuple) else state

        if index < len(self._layers):
            return self._layers[index].register_forward_pre_hook(keep)
        return self._layers[-1].register_forward_hook(keep)

    def _masks(self, positions: torch.Tensor) -> Any:
        """Returns an additive mask [B, 1, Q, L], or one for each kind of layer."""
        ages = positions[:, None, :, None] - torch.arange(self._cache.length, device=positions.device)
        dtype, masks = self.model.dtype, {}
        for kind, window in self._windows.items():
            is_hidden = ages < 0 if window is None else (ages < 0) | (ages >= window)
            masks[kind] = is_hidden.to(dtype) * torch.finfo(dtype).min
        return masks if len(masks) > 1 else next(iter(masks.values()))


def cache_keyword(model: Any) -> str:
    """`transformers` renamed it within version 5, in the arguments and in the output."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def check_model(name: str, model: Any) -> int | None:
    """Refuses a model that cannot be driven so. Returns its context length, if it states one."""
    if not isinstance(model, transformers.PreTrainedModel) or model.get_output_embeddings() is None:
        raise ValueError(f"{name} must be a causal model from transformers, not {type(model).__name__}.")
    config = model.config.get_text_config()
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder or not takes_positions or getattr(config, "alibi", False):
        raise ValueError(
            f"{name} must be a decoder that follows position_ids. {type(model).__name__} is not."
        )
    if config._attn_implementation not in ("eager", "sdpa"):
        raise ValueError(
            f"{name} has attn_implementation={config._attn_implementation!r}. Load it with 'sdpa' or 'eager'."
        )
    _windows(config)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one long row would change every row's frequencies
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def _windows(config: Any) -> dict[str, int | None]:
    """Returns how far back each kind of layer sees."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise ValueError(
            f"The model has layers of the type {others[0]!r}. Only full and sliding attention work."
        )
    return {kind: parse_integer("sliding_window", window) if "sliding" in kind else None for kind in kinds}


def _decoder_layers(model: Any, aux_layers: tuple[int, ...]) -> Any:
    count = model.config.get_text_config().num_hidden_layers
    if not all(0 <= layer <= count for layer in aux_layers):
        raise ValueError(f"The draft reads the layers {aux_layers}, but the model has {count}.")
    lists = (
        x for x in model.get_decoder().modules() if isinstance(x, torch.nn.ModuleList) and len(x) == count
    )
    if (layers := next(lists, None)) is None:
        raise ValueError(
            f"A draft head needs the model's layers, and {type(model).__name__} has no list of them."
        )
    return layers
