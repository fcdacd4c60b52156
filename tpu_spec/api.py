"""The sampler's calls."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.backends import choice
from tpu_spec.call import Call, Options
from tpu_spec.jax_settings import in_32_bits
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, with_settings
from tpu_spec.sampling import adjust, kept_set
from tpu_spec.sampling.processed_logits import processed_logits
from tpu_spec.sampling.rows import key_words
from tpu_spec.sampling.sample import sample
from tpu_spec.sampling.sharded.placement import VocabAxis
from tpu_spec.verification.verify import verify

__all__ = ["draw_draft", "processed_logits", "sample", "verify"]


def draw_draft(
    logits: jax.Array,  # [B, V], in target ids
    meta: TPUSupportedSamplingMetadata,  # advanced by the earlier drafts
    positions: jax.Array,  # i32[B]: this draft's index in its sequence
    stream: jax.Array,  # i32[B]
    *,
    keeps_logits: bool = False,
    implementation: str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    vocab_axis: VocabAxis = None,
) -> tuple[jax.Array, jax.Array | None]:  # i32[B], -1 where the row failed; f32[B, V]
    """Draws `sample`'s tokens, with no logprobs. `keeps_logits` also gives `verify` its `draft_logits`."""

    @in_32_bits
    def draw(
        logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array, stream: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        backend = choice.whole_call(implementation, logits.dtype, logits.shape[1])
        if backend is None:
            return by_rows(logits, meta, positions, stream)

        def whole(
            logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array, stream: jax.Array
        ) -> tuple[jax.Array, jax.Array | None]:
            meta = with_settings(meta, num_logprobs=jnp.full(len(logits), -1, jnp.int32))
            options = Options(vocab_size=logits.shape[1], keeps_logits=keeps_logits)
            output, kept = backend(Call(logits, meta, positions, stream=stream), options)
            return output.token_ids, kept

        if implementation is not None:
            return whole(logits, meta, positions, stream)
        return lax.platform_dependent(logits, meta, positions, stream, cuda=whole, default=by_rows)

    def by_rows(
        logits: jax.Array, meta: TPUSupportedSamplingMetadata, positions: jax.Array, stream: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        vocab_size, settings = logits.shape[1], settings_of(meta)
        params = DrawParams.of(settings, noise.row_key(*key_words(settings, stream, positions)), vocab_size)
        logits = lax.cond(
            adjust.needs_adjusting(settings, None),
            lambda x: adjust.adjust_logits(x, meta, None),
            lambda x: x,
            logits.astype(jnp.float32),
        )
        if keeps_logits:
            # Filter first and draw without filters, so that the stored logits are the very ones drawn from.
            logits = jnp.where(kept_set.kept_scores(logits, params) > -jnp.inf, logits, -jnp.inf)
            params = params.unfiltered()._replace(scale=params.scale)
        token_ids = choice.resolve(implementation)(logits, params, vocab_size)
        return jnp.maximum(token_ids, -1), logits if keeps_logits else None

    if mesh is not None:  # the compiler cannot place a kernel on a mesh by itself
        whole = jax.sharding.PartitionSpec()
        return jax.shard_map(draw, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(
            logits, meta, positions, stream
        )
    return draw(logits, meta, positions, stream)
