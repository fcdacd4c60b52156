"""The Triton attention kernel against the XLA code. On a CPU it runs in Triton's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("triton")

from tpu_spec.models import PagedBatch, gpu_attention
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.gpu_attention import GpuAttention, GpuContextAttention
from tpu_spec.models.layers import attention_for


def interpreted(list_launches, inputs, outputs):
    torch = pytest.importorskip("torch")

    def run(*arrays):
        tensors = [torch.from_numpy(np.array(x)) for x in arrays]
        results = [torch.full(x.shape, np.nan) for x in outputs]
        (launch,) = list_launches(arrays, outputs)
        scalars = launch.arguments[len(arrays) + len(outputs) :]
        launch.kernel[launch.grid](*tensors, *results, *scalars)
        return [x.numpy() for x in results]

    return jax.pure_callback(run, outputs, *inputs)


@pytest.mark.slow
@pytest.mark.usefixtures("triton")
@pytest.mark.parametrize(
    ("kinds", "dtype", "head_dim", "width", "window"),
    [
        ((PagedAttention, GpuAttention), "float32", 24, 25, None),
        ((PagedAttention, GpuAttention), "float32", 128, 2, 40),
        ((ContextAttention, GpuContextAttention), "float32", 128, 4, 40),
        pytest.param((PagedAttention, GpuAttention), "bfloat16", 64, 5, None, marks=pytest.mark.gpu),
        pytest.param((PagedAttention, GpuAttention), "bfloat16", 128, 100, 70, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_agrees_with_xla_among_nans(monkeypatch, kinds, dtype, head_dim, width, window):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(gpu_attention.jax_call, "run", interpreted)
    rng, starts, counts = np.random.default_rng(0), np.int32([295, 0, 7, 0]), np.int32([width, 1, 2, 0])
    tables = jnp.asarray(rng.permutation(4 * 33).reshape(4, -1), jnp.int32)
    context, batch = (
        PagedBatch.of(*map(jnp.asarray, spans), tables, width=size, block_size=12)
        for spans, size in (((0 * starts, starts), 295), ((starts, counts), width))
    )
    earlier = jnp.asarray(rng.normal(size=(2, 4, 295, 2, head_dim)), dtype)
    inputs = [jnp.asarray(rng.normal(size=(4, width, 2, *x, head_dim)), dtype) for x in ([3], [], [])]

    @functools.partial(jax.jit, static_argnums=0)
    def attend(kind):
        attention = kind(num_kv_heads=2, head_dim=head_dim, dtype=dtype)
        nans = jax.tree.map(lambda x: jnp.full(x.shape, np.nan, dtype), attention.cache_shape(4 * 33, 12))
        return attention(*inputs, attention.write(nans, *earlier, context.slot_mapping), batch, window)[0]

    expected, actual = (np.float32(attend(kind))[np.arange(width) < counts[:, None]] for kind in kinds)
    np.testing.assert_allclose(actual, expected, atol=2e-5 if dtype == "float32" else 3e-2, equal_nan=False)


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [(PagedAttention, GpuAttention), (ContextAttention, GpuContextAttention)])
def test_a_gpu_takes_the_kernel(kinds):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig.from_dict({"model_type": "llama", "vocab_size": 8, "num_hidden_layers": 1, **sizes})
    assert type(attention_for(config, jnp.bfloat16, "gpu", None, kind=kinds[0])) is kinds[1]
