"""All that is replaced when vLLM for TPU runs on CPU devices. `environment.sh` has the variables it needs."""

import functools
import os
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

_COORDINATOR = "127.0.0.1:8476"


@functools.cache
def choose_platform() -> str:
    """Runs before tpu-inference is imported. By itself vLLM picks the TPU only where libtpu imports."""
    jit = jax.jit

    @functools.wraps(jit)
    def jit_without_tpu_options(*args: Any, compiler_options: Any = None, **kwargs: Any) -> Any:
        return jit(*args, **kwargs)

    jax.jit = jit_without_tpu_options
    for profiler in ("xprof", "xprof.cli", "xprof.cli.tools"):  # tokamax imports them
        sys.modules[profiler] = mock.MagicMock()
    # A CPU array shares the host buffer that it was made from, and the runner rewrites its buffers.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return "vllm.platforms.tpu.TpuPlatform"


def replace_tpu_parts() -> None:
    from tpu_inference import utils
    from tpu_inference.layers.common import attention_interface
    from tpu_inference.runner import tpu_runner
    from tpu_inference.worker import tpu_worker
    from vllm.model_executor.models import registry

    attention_interface.ragged_paged_attention = paged_attention
    attention_interface.ragged_paged_attention_hd64 = paged_attention
    # The KV cache fills this, and a step's time grows with it.
    memory = int(os.environ.get("VLLM_ON_CPU_MEMORY_MB", "6")) << 20
    utils.hbm_usage_bytes = lambda devices: [(0, memory) for _ in devices]
    tpu_runner.make_optimized_mesh = lambda shape, names, devices: jax.make_mesh(
        shape, names, (jax.sharding.AxisType.Auto,) * len(shape), devices=devices
    )
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # saves importing vLLM again
    # A TPU's chips have coordinates, and its hosts find each other.
    tpu_worker.get_device_topology_order_id = lambda local, every: local[0].process_index
    if place := os.environ.get("VLLM_ON_CPU_HOST"):  # such as 0/2
        index, count = map(int, place.split("/"))
        jax.distributed.initialize(
            _COORDINATOR,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_COORDINATOR,
        )
        # tpu-inference loads weights through the first CPU device, which it takes to be its own host's.
        devices = jax.devices
        jax.devices = lambda backend=None: jax.local_devices() if backend == "cpu" else devices(backend)


def paged_attention(
    queries: jax.Array,  # [T, heads, D]
    keys: jax.Array,  # [T, KV heads, D]
    values: jax.Array,  # [T, KV heads, D]
    cache: jax.Array,  # [pages, page size, ...]
    lengths: jax.Array,  # i32[B], with this step's tokens
    page_table: jax.Array,  # i32[B * pages per request]
    query_starts: jax.Array,  # i32[B + 1]
    distribution: jax.Array,  # i32[3]; the last counts the requests
    *,
    sm_scale: float,
    use_causal_mask: bool = True,
    **tuning: Any,
) -> tuple[jax.Array, jax.Array]:
    """Stands in for the TPU's attention kernel. Returns the output and the cache."""
    (num_pages, page_size), (num_tokens, num_kv_heads, width) = cache.shape[:2], keys.shape
    tokens, num_reqs = jnp.arange(num_tokens), distribution[-1]
    ends = jnp.where(jnp.arange(len(lengths)) < num_reqs, query_starts[1:], num_tokens)
    request = jnp.sum(tokens[:, None] >= ends[:-1], axis=1)
    position = lengths[request] - (ends[request] - tokens)
    pages = page_table.reshape(len(lengths), -1)[request]

    new = jnp.stack([keys, values], axis=1).reshape(num_tokens, -1).astype(cache.dtype)
    page = jnp.where(tokens < query_starts[num_reqs], pages[tokens, position // page_size], num_pages)
    flat = cache.reshape(num_pages, page_size, -1)
    flat = flat.at[page, position % page_size, : new.shape[1]].set(new, mode="drop")

    known = flat[pages, :, : new.shape[1]].reshape(num_tokens, -1, 2, num_kv_heads, width).astype(jnp.float32)
    grouped = queries.reshape(num_tokens, num_kv_heads, -1, width).astype(jnp.float32)
    scores = jnp.einsum("tkgd,tskd->tkgs", grouped, known[:, :, 0]) * sm_scale
    is_seen = jnp.arange(known.shape[1]) < (position + 1 if use_causal_mask else lengths[request])[:, None]
    weights = jax.nn.softmax(jnp.where(is_seen[:, None, None], scores, -1e30))
    output = jnp.einsum("tkgs,tskd->tkgd", weights, known[:, :, 1])
    return output.reshape(queries.shape).astype(queries.dtype), flat.reshape(cache.shape)
