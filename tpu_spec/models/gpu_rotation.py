"""One Triton kernel norms and rotates a layer's heads, and writes the keys and values to the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from tpu_spec.models.linear import Norm
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Launch


def rotate_and_write(
    heads: jax.Array,  # [B, Q, heads, D]: the queries, the keys and the values
    norms: tuple[Norm, Norm],  # of a query and of a key
    rotation: tuple[jax.Array, jax.Array],  # f32[B, Q, 1, D / 2] each
    cache: Any,  # two of [KV heads, blocks, block size, D]
    slot_mapping: jax.Array,  # i32[B, Q]
) -> tuple[jax.Array, Any]:  # the queries `as_rows`, and the cache, written in place
    (num_reqs, width, num_heads, head_dim), num_kv_heads = heads.shape, len(cache[0])
    group = num_heads // num_kv_heads - 2
    rows = jax.ShapeDtypeStruct((num_reqs, num_kv_heads, width * group, head_dim), cache[0].dtype)
    inputs = heads, norms[0].weight, norms[1].weight, *rotation, slot_mapping.astype(jnp.int32)
    outputs: Any = (*cache, rows)
    keys, values, queries = jax_call.run(functools.partial(_launches, group, norms[0].eps), inputs, outputs)
    return queries, (keys, values)


def _launches(group: int, eps: float, inputs: Any, outputs: Any) -> list[Launch]:
    (num_reqs, width, *_), (num_kv_heads, num_blocks, block_size, head_dim) = (
        inputs[0].shape,
        outputs[0].shape,
    )
    arguments = *inputs, *outputs, width, num_blocks * block_size, *map(tl.constexpr, (group, head_dim, eps))
    return [Launch(rotate_heads, (num_reqs * width, num_kv_heads, 1), arguments, {"num_warps": 4})]


@triton.jit
def rotate_heads(
    heads: tl.tensor,
    query_norm: tl.tensor,  # [D], or None
    key_norm: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slot_mapping: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    num_slots: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """One token's KV head. The tile has a line for each of its queries, then the key, then the value."""
    token, head, num_kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    lines = tl.arange(0, triton.next_power_of_2(GROUP + 2))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
    is_dim, is_query, is_key = dims < HEAD_DIM, lines < GROUP, lines == GROUP
    partners, exists = (dims + HEAD_DIM // 2) % HEAD_DIM, (lines < GROUP + 2) & is_dim
    numbers = tl.where(is_query, head * GROUP + lines, lines * num_kv_heads + head)
    starts = heads + (token * num_kv_heads * (GROUP + 2) + numbers) * HEAD_DIM
    given = tl.load(starts + dims, exists, 0.0)
    own, other = given.to(tl.float32), tl.load(starts + partners, exists, 0.0).to(tl.float32)
    angles = token * (HEAD_DIM // 2) + dims % (HEAD_DIM // 2)
    cos, sin, slot = tl.load(cosines + angles), tl.load(sines + angles), tl.load(slot_mapping + token)

    if query_norm is not None or key_norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / HEAD_DIM + EPS)
    if query_norm is not None:
        own *= tl.where(is_query, scale * tl.load(query_norm + dims, is_dim), 1.0)
        other *= tl.where(is_query, scale * tl.load(query_norm + partners), 1.0)
    if key_norm is not None:
        own *= tl.where(is_key, scale * tl.load(key_norm + dims, is_dim), 1.0)
        other *= tl.where(is_key, scale * tl.load(key_norm + partners), 1.0)
    rotated = (own * cos + tl.where(dims < HEAD_DIM // 2, -other, other) * sin).to(given.dtype)

    first_row = ((token // width * num_kv_heads + head) * width + token % width) * GROUP
    tl.store(rows + (first_row + lines) * HEAD_DIM + dims, rotated, is_query & is_dim)
    entry = tl.broadcast_to((head.to(tl.int64) * num_slots + slot) * HEAD_DIM + dims, given.shape)
    if slot >= 0:
        tl.store(keys + entry, rotated, is_key & is_dim)
        tl.store(values + entry, given, (lines == GROUP + 1) & is_dim)
