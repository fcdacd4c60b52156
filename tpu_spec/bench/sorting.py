"""The textbook sampler, which sorts every row. The benchmarks use it as a baseline."""

import jax
import jax.numpy as jnp


@jax.jit
def sample_by_sorting(
    seed: jax.Array,  # i32[]
    logits: jax.Array,  # [B, V]
    temperature: jax.Array,  # f32[B]; <= 0 is greedy
    top_k: jax.Array,  # i32[B]; <= 0 is off
    top_p: jax.Array,  # f32[B]
    min_p: jax.Array,  # f32[B]
) -> jax.Array:  # i32[B]
    ids = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
    negated, ranked_ids = jax.lax.sort((-logits.astype(jnp.float32), ids), num_keys=1)
    masses = jnp.exp((negated[:, :1] - negated) / jnp.where(temperature > 0, temperature, 1)[:, None])
    num_kept = jnp.where(temperature > 0, jnp.where(top_k > 0, top_k, logits.shape[1]), 1)
    masses = jnp.where((ids < num_kept[:, None]) & (masses >= min_p[:, None]), masses, 0)
    running = jnp.cumsum(masses, axis=1)
    in_nucleus = running - masses < top_p[:, None] * running[:, -1:]
    kept_mass = jnp.where(in_nucleus, running, 0).max(axis=1, keepdims=True)
    drawn_mass = jax.random.uniform(jax.random.key(seed), kept_mass.shape) * kept_mass
    place = jnp.sum(running < drawn_mass, axis=1, keepdims=True)
    return jnp.take_along_axis(ranked_ids, place, axis=1)[:, 0]
