"""`sample`."""

import functools

import jax
import jax.numpy as jnp

from tpu_spec import arguments, noise
from tpu_spec.jax_settings import in_32_bits
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.results import SampleOutput
from tpu_spec.sampling.described_rows import Options, Rows
from tpu_spec.sampling.rows import key_words
from tpu_spec.sampling.sharded.placement import Placement, VocabAxis, all_rows, run_placed
from tpu_spec.sampling.sharded.rows import draw_rows
from tpu_spec.sampling.whole_call import or_whole_call


def sample(
    logits: jax.Array,  # f32, bf16 or f16 [B, >=V]
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,  # i32[B]
    *,
    grammar_bitmask: jax.Array | None = None,  # i32[B, V / 32]
    stream: int | jax.Array = 0,
    logprobs_mode: str = "raw",
    implementation: str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    vocab_axis: VocabAxis = None,
) -> SampleOutput:
    """Draws one token per row. It works bare and inside `jax.jit`.

    Args:
        logits: one row per padded request. Padding rows are greedy.
        meta: the requests. Call `meta.advance(out.token_ids)` before the next step.
        positions: the index in its sequence of each token being drawn. It only keys the noise.
        grammar_bitmask: token t is allowed if bit t % 32 of word t // 32 is set.
        stream: selects independent noise; one int, or one per row.
        logprobs_mode: "raw" for the model's own distribution, "processed" for the one drawn from.
        implementation: "pallas", "triton", "xla", "reference", or None for the device's fastest.
        mesh: for sharded logits, which by default stay where they are. The results are replicated.
        vocab_axis: the axis or axes of `mesh` that split the vocabulary. The others split the batch.
    """
    num_rows = arguments.check_meta(meta)
    vocab_size = arguments.check_logits("logits", logits, (num_rows,), meta.vocab_size)
    arguments.check_logprobs_mode(logprobs_mode)
    return _sample(
        logits,
        meta,
        arguments.integers("positions", positions, (num_rows,)),
        arguments.check_grammar_bitmask(grammar_bitmask, (num_rows,), vocab_size),
        arguments.one_or_per_row("stream", stream, num_rows),
        Options(vocab_size=vocab_size, logprobs_mode=logprobs_mode, implementation=implementation),
        Placement.of(mesh, vocab_axis, (logits, positions, meta), num_rows, implementation),
    )


@functools.partial(jax.jit, static_argnames=("options", "placement"))
@in_32_bits
def _sample(
    logits: jax.Array,
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,
    grammar_bitmask: jax.Array | None,
    stream: jax.Array,
    options: Options,
    placement: Placement | None,
) -> SampleOutput:
    in_jax = functools.partial(_sample_part, options=options, placement=placement)
    on_one_chip = or_whole_call(in_jax, options, placement)
    per_row = {"meta": meta, "positions": positions, "grammar_bitmask": grammar_bitmask, "stream": stream}
    return run_placed(placement, on_one_chip, {"logits": logits}, per_row, {})


def _sample_part(
    logits: jax.Array,
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,
    grammar_bitmask: jax.Array | None,
    stream: jax.Array,
    options: Options,
    placement: Placement | None,
) -> SampleOutput:
    num_rows, settings = len(logits), settings_of(meta)
    params = DrawParams.of(
        settings, noise.row_key(*key_words(settings, stream, positions)), options.vocab_size
    )
    results, logprobs = draw_rows(
        placement,
        logits,
        Rows(request=jnp.arange(num_rows), offset=jnp.zeros(num_rows, jnp.int32), params=params),
        jnp.arange(num_rows + 1),
        meta,
        jnp.zeros((num_rows, 0), jnp.int32),
        grammar_bitmask,
        options,
    )
    return all_rows(placement, SampleOutput(jnp.maximum(results, -1), jnp.maximum(-results, 0), logprobs))
