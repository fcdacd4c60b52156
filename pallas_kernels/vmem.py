"""Adds up what the kernel keeps in VMEM, and checks it against the chip."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.pallas_kernels import sampling_mask
from tpu_spec.pallas_kernels.adjustments import Lists
from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.pallas_kernels.kernel import Scratch, Variant

_SMALLEST_VMEM_BYTES = 16 << 20  # a v4's
_SPARE_BYTES = 3 << 19  # for the tables of parameters and results, and the compiler's spills


class Plan(NamedTuple):
    scratch: Any  # a float32 copy of each block of logits, and the kernel's `Scratch`
    num_buffers: int  # with two, the next block arrives while this one is drawn from
    num_bytes: int


def plan(dtypes: list[Any], lists: Lists, variant: Variant, *, is_interpreted: bool) -> Plan | None:
    """Takes the dtypes of the logits and the draft logits. Returns None if the chip has too little."""
    if (variant.mask_capacity or 0) > sampling_mask.MAX_CAPACITY:
        return None
    copies = [pltpu.VMEM((ROWS, variant.width), jnp.float32) for _ in dtypes]
    padded_lists = jax.eval_shape(lambda x: x.in_whole_tiles(variant.width), lists)
    scratch = copies, Scratch.shapes(padded_lists, variant, has_ratio_test=len(dtypes) > 1)
    arrays = [x for x in jax.tree.leaves(scratch) if getattr(x, "memory_space", None) == pltpu.VMEM]
    fixed_bytes = _SPARE_BYTES + sum(4 * math.prod(x.shape) for x in arrays)
    row_bytes = variant.width * sum(readable(x).itemsize for x in dtypes) + 4 * sum(
        variant.wide_results.values()
    )
    for num_buffers in (2, 1):
        num_bytes = fixed_bytes + num_buffers * ROWS * row_bytes
        if num_bytes <= _chips_bytes(is_interpreted):
            return Plan(scratch, num_buffers, num_bytes)
    return None


def readable(dtype: Any) -> Any:
    return jnp.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)  # a TPU has no float16 vectors


def _chips_bytes(is_interpreted: bool) -> float:
    try:
        return pltpu.get_tpu_info().vmem_capacity_bytes
    except ValueError:  # traced on another device, for the interpreter or a TPU that it does not name
        return math.inf if is_interpreted else _SMALLEST_VMEM_BYTES
