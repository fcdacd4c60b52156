"""The back end for a TPU. XLA draws only what the kernel has no room for: huge rows, or huge results."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.call import Options
from tpu_spec.core.noise import LANES
from tpu_spec.core.results import Logprobs
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.pallas_kernels import vmem
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists
from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.pallas_kernels.draw import draw
from tpu_spec.pallas_kernels.kernel import Results, Variant, Work
from tpu_spec.sampler.backends import chunks, masks, xla
from tpu_spec.sampler.backends.batch import Batch, Drawn
from tpu_spec.sampler.backends.interface import Backend
from tpu_spec.sampler.backends.pallas_pieces import Piece, lists_of, map_pieces
from tpu_spec.sampler.backends.xla import whole_rows
from tpu_spec.sampler.backends.xla.rejection_sampling import is_before_last_to_pass


def _draw_rows(batch: Batch, options: Options, *, interpret: bool) -> Drawn:
    lists = lists_of(batch)
    variant = Variant(
        options=options,
        history_capacity=lists.output_ids.shape[1],
        mask_capacity=batch.mask_capacity,
        is_block=batch.draft_logits is not None and options.method == "block",
    )
    dtypes = [array.dtype for array in (batch.logits, batch.draft_logits) if array is not None]
    if vmem.plan(dtypes, lists, variant, is_interpreted=interpret) is None:
        return xla.draw_rows(batch, options)._replace(is_fallback=batch.rows.is_wanted.astype(jnp.int32))
    drawn = map_pieces(lambda piece: _launch(piece, variant, interpret), batch, options, interpret)
    if batch.meta.capacities.max_logprobs <= LANES or options.is_draft:
        return drawn
    # Small chunks suit the few rows that fall back, and compile several times faster.
    multiple = batch.rows_per_request
    size = min(batch.rows_per_chunk(options), max(ROWS // multiple, 1) * multiple)
    draw_chunk = functools.partial(whole_rows.draw_chunk, batch, options)
    finished = chunks.map_chunks(draw_chunk, drawn, drawn.is_fallback != 0, size, multiple)
    return finished._replace(is_fallback=drawn.is_fallback)


def _launch(piece: Piece, variant: Variant, interpret: bool) -> Drawn:
    """The results mean nothing in a fallback row."""
    batch, rows = piece.batch, piece.batch.rows
    num_drafts, num_positions = batch.drafts.shape[1], len(piece.logits)
    row_meta, drafts = batch.for_each_row((batch.meta, batch.drafts))
    settings = settings_of(row_meta)
    is_fallback = rows.is_wanted & (settings.num_logprobs > LANES)
    adjustments = Adjustments(*(getattr(settings, name) for name in Adjustments._fields))
    is_earlier = (jnp.arange(num_drafts) < rows.offset[:, None]) & (settings.has_penalties != 0)[:, None]
    lists = lists_of(batch)
    if batch.is_ragged or num_positions <= num_drafts:
        needs_lists = adjustments.are_on() | (settings.has_logprob_token_ids != 0)
        lists = _lists_of_rows(lists, batch, needs_lists.any())
    bans = masks.Masks(batch.meta, batch.grammar_bitmask, batch, num_positions)
    num_words, vocab_size = variant.width // 32, variant.options.vocab_size
    draft = jnp.where(rows.draft < vocab_size, rows.draft, -1)

    def run_kernel(has_soft_bans: jax.Array) -> tuple[Results, dict[str, jax.Array]]:
        is_masked = bans.has_hard_bans | has_soft_bans
        banned = lax.cond(
            is_masked.any(),
            lambda: bans.with_soft_bans(bans.hard_bans(num_words), has_soft_bans),
            lambda: lax.empty(bans.shape(num_words), jnp.int32),
        )
        work = Work(
            params=rows.params,
            is_wanted=(rows.is_wanted & ~is_fallback).astype(jnp.int32),
            is_masked=is_masked.astype(jnp.int32),
            num_logprobs=settings.num_logprobs,
            has_logprob_token_ids=settings.has_logprob_token_ids,
            adjustments=adjustments,
            earlier_drafts=tuple(jnp.where(is_earlier, drafts, -1).T),
            draft=None if piece.draft_logits is None else draft,
        )
        arrays = piece.logits, work, lists, banned, piece.draft_logits, piece.first_request
        return draw(*arrays, variant=variant, interpret=interpret)

    results, wide = _until_a_token_is_left(run_kernel, bans.has_soft_bans)
    token_ids, logprobs = results.token_ids, results.logprobs
    sampled, rank = logprobs.sampled[0], logprobs.rank[0]
    if variant.is_block:
        is_accepted = is_before_last_to_pass(results.passes, rows, num_drafts + 1)
        of_draft = rows.draft, logprobs.sampled[1], logprobs.rank[1]
        token_ids, sampled, rank = jax.tree.map(
            functools.partial(jnp.where, is_accepted), of_draft, (token_ids, sampled, rank)
        )
    to_capacity = ((0, 0, 0), (0, batch.meta.capacities.max_logprobs - LANES, 0))  # cuts or pads
    top_ids = lax.pad(logprobs.top_token_ids, jnp.int32(-1), to_capacity)
    top = lax.pad(logprobs.top_logprobs, jnp.float32(-jnp.inf), to_capacity)
    return Drawn(
        token_ids,
        Logprobs(sampled, rank, top_ids, top),
        is_fallback.astype(jnp.int32),
        jax.tree.map(lambda x: x[:, :vocab_size], wide.get("kept_logits")),
        jax.tree.map(lambda x: x[:, : variant.mask_capacity].astype(jnp.int32), wide.get("sampling_mask")),
    )


def _until_a_token_is_left(run_kernel: Any, has_soft_bans: jax.Array) -> Any:  # bool[R]
    """Soft bans give way where they would leave no token, which only the kernel can find out."""

    def attempt(state: tuple[Any, jax.Array, Any]) -> tuple[Any, jax.Array, Any]:
        outputs = run_kernel(state[1])
        gives_way = state[1] & (outputs[0].token_ids == -Status.NO_TOKEN_LEFT)
        return gives_way.any(), state[1] & ~gives_way, outputs

    nothing = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), jax.eval_shape(run_kernel, has_soft_bans))
    return lax.while_loop(lambda state: state[0], attempt, (True, has_soft_bans, nothing))[2]


def _lists_of_rows(lists: Lists, batch: Batch, is_needed: jax.Array) -> Lists:
    """Gives each row its request's lists."""
    return lax.cond(
        is_needed,
        lambda: batch.for_each_row(lists),
        lambda: Lists(*(lax.empty((len(batch), x.shape[1]), x.dtype) for x in lists)),
    )


COMPILED = Backend.of_rows("pallas", functools.partial(_draw_rows, interpret=False))
INTERPRETED = Backend.of_rows("pallas", functools.partial(_draw_rows, interpret=True))
