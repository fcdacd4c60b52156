"""Rotary position embeddings, with the scalings that Llama-family checkpoints use."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},  # it changes nothing within max_position_embeddings, where sequences stay
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", _ORIGINAL_LENGTH},
}


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    amplitude: float
    context_length: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_dim: int) -> Self:
        """Reads `rope_scaling`, or `rope_parameters` as Transformers 5 writes it."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        options = {name: value for name, value in (config.get(key) or {}).items() if value is not None}
        kind = options.get("rope_type", options.get("type", "default"))
        if kind not in _KEYS:
            raise ValueError(f"{key} of type {kind!r} is not supported. These are: {', '.join(_KEYS)}.")
        if unknown := options.keys() - _COMMON_KEYS - _KEYS[kind]:
            raise ValueError(f"{key} has options that are not supported: {', '.join(sorted(unknown))}.")
        if options.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
            raise ValueError("partial_rotary_factor is not supported.")

        theta = options.get("rope_theta", config.get("rope_theta") or 10_000.0)
        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        context_length = config.get("max_position_embeddings") or 2048
        original_length = options.get(_ORIGINAL_LENGTH, context_length)
        amplitude, stretched = (
            1.0,
            np.zeros_like(frequencies),
        )  # how far each frequency is divided by the factor
        if kind == "linear":
            stretched += 1
        elif kind == "llama3":
            low, high = options["low_freq_factor"], options["high_freq_factor"]
            stretched = np.clip((high - original_length * frequencies / (2 * math.pi)) / (high - low), 0, 1)
        elif kind == "yarn":
            stretched = _yarn_ramp(options, theta, head_dim, original_length)
            amplitude = options.get("attention_factor", 1 + 0.1 * math.log(max(options["factor"], 1)))
            context_length = max(context_length, int(original_length * options["factor"]))
        if stretched.any():
            frequencies = frequencies * (1 - stretched + stretched / options["factor"])
        return cls(tuple(frequencies.tolist()), amplitude, context_length)

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:  # [B, Q] -> f32[B, Q, 1, D / 2]
        angles = positions[:, :, None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(heads: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:  # [B, Q, heads, D]
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(
        heads.dtype
    )


def _yarn_ramp(options: Mapping[str, Any], theta: float, head_dim: int, original_length: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(original_length / (2 * math.pi * times)) / (2 * math.log(theta))

    first, last = pair_that_turns(options.get("beta_fast", 32)), pair_that_turns(options.get("beta_slow", 1))
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / ((last - first) or 1e-3), 0, 1)
