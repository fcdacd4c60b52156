"""The real TPU compiler accepts the kernels and the fused step. Nothing runs: no TPU is needed."""

import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import pytest

from scripts.benchmarks import step_cost
from scripts.tpu_estimate import programs
from scripts.tpu_estimate.compile_times import TOPOLOGIES, compile_for
from tests.engine import tiny
from tests.sampler.test_memory import BUDGET, bytes_beyond_inputs
from tpu_spec import Capacities, sample
from tpu_spec.cli.main import main
from tpu_spec.compilation import topology
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.llama import build_llama
from tpu_spec.models.tpu_dflash_attention import TpuContextAttention
from tpu_spec.models.weights import WeightReader, read_llama
from tpu_spec.proposers import DraftModelProposer, NgramProposer
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.devices import tensor_parallel_mesh
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.programs import Program, Programs

pytest.importorskip("libtpu")
# libtpu admits one process at a time, and `--dist loadscope` keeps a module in one.
pytestmark = pytest.mark.slow

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "SmolLM2-135M": (49_152, 576, 1536, 30, 9, 3),
    "SmolLM2-360M": (49_152, 960, 2560, 32, 15, 5),
    "Llama-3.2-1B": (128_256, 2048, 8192, 16, 32, 8),
    "Llama-3.1-8B": (128_256, 4096, 14_336, 32, 32, 8),
}


@functools.cache
def chips_named(name):
    return topology.describe_chips(TOPOLOGIES[name])


def compiling_for(name, mesh=None):
    return topology.compiling_for(chips_named(name)[0], mesh)


def settings_of(name):
    sizes = dict(zip(SIZES, MODELS[name], strict=True))
    return {"model_type": "llama", "tie_word_embeddings": "8B" not in name, **sizes}


def llama(name):
    config = LlamaConfig.from_dict(settings_of(name))
    return build_llama(config, read_llama(WeightReader(None, jnp.bfloat16, "tpu"), config), platform="tpu")


def write_8b_and_its_head(folder, num_layers=32):
    settings = settings_of("Llama-3.1-8B") | {"num_hidden_layers": num_layers}
    head = {"num_hidden_layers": 1, "draft_vocab_size": 32_000, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    return tiny.write_configs(folder, settings, head)


@pytest.mark.parametrize(
    ("chip", "rows", "vocab_size", "dtype"),
    [
        ("v5e", 1, 50_257, jnp.bfloat16),
        ("v6e", 256, 151_936, jnp.bfloat16),
        ("v4", 16, 262_144, jnp.bfloat16),
        ("v5p", 20, 32_000, jnp.float16),
        ("tpu7x", 8, 128_256, jnp.float32),
    ],
)
def test_sample_compiles_with_the_pallas_kernel(chip, rows, vocab_size, dtype):
    logits, positions = (
        jax.ShapeDtypeStruct((rows, vocab_size), dtype),
        jax.ShapeDtypeStruct((rows,), jnp.int32),
    )
    with compiling_for(chip) as sharding:
        compiled = Program(
            sample, (logits, metadata_shape(rows, vocab_size, Capacities()), positions)
        ).compile(sharding)
    assert "tpu_spec_draw" in compiled.as_text()


# A TPU may store a large grammar bitmask transposed, and then copies it once: see docs/speculation.md.
@pytest.mark.parametrize(
    ("num_reqs", "method", "has_grammar"),
    [(256, "coupled", True), pytest.param(2560, "block", False, marks=pytest.mark.exhaustive)],
)
def test_verify_stays_within_its_budget(num_reqs, method, has_grammar):
    with compiling_for("v5e") as sharding:
        used = bytes_beyond_inputs(num_reqs, method, jnp.bfloat16, has_grammar=has_grammar, sharding=sharding)
    assert used < BUDGET


def test_coupled_does_not_copy_dense_logits():
    program = programs.Program("coupled", batch=256, vocab_size=32_000)
    temporaries = compile_for("v6e", program, [program.shapes()]).memory_analysis().temp_size_in_bytes
    assert temporaries < program.num_rows * program.vocab_size * 2 / 4


def assert_step_compiles(chip, step, program):
    with compiling_for(chip, step.target.mesh) as sharding:
        compiled = Programs(step)[program].compile(sharding)
    assert all(kernel in compiled.as_text() for kernel in ("tpu_spec_draw", "ragged_paged_attention"))
    # The caches are updated in place: they alias the outputs, and the temporaries have no room for a copy.
    cache = step.target.cache_shape(step.config.pool_size, step.config.block_size)
    cache_bytes = sum(2 * layer.size for layer in cache) // (step.target.mesh.size if step.target.mesh else 1)
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < cache_bytes <= memory.alias_size_in_bytes
    return compiled


@pytest.mark.parametrize(
    ("chip", "model", "draft", "program"),
    [
        ("v5e", "SmolLM2-135M", None, "decode 1"),
        ("v6e", "SmolLM2-360M", "SmolLM2-135M", "decode 8"),
        ("v5e", "Llama-3.2-1B", None, "decode 8"),
        ("v6e", "Llama-3.2-1B", None, "decode 2"),
        ("v5e", "SmolLM2-135M", None, "prefill"),
    ],
)
def test_the_fused_step_compiles(chip, model, draft, program):
    proposer = DraftModelProposer(llama(draft)) if draft else NgramProposer()
    assert_step_compiles(chip, FusedStep(llama(model), proposer, EngineConfig()), program)


@pytest.mark.exhaustive
def test_the_eagle3_step_fits_one_v6e_at_8b(tmp_path):
    target, head, *_ = load_pretrained(*write_8b_and_its_head(tmp_path), None, None, shapes_for="tpu")
    step = FusedStep(target, head, EngineConfig(num_speculative_tokens=3))
    memory = assert_step_compiles("v6e", step, "decode 8").memory_analysis()
    # 16.06 GB for the target, 0.85 for the head and 2.21 for the caches. Their shared embedding is 1.05.
    assert memory.argument_size_in_bytes == pytest.approx(19.13e9, abs=0.1e9)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 31e9


@pytest.mark.exhaustive
def test_the_eagle3_step_on_four_v5e_gathers_neither_weights_nor_logits(tmp_path):
    mesh = tensor_parallel_mesh(4, chips_named("v5e"))
    folders = write_8b_and_its_head(tmp_path, num_layers=2)
    target, head, *_ = load_pretrained(*folders, None, None, mesh=mesh, shapes_for="tpu")
    step = FusedStep(target, head, EngineConfig(num_speculative_tokens=3, num_blocks=32_768))
    text = assert_step_compiles("v5e", step, "decode 8").as_text()
    results = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text
    )
    sizes = [
        math.prod(json.loads(shape)) for result in results for shape in re.findall(r"\[[\d,]*\]", result)
    ]
    assert max(sizes) <= 32 * 128_256 // 4  # one chip's share of the target's logits


def test_precompile_says_whether_a_deployment_fits(tmp_path, capsys):
    model, _ = write_8b_and_its_head(tmp_path)
    assert main(["precompile", f"--model={model}", "--topology=v5e:2x2"]) == 1
    assert (
        "does not fit 1 of the 4 devices of v5e:2x2: each needs at least 16.96 GiB" in capsys.readouterr().out
    )
    assert main(["precompile", "--vocab-size=1024", "--topology=v6e:2x2"]) == 0
    assert re.search(r"sample 8x1024.*compiles and fits.*has 32", capsys.readouterr().out, re.DOTALL)
    assert main(["precompile", "--vocab-size=1024", "--topology=v9:1"]) == 1
    assert "Name a slice such as" in capsys.readouterr().err


def test_precompile_finds_a_block_size_for_128_requests_of_32768_tokens(tmp_path, capsys):
    sizes = dict(zip(SIZES, (1024, 256, 512, 1, 2, 1), strict=True))
    settings = {"model_type": "llama", "max_position_embeddings": 32_768, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    command = ["precompile", f"--model={tmp_path}", "--topology=v6e:2x2", "--max-model-len=32768"]
    command += ["--max-num-seqs=128", "--min-batch-bucket=128"]
    assert main([*command, "--block-size=16"]) == 1
    assert "Raise block_size to 32" in capsys.readouterr().err
    assert main(command) == 0
    assert re.search(r"decode 128.*compiles and fits", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("chip", "dtype", "block_size"),
    [("v5e", jnp.bfloat16, 16), ("v6e", jnp.float32, 4), ("v4", jnp.bfloat16, 5)],
)
def test_a_block_drafters_attention_compiles_and_does_not_gather_the_cache(chip, dtype, block_size):
    attention = TpuContextAttention(num_kv_heads=3, head_dim=64, dtype=dtype, keys_per_step=512)
    rows, cache = jax.ShapeDtypeStruct((8, 3, 21, 64), dtype), attention.cache_shape(4096, block_size)
    integers = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((8, 512), (8, 21), (8,))]
    with compiling_for(chip) as sharding:
        compiled = Program(attention.read_context, (rows, cache, *integers)).compile(sharding)
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size // 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("num_chips", [1, 8])
def test_the_dspark_step_compiles_for_v6e_at_8b(tmp_path, num_chips):
    folders = tiny.write_configs(tmp_path, step_cost.QWEN3_8B, step_cost.DSPARK)
    chips = topology.describe_chips("v6e:2x4")
    mesh = tensor_parallel_mesh(num_chips, chips)
    target, drafter, *_ = load_pretrained(*folders, None, None, mesh=mesh, shapes_for="tpu")
    config = EngineConfig(num_speculative_tokens=7, num_blocks=3072 * num_chips)
    with topology.compiling_for(chips[0], mesh) as sharding:
        compiled = Programs(FusedStep(target, drafter, config))["decode 8"].compile(sharding)
    memory, layer = compiled.memory_analysis(), drafter.cache_shape(config.pool_size, config.block_size)[0]
    print(memory)
    assert "tpu_spec_context_attention" in compiled.as_text()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 31e9
    # There is no room among the temporaries for a copy of one layer's cache.
    assert memory.temp_size_in_bytes < layer.size * layer.dtype.itemsize // num_chips
