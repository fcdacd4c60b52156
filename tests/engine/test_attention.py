"""JAX's TPU attention kernel, as the engine calls it, against the XLA code."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.models import PagedBatch, attention_probe
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.layers import attention_for
from tpu_spec.models.tpu_attention import RaggedPagedAttention
from tpu_spec.models.tpu_dflash_attention import TpuContextAttention
from tpu_spec.runtime.config import EngineConfig

TABLES = np.int32([[5, 0, 3], [1, 7, 8], [2, 6, 4]])


class LoadedPages:
    """Stands for the kernel's buffer of pages, since the interpreter cannot reshape or bitcast a `Ref`."""

    def __init__(self, values):
        self.values, self.dtype = values, values.dtype

    def reshape(self, *shape):
        return LoadedPages(self.values.reshape(shape))

    def bitcast(self, dtype):
        return pltpu.bitcast(self.values, dtype)

    def __getitem__(self, index):
        return self.values[index]


def masked_store(ref, values, mask):
    """The interpreter's own checks the bounds of every axis against the first."""
    ref[...] = jnp.where(mask, values, ref[...])


@pytest.fixture
def interpreted_kernel(monkeypatch):
    kernel = importlib.import_module("jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel")
    wait = kernel.MultiPageAsyncCopyDescriptor.wait
    monkeypatch.setattr(
        kernel.MultiPageAsyncCopyDescriptor, "wait", lambda self: LoadedPages(wait(self)[...])
    )
    monkeypatch.setattr(kernel.pltpu, "store", masked_store)
    checks = {"uninitialized_memory": "nan", "out_of_bounds_reads": "raise", "detect_races": True}
    pltpu.set_tpu_interpret_mode(
        pltpu.InterpretParams(**checks)
    )  # in every thread, for the trial has its own
    yield
    pltpu.set_tpu_interpret_mode(None)
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_kernel")
@pytest.mark.parametrize(
    ("dtype", "num_kv_heads", "window", "tolerance"),
    [(jnp.float32, 1, 5, 1e-5), pytest.param(jnp.bfloat16, 3, None, 3e-2, marks=pytest.mark.exhaustive)],
)
def test_the_kernel_agrees_with_xla_among_nans_and_without_races(
    capsys, dtype, num_kv_heads, window, tolerance
):
    sizes = {"num_kv_heads": num_kv_heads, "head_dim": 16, "dtype": dtype, "keys_per_step": 16}
    kinds = [PagedAttention(**sizes), RaggedPagedAttention(**sizes)]
    calls = [jax.jit(functools.partial(kind, window=window)) for kind in kinds]
    caches = [jax.tree.map(lambda x: jnp.full(x.shape, np.nan, dtype), k.cache_shape(9, 8)) for k in kinds]
    rng, starts = np.random.default_rng(2), np.zeros(3, np.int32)
    for counts in np.int32([[7, 3, 7], [0, 7, 5], [0, 0, 0], [2, 0, 7]]):
        batch = PagedBatch.of(jnp.asarray(starts), jnp.asarray(counts), TABLES, width=7, block_size=8)
        shapes = [(3, 7, num_kv_heads, *rest) for rest in ((3, 16), (16,), (16,))]
        inputs = [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]
        results = [call(*inputs, cache, batch) for call, cache in zip(calls, caches, strict=True)]
        outputs, caches = zip(*results, strict=True)
        expected, actual = (np.float32(x)[np.arange(7) < counts[:, None]] for x in outputs)
        np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)
        starts = starts + counts
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted_kernel")
@pytest.mark.parametrize(
    ("kind", "kernel", "part"),
    [
        (PagedAttention, RaggedPagedAttention, "tpu_attention._attend"),
        (ContextAttention, TpuContextAttention, "tpu_dflash_attention.precision_for"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_replaced_by_xla(monkeypatch, kind, kernel, part):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig.from_dict({"model_type": "llama", "vocab_size": 8, "num_hidden_layers": 1, **sizes})
    monkeypatch.setattr(attention_probe, "_is_present", lambda platform: True)
    monkeypatch.setattr(attention_probe, "kernel_if_sound", attention_probe.kernel_if_sound.__wrapped__)
    choose = functools.partial(attention_for, config, jnp.float32, "tpu", None, kind=kind)
    assert type(choose()) is kernel
    # This gives the first kernel a wrong result, and makes the second raise.
    monkeypatch.setattr(f"tpu_spec.models.{part}", lambda queries, *_: queries)
    with pytest.warns(RuntimeWarning, match="attention kernel failed its trial.*It (differs|raised)"):
        assert type(choose()) is kind


@pytest.mark.parametrize(("dtype", "is_highest"), [(jnp.float32, True), (jnp.bfloat16, False)])
def test_the_kernel_does_not_round_float32_factors(dtype, is_highest):
    attention = RaggedPagedAttention(num_kv_heads=1, head_dim=16, dtype=dtype)
    batch = PagedBatch.of(jnp.zeros(3, int), jnp.ones(3, int), TABLES, width=1, block_size=8)
    queries, keys = jnp.zeros((3, 1, 1, 2, 16), dtype), jnp.zeros((3, 1, 1, 16), dtype)
    call = functools.partial(attention, window=None)
    program = str(jax.make_jaxpr(call)(queries, keys, keys, attention.cache_shape(9, 8), batch))
    assert program.count("dot_general[") == 2
    assert program.count("Precision.HIGHEST, Precision.HIGHEST") == 2 * is_highest


@pytest.mark.parametrize(
    ("num_reqs", "length", "block_size"),
    [(8, 2048, 16), (120, 32_768, 16), (128, 32_768, 32), (256, 16_384, 32), (256, 131_072, 256)],
)
def test_the_block_size_grows_until_the_tables_fit_a_tpu(num_reqs, length, block_size):
    config = EngineConfig(max_num_seqs=num_reqs, max_model_len=length)
    assert [config.for_platform(platform).block_size for platform in ("cpu", "tpu")] == [16, block_size]


def test_block_tables_that_cannot_fit_a_tpu_are_refused():
    with pytest.raises(ValueError, match=r"block_size=16.*Raise block_size to 32"):
        EngineConfig(max_num_seqs=128, max_model_len=32_768, block_size=16).for_platform("tpu")
    with pytest.raises(ValueError, match="Lower max_num_seqs"):
        EngineConfig(max_num_seqs=4096).for_platform("tpu")
