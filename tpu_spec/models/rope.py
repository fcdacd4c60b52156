"""Rotary position embeddings, with the scalings that Llama-family checkpoints use."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.models.settings import MAX_SIZE, REQUIRED, Settings

# "dynamic" changes nothing within max_position_embeddings, where sequences stay.
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Each kind reads its own keys. Configs often keep those of another, to no effect.
_KEYS = {
    "rope_type", "type", "rope_theta", "factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor",
    "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned",
    "attn_factor",
}  # fmt: skip
_FIXED_OPTIONS = dict.fromkeys(("partial_rotary_factor", "extrapolation_factor"), (1,))


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    amplitude: float
    context_length: int

    @classmethod
    def from_settings(cls, settings: Settings, head_dim: int, default_length: int) -> Self:
        """Reads `rope_scaling`, or `rope_parameters` as Transformers 5 writes it."""
        parameters = settings.nested("rope_parameters")
        options = settings.nested("rope_scaling") if settings.get("rope_scaling") else parameters
        kind_key = "rope_type" if options.get("rope_type") else "type"
        kind = options.choice(kind_key, "default", _KINDS)
        options.require({name: () for name in options.values if name not in _KEYS} | _FIXED_OPTIONS)
        if options.get(kind_key) is None and options.get("factor", 1) != 1:
            options.refuse("factor", "needs a rope_type")
        theta = options.number("rope_theta", settings.number("rope_theta", 10_000, above=1), above=1)
        if options.get("rope_theta") is None and settings.values.get("rope_theta", theta) is None:
            settings.refuse("rope_theta", "must be a number")  # a wrong guess would show only in the text
        if parameters.number("rope_theta", theta) != theta:
            parameters.refuse("rope_theta", "rope_scaling would hide. Move that into rope_parameters")

        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        context_length = settings.integer("max_position_embeddings", default_length)
        if kind in ("default", "dynamic"):
            return cls(tuple(frequencies.tolist()), 1.0, context_length)
        original_length = settings.integer(
            _ORIGINAL_LENGTH, options.integer(_ORIGINAL_LENGTH, context_length)
        )
        is_implied = kind == "yarn" and "factor" in options.values  # by a null
        factor = options.number(
            "factor", context_length / original_length if is_implied else REQUIRED, above=1e-6
        )
        amplitude, stretched = 1.0, np.ones_like(frequencies)  # how far each is divided by the factor
        if kind == "llama3":
            low = options.number("low_freq_factor")
            high = options.number("high_freq_factor")
            if high < low:
                options.refuse("high_freq_factor", "must be at least low_freq_factor")
            turns = original_length * frequencies / (2 * math.pi)
            stretched = np.clip((high - turns) / ((high - low) or 1e-30), 0, 1)
        elif kind == "yarn":
            stretched = _yarn_ramp(options, theta, head_dim, original_length)
            amplitude = options.number("attention_factor", None) or _yarn_amplitude(options, factor)
            amplitude *= options.number("attn_factor", 1)  # as in the code of YaRN's authors
            context_length = max(context_length, min(int(original_length * factor), MAX_SIZE))
        frequencies = frequencies * (1 - stretched + stretched / factor)
        return cls(tuple(frequencies.tolist()), amplitude, context_length)

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:  # [B, Q] -> f32[B, Q, 1, D / 2]
        angles = positions[:, :, None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(heads: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:  # [B, Q, heads, D]
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).astype(heads.dtype)


def _yarn_amplitude(options: Settings, factor: float) -> float:
    scale, divisor = (options.number(name, None) for name in ("mscale", "mscale_all_dim"))
    if (scale is None) != (divisor is None):  # `transformers` then ignores it, and DeepSeek's code does not
        options.refuse("mscale" if scale else "mscale_all_dim", "needs both mscale and mscale_all_dim")
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + growth * (scale or 1)) / (1 + growth * (divisor or 0))


def _yarn_ramp(options: Settings, theta: float, head_dim: int, original_length: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(original_length / (2 * math.pi * times)) / (2 * math.log(theta))

    first = pair_that_turns(options.number("beta_fast", 32, above=1e-6))
    last = pair_that_turns(options.number("beta_slow", 1, above=1e-6))
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - float(first)) / ((last - first) or 1e-3), 0, 1)
