"""Speculative decoding for your own JAX model: here one attention layer with random weights."""

import jax
import jax.numpy as jnp

from tpu_spec import Engine, SamplingParams
from tpu_spec.models import dense_cache_model
from tpu_spec.proposers import NgramProposer

VOCAB, WIDTH = 64, 32
keys = jax.random.split(jax.random.key(0))
params = {
    "embedding": jax.random.normal(keys[0], (VOCAB, WIDTH)),
    "qkv": jax.random.normal(keys[1], (3, WIDTH, WIDTH)) / WIDTH**0.5,
}


def init_cache(batch_size, length):
    return {name: jnp.zeros((batch_size, length, WIDTH)) for name in "kv"}


def forward(params, token_ids, positions, cache, mask):  # [1, Q], [1, Q], [1, L, WIDTH] each, [1, Q, L]
    q, k, v = jnp.einsum("bqd,cde->cbqe", params["embedding"][token_ids], params["qkv"])
    k, v = cache["k"].at[:, positions[0]].set(k), cache["v"].at[:, positions[0]].set(v)
    weights = jax.nn.softmax(jnp.einsum("bqe,ble->bql", q, k), where=mask)
    return weights @ v @ params["embedding"].T, {"k": k, "v": v}


model = dense_cache_model(params, forward, init_cache, vocab_size=VOCAB, context_length=128)
engine = Engine(model, proposer=NgramProposer(), max_num_seqs=2, max_model_len=128)
outputs = engine.generate([[1, 2, 3], [4, 5]], SamplingParams(temperature=0.8, seed=1, max_tokens=40))
for output in outputs:
    print(output.token_ids, f"in {output.num_target_steps} target steps")
