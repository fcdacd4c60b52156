"""The real TPU compiler accepts the kernels and the fused step. Nothing runs: no TPU is needed."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from tests.sampler.test_memory import BUDGET, bytes_beyond_inputs
from tpu_spec import Capacities, EagleSpeculator, sample
from tpu_spec.metadata.sampling_metadata import metadata_shape
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Linear
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import WeightReader, read_llama
from tpu_spec.proposers import DraftModelProposer, NgramProposer
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.programs import Program, Programs
from tpu_spec.training.new_head import head_config_for, initial_weights

pytest.importorskip("libtpu")
# libtpu admits one process at a time, and `--dist loadscope` keeps a module in one.
pytestmark = pytest.mark.slow

TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "tpu7x": "tpu7x:2x2x1",
}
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
def chip_named(name):
    return topologies.get_topology_desc(TOPOLOGIES[name], "tpu").devices[0]


@contextlib.contextmanager
def compiling_for(name):
    chip = chip_named(name)
    kind = jax.sharding.AbstractDevice(chip.device_kind, chip.num_cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=kind)):
        yield jax.sharding.SingleDeviceSharding(chip)


def llama(name, aux_layers=()):
    sizes = dict(zip(SIZES, MODELS[name], strict=True))
    config = LlamaConfig.from_dict({"model_type": "llama", "tie_word_embeddings": "8B" not in name, **sizes})
    weights = read_llama(WeightReader(None, jnp.bfloat16, "tpu"), config)
    return config, build_llama(config, weights, platform="tpu", aux_layers=aux_layers)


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
    ("num_reqs", "method", "has_grammar"), [(256, "coupled", True), (2560, "block", False)]
)
def test_verify_stays_within_its_budget(num_reqs, method, has_grammar):
    with compiling_for("v5e") as sharding:
        used = bytes_beyond_inputs(num_reqs, method, jnp.bfloat16, has_grammar=has_grammar, sharding=sharding)
    assert used < BUDGET


def assert_step_compiles(chip, step, program):
    programs = Programs(step)
    with compiling_for(chip) as sharding:
        compiled = programs[program].compile(sharding)
    assert all(kernel in compiled.as_text() for kernel in ("tpu_spec_draw", "ragged_paged_attention"))
    # The caches are updated in place: they alias the outputs, and the temporaries have no room for a copy.
    cache = step.target.cache_shape(step.config.pool_size, step.config.block_size)
    cache_bytes, memory = sum(2 * layer.size for layer in cache), compiled.memory_analysis()
    assert memory.temp_size_in_bytes < cache_bytes <= memory.alias_size_in_bytes
    return memory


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
    proposer = DraftModelProposer(llama(draft)[1]) if draft else NgramProposer()
    assert_step_compiles(chip, FusedStep(llama(model)[1], proposer, EngineConfig()), program)


def test_the_eagle3_step_fits_one_v6e_at_8b():
    config, target = llama("Llama-3.1-8B", aux_layers=(2, 16, 29))
    head_config = head_config_for(config)
    weights = jax.eval_shape(
        lambda params: initial_weights(head_config, params, jax.random.key(0)), target.params
    )
    weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), weights)._replace(
        embedding=target.params.embedding,
        lm_head=Linear(jax.ShapeDtypeStruct((4096, 32_000), jnp.bfloat16)),
        draft_index=jax.ShapeDtypeStruct((128_256,), jnp.int32),
    )
    step = FusedStep(
        target, EagleSpeculator(head_config, weights, platform="tpu"), EngineConfig(num_speculative_tokens=3)
    )
    memory = assert_step_compiles("v6e", step, "decode 8")
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 31e9
