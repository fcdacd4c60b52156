"""Stands in for tpu-inference's `sample`."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.layers.common.sharding import ShardingAxisName

from tpu_spec import api
from tpu_spec.integrations.vllm.batch import Drawn, Rows, SamplingMetadata, by_rank, mesh_axes
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, with_settings


def sample(
    rng: jax.Array,
    mesh: Mesh,
    logits: jax.Array,  # [B, V]
    tpu_sampling_metadata: SamplingMetadata,
    allow_distributed_sampling: bool = True,
) -> tuple[jax.Array, jax.Array]:  # i32[B], f32[B, V]
    """Returns the tokens, and the logits: processed ones if `allow_distributed_sampling` is off."""
    metadata = tpu_sampling_metadata
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (rng, logits)):
        return _sample_traced(rng, mesh, logits, metadata, allow_distributed_sampling)
    with jax.set_mesh(mesh):  # warm-up sets it and serving does not, and it is part of the compile key
        rows, placed = metadata.rows_for_next_step(mesh, logits, len(logits)), as_compiled_for(mesh, logits)
        token_ids = _draw(replicated(mesh, rng), mesh, placed, rows)
        metadata.drawn = Drawn(token_ids, logits)
        return token_ids, placed if allow_distributed_sampling else processed(mesh, placed, rows.meta)


def _sample_traced(
    rng: jax.Array,
    mesh: Mesh,
    logits: jax.Array,
    tpu_sampling_metadata: SamplingMetadata,
    allow_distributed_sampling: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """`sample` for the on-device loop, which passes the same metadata in every step."""
    rows, step_keys = tpu_sampling_metadata.rows_on(mesh, *logits.shape), tpu_sampling_metadata.step_keys
    if step_keys is None:  # some other loop: only the key tells its steps apart, so every row takes it in
        rows = rows._replace(columns=rows.columns.at[:, 1].set(0))
    else:
        is_step = jnp.all(jax.random.key_data(step_keys) == jax.random.key_data(rng), axis=1)
        step = jnp.argmax(is_step).astype(jnp.int32)
        min_tokens_left = jnp.maximum(settings_of(rows.meta).min_tokens_left - step, 0)
        rows = Rows(
            with_settings(rows.meta, min_tokens_left=min_tokens_left), rows.columns.at[:, 0].add(step)
        )
    token_ids, logits = _draw(rng, mesh, logits, rows), logits.astype(jnp.float32)
    return token_ids, logits if allow_distributed_sampling else processed(mesh, logits, rows.meta)


sample.__wrapped__ = _sample_traced  # type: ignore[attr-defined]


def replicated(mesh: Mesh, array: jax.Array) -> jax.Array:
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))


def as_compiled_for(mesh: Mesh, logits: jax.Array) -> jax.Array:
    """Gives bonus logits, which come as whole rows in the model's dtype, the form that warm-up compiles."""
    axes = (mesh_axes(mesh, names) for names in (ShardingAxisName.MLP_DATA, ShardingAxisName.MLP_TENSOR))
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    if logits.dtype == jnp.float32 and getattr(logits, "sharding", None) == sharding:
        return logits
    return _convert(jax.device_put(logits, sharding), sharding)


@functools.partial(jax.jit, static_argnames="sharding")
def _convert(logits: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(logits.astype(jnp.float32), sharding)


@functools.partial(jax.jit, static_argnames="mesh")
def _draw(rng: jax.Array, mesh: Mesh, logits: jax.Array, rows: Rows) -> jax.Array:  # i32[B]
    vocab_axis = mesh_axes(mesh, ShardingAxisName.MLP_TENSOR)
    meta = rows.keyed(rng, keeps_seed=rows.is_seeded)
    token_ids = api.sample(logits, meta, rows.positions, mesh=mesh, vocab_axis=vocab_axis).token_ids
    token_ids = jnp.where(token_ids >= 0, token_ids, rows.fallback_token_ids)
    return jax.lax.with_sharding_constraint(token_ids, NamedSharding(mesh, PartitionSpec()))


@functools.partial(jax.jit, static_argnames="mesh")
def processed(mesh: Mesh, logits: jax.Array, meta: TPUSupportedSamplingMetadata) -> jax.Array:  # f32[B, V]
    spec = PartitionSpec(*by_rank(mesh).spec, None)
    return jax.shard_map(processed_rows, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(
        logits, meta
    )


def processed_rows(logits: jax.Array, meta: TPUSupportedSamplingMetadata) -> jax.Array:  # f32[R, V]
    """As in vLLM, a greedy row keeps every token."""
    temperature = settings_of(meta).temperature
    rows = api.processed_logits(
        logits, with_settings(meta, temperature=jnp.where(temperature > 0, temperature, 1.0))
    )
    return jnp.pad(rows, ((0, 0), (0, logits.shape[1] - rows.shape[1])), constant_values=-jnp.inf)
