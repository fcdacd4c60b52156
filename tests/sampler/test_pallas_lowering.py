"""What can be checked of the TPU kernel with no TPU compiler: its lowered form keeps to known ground."""

import functools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from scripts.tpu_estimate import mosaic
from scripts.tpu_estimate.programs import Program
from tpu_spec import Capacities
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.models.tpu_dflash_attention import TpuContextAttention
from tpu_spec.sampler.api import draw_draft

pytestmark = pytest.mark.slow

KNOWN_FORMS = set(Path(__file__).with_name("mosaic_forms.txt").read_text().splitlines())
VMEM_BYTES = {"v4": 16 << 20, "v5e": 128 << 20, "v6e": 128 << 20, "tpu7x": 64 << 20}
GENERATIONS = {"v4": 4, "v5e": 5, "v6e": 6, "tpu7x": 6}  # the old passes know no later chip
MAX_TILES = 64
OLD_JAXLIB = Path(sys.prefix, "jaxlib-0.7.1")  # scripts/test puts it there


@pytest.fixture(autouse=True)
def _for_the_old_passes(monkeypatch):
    if OLD_JAXLIB.exists():
        monkeypatch.setattr("jax._src.tpu_custom_call._FWD_COMPAT_VERSION", 7)


def form_of(op):
    """Returns an operation with its element types, such as "arith.addf f32,f32->f32"."""
    if op.name.startswith(("scf.", "func.")):
        return op.name
    operands, results = (",".join(x.element for x in side if x.element != "index") for side in op[1:3])
    return f"{op.name} {operands}->{results}"


def vmem_bytes(kernel):
    """A block that the pipeline fetches or writes back has two buffers, unless it asks for one."""
    function = kernel.function
    memrefs = function.blocks[0].arguments[len(function.integers("iteration_bounds")) :]
    windows = re.findall(r"\{[^{}]*\}", function.attributes["window_params"])
    counts = [1] * function.integers("scalar_prefetch")[0] + [1 if "synchronous" in x else 2 for x in windows]
    counts += [1] * (len(memrefs) - len(counts))
    return sum(count * x.num_bytes for count, x in zip(counts, memrefs, strict=True) if x.space == "vmem")


def faults(chip, kernel):
    ops = list(kernel.function.walk())
    found = sorted(set(map(form_of, ops)) - KNOWN_FORMS)
    sizes = [math.prod(x.shape) for op in ops for x in op.results if x.kind == "vector"]
    if (most := max(sizes) // (8 * 128)) > MAX_TILES:
        found.append(f"a vector of {most} tiles")
    if not vmem_bytes(kernel) < kernel.vmem_limit <= VMEM_BYTES[chip]:
        found.append("too much VMEM")
    return found


def layout_error(chip, kernel):
    if not OLD_JAXLIB.exists():
        pytest.skip(f"Mosaic's layout passes need {OLD_JAXLIB}")
    command = [sys.executable, Path(__file__).with_name("lay_out_vectors.py"), str(GENERATIONS[chip])]
    environment = os.environ | {"PYTHONPATH": str(OLD_JAXLIB)}
    run = subprocess.run(command, input=kernel.body, env=environment, capture_output=True, text=True)
    return run.stderr if run.returncode else None


def draw_kernels(chip, function, *shapes):
    return [x for x in mosaic.kernels_of(mosaic.lower(chip, function, *shapes)) if x.name == "tpu_spec_draw"]


@pytest.mark.parametrize(
    ("chip", "program"),
    [
        ("v4", Program("sample", 16, 262_144, logprobs_mode="processed")),
        ("v5e", Program("coupled", 128, 151_936)),
        ("v6e", Program("block", 16, 262_144, "float32", "processed_logprobs", gives_masks=True)),
        pytest.param(
            "v4",
            Program("sample", 16, 262_144, logprobs_mode="raw_logits", gives_masks=True),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("v4", Program("rejection", 16, 128_256), marks=pytest.mark.exhaustive),
        pytest.param("tpu7x", Program("sample", 1, 50_257, "float16"), marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernel_keeps_to_known_ground(chip, program):
    (kernel,) = draw_kernels(chip, program, program.shapes())
    assert faults(chip, kernel) == []
    assert layout_error(chip, kernel) is None


def test_so_does_a_drafters():
    integers = jax.ShapeDtypeStruct((8,), jnp.int32)
    shapes = jax.ShapeDtypeStruct((8, 50_257), jnp.bfloat16), metadata_shape(8, 50_257, Capacities())
    (kernel,) = draw_kernels(
        "tpu7x", functools.partial(draw_draft, keeps_logits=True), *shapes, integers, integers
    )
    assert faults("tpu7x", kernel) == []
    assert layout_error("tpu7x", kernel) is None


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_layout_passes_take_a_block_drafters_attention(dtype):
    attention = TpuContextAttention(num_kv_heads=3, head_dim=64, dtype=dtype, keys_per_step=512)
    rows, cache = jax.ShapeDtypeStruct((8, 3, 21, 64), dtype), attention.cache_shape(4096, 16)
    integers = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((8, 512), (8, 21), (8,))]
    (kernel,) = mosaic.kernels_of(mosaic.lower("v5e", attention.read_context, rows, cache, *integers))
    assert layout_error("v5e", kernel) is None


def test_rows_that_a_v6e_has_room_for_are_left_to_xla_on_a_v4():
    program = Program("block", 16, 262_144, "float32", logprobs_mode="processed")
    assert draw_kernels("v4", program, program.shapes()) == []


def test_each_kind_of_fault_is_found():
    def kernel(source, result, scratch):
        result[...] = jnp.tanh(source[...])
        result[:1, :128] = source[pl.ds(pl.program_id(0), 1), :128]

    shape = jax.ShapeDtypeStruct((8, 65 * 128), jnp.float32)
    block = pl.BlockSpec(shape.shape, lambda _: (0, 0))
    launch = pl.pallas_call(
        kernel,
        shape,
        grid=(1,),
        in_specs=[block],
        out_specs=block,
        scratch_shapes=[pltpu.VMEM((4096, 1024), jnp.float32)],
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=32 << 20),
        name="tpu_spec_draw",
    )
    (lowered,) = draw_kernels("v4", launch, shape)
    assert faults("v4", lowered) == ["math.tanh f32->f32", "a vector of 65 tiles", "too much VMEM"]
    assert "too much VMEM" not in faults("v5e", lowered)
    assert "dynamic load with unaligned indices" in layout_error("v5e", lowered)
