"""Stands in for tpu-inference's rejection sampler, in its layout.

Each data-parallel rank has T rows of draft logits, request after request, and one bonus row per request.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from tpu_inference.layers.jax.sample import rejection_sampler

from tpu_spec.api import verify
from tpu_spec.integrations.vllm import sampler
from tpu_spec.integrations.vllm.batch import Drawn, Rows, SamplingMetadata, by_rank
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

_NO_TOKEN = -2  # not even a placeholder


class RejectionSampler:
    """Verifies by the coupled method, which is exact for any drafter and has no use for `draft_probs`."""

    parse_output = staticmethod(rejection_sampler.RejectionSampler.parse_output)

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def __call__(
        self,
        draft_token_ids: jax.Array,  # i32[T]
        num_draft_tokens: jax.Array,  # i32[B]
        draft_probs: jax.Array | None,
        target_logits: jax.Array,  # [T, V]
        bonus_token_ids: jax.Array,  # i32[B]
        sampling_metadata: SamplingMetadata,
        key: jax.Array | None = None,
    ) -> jax.Array:  # i32[T + B]
        """Returns per rank the draft slots (accepted tokens, a replacement, then -1), and the bonus slots.

        `sample` drew the bonus tokens before it could know the drafts, which penalties and positions must
        count. So they are drawn again here, from the logits that it was given. Other bonus tokens stand.
        """
        mesh, metadata, num_reqs = self.mesh, sampling_metadata, len(num_draft_tokens)
        if key is None and metadata.do_sampling:
            raise ValueError("key is needed unless the batch is greedy.")
        with jax.set_mesh(mesh):
            if metadata.rows and metadata.drawn and metadata.drawn.draft_token_ids is None:
                rows, (sampled, bonus_logits, _) = metadata.rows, metadata.drawn
            else:  # no call to `sample` came first, as in warm-up
                rows = metadata.rows_for_next_step(mesh, target_logits, num_reqs)
                shape, sampled = (num_reqs, target_logits.shape[1]), jnp.full(num_reqs, _NO_TOKEN, jnp.int32)
                bonus_logits = jnp.zeros(shape, target_logits.dtype, device=by_rank(mesh))
                sampler.as_compiled_for(mesh, bonus_logits)  # warms up what `sample` does to such logits
            per_rank = (
                draft_token_ids,
                num_draft_tokens,
                target_logits,
                bonus_logits,
                bonus_token_ids,
                sampled,
            )
            output, emitted, drafts = _verify(
                sampler.replicated(mesh, jax.random.key(0) if key is None else key),
                rows,
                *jax.device_put(per_rank, by_rank(mesh)),
                mesh=mesh,
                num_drafts=_num_drafts(metadata, mesh, target_logits),
            )
        metadata.drawn = Drawn(emitted, bonus_logits, drafts)
        return output


def process_and_extend_logits(
    mesh: Mesh,
    target_logits: jax.Array,  # [T, V]
    processed_bonus_logits: jax.Array,  # f32[B, V]
    spec_decode_metadata: Any,
    tpu_sampling_metadata: SamplingMetadata,
) -> jax.Array:  # f32[T + B, V]
    """Returns the processed logits of the rejection sampler's slots. Each has seen the drafts before it."""
    metadata, num_reqs = tpu_sampling_metadata, len(processed_bonus_logits)
    with jax.set_mesh(mesh):
        rows = metadata.rows_on(mesh, num_reqs, target_logits.shape[1])
        if metadata.drawn and metadata.drawn.draft_token_ids is not None:
            bonus_logits, drafts = metadata.drawn.logits, metadata.drawn.draft_token_ids
        else:  # warm-up
            shape = (num_reqs, _num_drafts(metadata, mesh, target_logits))
            bonus_logits, drafts = processed_bonus_logits, jnp.full(shape, -1, jnp.int32)
        logits = (array.astype(jnp.float32) for array in (target_logits, bonus_logits))
        per_rank = jax.device_put((*logits, spec_decode_metadata.draft_lengths, drafts), by_rank(mesh))
        return _process(mesh, rows.meta, *per_rank)


def _num_drafts(metadata: SamplingMetadata, mesh: Mesh, target_logits: jax.Array) -> int:
    """Returns the most drafts that a request can have."""
    return metadata.num_drafts or by_rank(mesh).shard_shape(target_logits.shape)[0]


def _on_each_rank(mesh: Mesh, function: Any, *arrays: Any) -> Any:
    spec = by_rank(mesh).spec
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)


@functools.partial(jax.jit, static_argnames=("mesh", "num_drafts"))
def _verify(
    key: jax.Array,
    rows: Rows,
    draft_token_ids: jax.Array,
    counts: jax.Array,
    target_logits: jax.Array,
    bonus_logits: jax.Array,
    bonus_token_ids: jax.Array,
    sampled_token_ids: jax.Array,  # what `sample` gave for the bonus logits
    *,
    mesh: Mesh,
    num_drafts: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the output in the runner's layout, and as [B, K + 1], and the drafts as [B, K]."""
    densify = functools.partial(_densify, num_drafts=num_drafts)
    logits, drafts = _on_each_rank(mesh, densify, draft_token_ids, counts, target_logits, bonus_logits)
    # The runner has gathered whole rows, so the chips share out the requests.
    result = verify(logits, drafts, rows.keyed(key, keeps_seed=rows.is_seeded), rows.positions, mesh=mesh)
    slots = jnp.arange(num_drafts + 1)
    has_failed = (result.status != 0)[:, None] & (slots == result.num_sampled[:, None])
    emitted = jnp.where(has_failed, rows.fallback_token_ids[:, None], result.token_ids)
    is_kept_bonus = (
        (bonus_token_ids != sampled_token_ids)[:, None] & (slots == counts[:, None]) & (emitted >= 0)
    )
    emitted = jnp.where(is_kept_bonus, bonus_token_ids[:, None], emitted)
    return _on_each_rank(mesh, _flatten, emitted, counts, draft_token_ids), emitted, drafts


def _densify(
    draft_token_ids: jax.Array,  # i32[T]
    counts: jax.Array,  # i32[B]
    target_logits: jax.Array,  # [T, V]
    bonus_logits: jax.Array,  # [B, V]
    num_drafts: int,
) -> tuple[jax.Array, jax.Array]:  # [B, K + 1, V], i32[B, K]
    slots = jnp.arange(num_drafts + 1)
    indices, is_draft = (jnp.cumsum(counts) - counts)[:, None] + slots, slots < counts[:, None]

    def rows_of(request: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        own_indices, own_is_draft, bonus = request
        return jnp.where(
            own_is_draft[:, None], jnp.take(target_logits, own_indices, axis=0, mode="clip"), bonus
        )

    # A TPU holds a gather's whole result in VMEM, so this takes a few requests at a time.
    logits = lax.map(rows_of, (indices, is_draft, bonus_logits), batch_size=math.gcd(len(counts), 4))
    return logits, jnp.where(is_draft, jnp.take(draft_token_ids, indices, mode="clip"), -1)[:, :-1]


def _owners(counts: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:  # each [T]
    """Returns each draft row's request, its place among that request's drafts, and whether it has one."""
    ends, row_ids = jnp.cumsum(counts), jnp.arange(num_rows)
    request = jnp.sum(row_ids[:, None] >= ends[:-1], axis=1)
    return request, row_ids - (ends - counts)[request], row_ids < ends[-1]


def _flatten(emitted: jax.Array, counts: jax.Array, draft_token_ids: jax.Array) -> jax.Array:  # i32[T + B]
    request, offset, is_draft = _owners(counts, len(draft_token_ids))
    bonus = jnp.take_along_axis(emitted, counts[:, None], axis=1, mode="clip")[:, 0]
    return jnp.concatenate([jnp.where(is_draft, emitted[request, offset], -1), bonus])


@functools.partial(jax.jit, static_argnames="mesh")
def _process(mesh: Mesh, *per_rank: Any) -> jax.Array:
    def process(
        meta: TPUSupportedSamplingMetadata,
        target_logits: jax.Array,
        bonus_logits: jax.Array,
        counts: jax.Array,
        drafts: jax.Array,
    ) -> jax.Array:
        request, offset, _ = _owners(counts, len(target_logits))
        request, offset = (
            jnp.concatenate([request, jnp.arange(len(counts))]),
            jnp.concatenate([offset, counts]),
        )
        seen = jnp.where(jnp.arange(drafts.shape[1]) < offset[:, None], drafts[request], -1)
        row_meta = jax.tree.map(lambda table: table[request], meta).advance(seen)
        return sampler.processed_rows(jnp.concatenate([target_logits, bonus_logits]), row_meta)

    return _on_each_rank(mesh, process, *per_rank)
