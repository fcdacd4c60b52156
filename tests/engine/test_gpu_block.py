"""A block's Triton kernels against the XLA code. On a CPU they run in Triton's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("triton")

from tpu_spec.models import PagedBatch, gpu_linear
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.gpu_attention import GpuAttention, GpuContextAttention
from tpu_spec.models.layers import attention_for
from tpu_spec.models.linear import NO_NORM, Linear, Norm, project
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Buffer, as_buffers

on_a_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def interpreted(list_launches, inputs, outputs):
    torch = pytest.importorskip("torch")
    listed, shapes = list_launches(*as_buffers((inputs, outputs))), jax.eval_shape(lambda x: x, outputs)

    def run(*given):
        tensors = [torch.from_numpy(np.array(x)) for x in jax.tree.leaves(given)]
        for launch in listed:
            launch.kernel[launch.grid](
                *(tensors[x.number] if type(x) is Buffer else x for x in launch.arguments)
            )
        written = tensors[len(jax.tree.leaves(inputs)) :]
        return jax.tree.structure(outputs).unflatten([x.numpy() for x in written])

    unwritten = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.full(x.shape, np.nan), outputs)
    return jax.pure_callback(run, shapes, inputs, unwritten)


@pytest.fixture
def kernels(monkeypatch, triton):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(jax_call, "run", interpreted)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("kinds", "dtype", "head_dim", "width", "window", "enough_programs"),
    [
        ((PagedAttention, GpuAttention), "float32", 24, 25, None, 1),
        ((PagedAttention, GpuAttention), "float32", 128, 2, 40, 40),
        ((ContextAttention, GpuContextAttention), "float32", 128, 4, 40, 256),
        on_a_gpu((PagedAttention, GpuAttention), "bfloat16", 64, 5, None, 256),
        on_a_gpu((PagedAttention, GpuAttention), "bfloat16", 128, 100, 70, 1),
    ],
)
def test_attention_agrees_with_xla_among_nans(
    monkeypatch, kinds, dtype, head_dim, width, window, enough_programs
):
    monkeypatch.setattr("tpu_spec.models.gpu_attention._ENOUGH_PROGRAMS", enough_programs)
    rng, starts, counts = np.random.default_rng(0), np.int32([295, 0, 7, 0]), np.int32([width, 1, 2, 0])
    tables = jnp.asarray(rng.permutation(4 * 33).reshape(4, -1), jnp.int32)
    context, batch = (
        PagedBatch.of(*map(jnp.asarray, spans), tables, width=size, block_size=12)
        for spans, size in (((0 * starts, starts), 295), ((starts, counts), width))
    )
    earlier, heads, weights = (
        jnp.asarray(rng.normal(size=(*x, head_dim)), dtype) for x in ((2, 4, 295, 2), (4, width, 10), (2,))
    )
    norms = [Norm(1 + weight / 4, 1e-2) if window else NO_NORM for weight in weights]
    angles = jnp.asarray(rng.normal(size=(4, width, 1, head_dim // 2)), jnp.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def attend(kind):
        attention = kind(num_kv_heads=2, head_dim=head_dim, dtype=dtype)
        nans = jax.tree.map(lambda x: jnp.full(x.shape, np.nan, dtype), attention.cache_shape(4 * 33, 12))
        cache = attention.write(nans, *earlier, context.slot_mapping)
        return attention.attend(heads, norms, (jnp.cos(angles), jnp.sin(angles)), cache, batch, window)

    (expected, expected_cache), (actual, cache) = (jax.tree.map(np.float32, attend(kind)) for kind in kinds)
    is_real, tolerance = np.arange(width) < counts[:, None], 2e-5 if dtype == "float32" else 3e-2
    np.testing.assert_allclose(actual[is_real], expected[is_real], atol=tolerance, equal_nan=False)
    np.testing.assert_allclose(cache, expected_cache, atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", ["float32", on_a_gpu("bfloat16")])
@pytest.mark.parametrize("num_rows", [1, 40, 130, 300])
@pytest.mark.parametrize("parts", ["bias", "gate bias", "residual"])
def test_a_linear_layer_agrees_with_xla(dtype, num_rows, parts):
    if dtype == "float32" and jax.default_backend() == "gpu":
        pytest.skip("float32 is for the interpreter, which has no product in bfloat16")
    rng, shapes = np.random.default_rng(0), ((1, num_rows, 600), (600, 80), (80,), (1, num_rows, 80))
    arrays = [(rng.normal(size=shape) / 4).astype(jnp.dtype(dtype)) for shape in shapes]

    def layer(function, x, weight, bias, residual):
        linear = Linear(weight, bias if "bias" in parts else None)
        return function(
            linear, x, is_gated="gate" in parts, residual=residual if "residual" in parts else None
        )

    actual = jax.jit(functools.partial(layer, gpu_linear.in_one_launch))(*arrays)
    expected = layer(project, *(jnp.asarray(x, jnp.float32) for x in arrays))
    tolerance = 1e-4 if dtype == "float32" else 3e-2
    np.testing.assert_allclose(np.float32(actual), expected, atol=tolerance, rtol=tolerance, equal_nan=False)


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [(PagedAttention, GpuAttention), (ContextAttention, GpuContextAttention)])
def test_a_gpu_takes_the_kernel(kinds):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig.from_dict({"model_type": "llama", "vocab_size": 8, "num_hidden_layers": 1, **sizes})
    assert type(attention_for(config, jnp.bfloat16, "gpu", None, kind=kinds[0])) is kinds[1]
