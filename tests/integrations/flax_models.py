"""Tiny Flax NNX language models with the dense caches that are usual there."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from tpu_spec.models import ModelOutput, dense_cache_model

VOCAB, WIDTH, HEADS, CONTEXT = 300, 32, 4, 48


class GemmaLike(nnx.Module):
    """As in Gemma and Tunix, the whole batch is written at the first row's `end_index`."""

    def __init__(self, rngs, mesh=None):
        def weight(scale, shape, *spec):
            values = scale * rngs.params.normal(shape)
            return nnx.Param(
                jax.device_put(values, jax.NamedSharding(mesh, jax.P(*spec))) if mesh else values
            )

        self.is_explicit = bool(mesh and mesh.explicit_axes)
        self.embedding = weight(1, (VOCAB, WIDTH), "tp", "fsdp")
        self.positions = weight(1, (CONTEXT, WIDTH))
        self.qkv = weight(0.2, (3, WIDTH, HEADS, 8), None, "fsdp", "tp")
        self.output = weight(0.2, (HEADS, 8, WIDTH), "tp", None, "fsdp")
        self.lm_head = weight(0.2, (WIDTH, VOCAB), "fsdp", "tp")

    def split(self, *spec):
        """Under explicit axes these operations fail without it, and under automatic ones with it."""
        return {"out_sharding": PartitionSpec(*spec)} if self.is_explicit else {}

    def __call__(self, token_ids, positions, cache, mask):
        first = self.embedding[...].at[token_ids].get(**self.split()) + jnp.take(
            self.positions[...], positions, 0
        )
        q, k, v = jnp.einsum("bqd,cdhe->cbqhe", first, self.qkv[...], **self.split(None, None, None, "tp"))
        if cache is not None:
            k, v = (
                jax.lax.dynamic_update_slice_in_dim(cache[name], new, cache["end_index"][0], axis=1)
                for name, new in (("k", k), ("v", v))
            )
            cache = {"k": k, "v": v, "end_index": cache["end_index"] + token_ids.shape[1]}
        weights = jax.nn.softmax(jnp.where(mask[:, None], jnp.einsum("bqhe,bkhe->bhqk", q, k), -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhe->bqhe", weights, v)
        last = first + jnp.einsum("bqhe,hed->bqd", mixed, self.output[...], **self.split())
        return ModelOutput(last, (first, last, first + last)), cache

    def logits(self, hidden):
        return jnp.einsum("nd,dv->nv", hidden, self.lm_head[...], **self.split(None, "tp"))

    def score(self, token_ids):  # [B, T] -> [B, T, V], with no cache, as a trainer runs it
        positions = jnp.arange(token_ids.shape[1])[None]
        output, _ = self(token_ids, positions, None, positions[:, None] <= positions[:, :, None])
        return self.logits(output.hidden.reshape(-1, WIDTH)).reshape(*token_ids.shape, VOCAB)


def as_model(module, mesh=None):
    graph, params = nnx.split(module)

    def init_cache(batch_size, length):
        sharding = mesh and jax.NamedSharding(mesh, PartitionSpec("fsdp", None, "tp"))
        entries = jnp.zeros((batch_size, length, HEADS, 8), device=sharding)
        return {"k": entries, "v": entries, "end_index": jnp.zeros(batch_size, jnp.int32)}

    return dense_cache_model(
        params,
        lambda params, *inputs: nnx.merge(graph, params)(*inputs),
        init_cache,
        logits=lambda params, hidden: nnx.merge(graph, params).logits(hidden),
        vocab_size=VOCAB,
        context_length=CONTEXT,
    )


class WithFlaxAttention(nnx.Module):
    """`nnx.MultiHeadAttention` keeps its own cache, and decodes one token a call."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(0.3), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, rngs=rngs)

    def __call__(self, token_ids, decode):
        mask = None if decode else nnx.make_causal_mask(token_ids)
        return self.embed.attend(10 * self.attention(self.embed(token_ids), mask=mask, decode=decode))

    def score(self, token_ids):
        return self(token_ids, decode=False)
