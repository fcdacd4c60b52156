"""The back end for a TPU. It hands the kernels their logits by position, and copies as little as it can."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends import chunks, rows
from tpu_spec.backends.batch import Batch, Cutoff, Drawn, words_from
from tpu_spec.backends.interface import Answer, Backend, Stages
from tpu_spec.call import Call, Options
from tpu_spec.metadata.layout import Tables
from tpu_spec.pallas_kernels import launch
from tpu_spec.pallas_kernels.launch import Operands
from tpu_spec.pallas_kernels.requests import Plan, Work
from tpu_spec.pallas_kernels.selection import Results
from tpu_spec.pallas_kernels.tiles import ROWS
from tpu_spec.results import Logprobs
from tpu_spec.tpu_layout import is_stored_by_request

# XLA keeps a copy of this size in VMEM, so that the logits still cross from HBM only once.
_MAX_COPY_BYTES = 40 << 20


@functools.cache
def backend(interpret: Any) -> Backend:
    """`interpret` is that of `pallas_call`."""

    def run(call: Call, options: Options) -> Answer:
        batch = rows.describe(call, options)
        if options.keeps_logits:
            batch = batch.adjusted(adjust(batch, options))
        return rows.answer(draw(batch, options), batch, call, options)

    def draw(batch: Batch, options: Options) -> Drawn:
        return _drawn(_in_pieces(launch.draw, batch, options, interpret), batch, options)

    def summarise(batch: Batch, options: Options) -> jax.Array:
        return _in_pieces(launch.summarise, batch, options, interpret, axis=1)

    def select(summaries: jax.Array, batch: Batch, options: Options) -> Drawn:
        own = batch if len(batch) % ROWS == 0 or options.has_draft_logits else batch.by_row()
        operands, plan = _operands(own.replace(shard=None), options), _plan(batch, options)
        return _drawn(launch.select(summaries, operands, own.num_positions, plan, interpret), batch, options)

    def adjust(batch: Batch, options: Options) -> jax.Array:
        return _in_pieces(launch.adjust, batch, options, interpret)

    return Backend(
        name="pallas",
        parameters=frozenset(
            {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs"}
            | {"repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"}
            | {
                "allowed_token_ids",
                "bad_words_token_ids",
                "min_tokens",
                "max_tokens",
                "stop_token_ids",
                "ignore_eos",
            }
        ),
        run=run,
        stages=Stages(draw, summarise, select, adjust),
        why_not=_why_not,
    )


def _why_not(call: Call, options: Options) -> str | None:
    dtypes = [array.dtype for array in (call.logits, call.draft_logits) if array is not None]
    if launch.fits_vmem(options.vocab_size, dtypes + [jnp.float32] * options.keeps_logits):
        return None
    return f"eight rows of {options.vocab_size:,} {' and '.join(map(str, dtypes))} logits do not fit the chip's VMEM"


def _plan(batch: Batch, options: Options) -> Plan:
    return Plan(
        num_columns=batch.shard.width if batch.shard else options.vocab_size,
        num_bits=16 if batch.dtype == jnp.bfloat16 else 32,
        max_logprobs=options.max_logprobs,
        max_distinct_outputs=batch.tables.output_ids.shape[1] if batch.tables else 0,
        has_processed_logprobs=options.logprobs_mode == "processed",
        gives_cutoff=options.keeps_logits,
        is_block=options.method == "block",
    )


def _in_pieces(
    kernel: Callable[..., Any], batch: Batch, options: Options, interpret: Any, axis: int = 0
) -> Any:
    """What a kernel cannot read in place is copied, for as many groups at a time as the budget allows."""
    # Whole tiles of positions flatten for free, and fewer requests than a tile are worth the copy.
    if len(batch) < ROWS or batch.num_positions % ROWS == 0:
        batch = batch.by_row()
    logits = [array for array in (batch.logits, batch.draft_logits) if array is not None]
    copied = [array for array in logits if not _is_read_in_place(array, batch)]
    copied += [] if batch.grammar_bitmask is None else [batch.grammar_bitmask]
    group_bytes = batch.num_positions * sum(array.shape[-1] * array.dtype.itemsize for array in copied)
    if batch.first_request is None:
        group_bytes += sum(4 * table.shape[1] for table in batch.tables or ())
    num_tiles = max(min(options.max_chunk_bytes // 4, _MAX_COPY_BYTES) // max(ROWS * group_bytes, 1), 1)
    size = ROWS << (num_tiles.bit_length() - 1)  # a power of two, so that it divides a bucket
    plan = _plan(batch, options)
    if size >= len(batch):
        return kernel(_operands(batch.slice(0, len(batch)), options), plan, interpret)

    def run_piece(first: jax.Array, size: int) -> Any:
        def read(whole: jax.Array | None, piece: jax.Array | None) -> jax.Array | None:
            if whole is None or (_is_read_in_place(whole, batch) and len(batch) % ROWS == 0):
                return whole
            if whole.ndim == 3 and is_stored_by_request(whole) and whole.dtype != jnp.float16:
                return launch.slice_by_dma(whole, first, size, interpret)
            return piece

        piece = batch.slice(first, size)
        piece = piece.replace(
            logits=read(batch.logits, piece.logits), draft_logits=read(batch.draft_logits, piece.draft_logits)
        )
        return kernel(_operands(piece, options)._replace(first_group=first), plan, interpret)

    return chunks.map_chunks(run_piece, len(batch), size, axis)


def _is_read_in_place(logits: jax.Array, batch: Batch) -> bool:
    if logits.dtype == jnp.float16:
        return False
    if logits.ndim == 2:
        return batch.first_rows is None
    return not is_stored_by_request(logits) and len(logits) % ROWS == 0


def _operands(batch: Batch, options: Options) -> Operands:
    described, shard, grammar = batch.rows, batch.shard, batch.grammar_bitmask
    num_words = launch.padded_width(shard.width if shard else options.vocab_size) // 32
    first_id = None if shard is None else jnp.full_like(described.offset, shard.first_id)
    work = Work(
        described.params,
        described.is_wanted.astype(jnp.int32),
        described.offset,
        tuple(described.drafts.T),
        has_grammar=None
        if grammar is None
        else jnp.any(grammar != -1, axis=-1).reshape(-1).astype(jnp.int32),
        first_id=first_id,
        num_tokens=options.vocab_size - first_id
        if first_id is not None and shard and shard.has_padding
        else None,
    )

    def by_position(array: jax.Array) -> jax.Array:
        return array[None] if array.ndim == 2 else array.swapaxes(0, 1)

    tables, first_request = _tables(batch, num_words)
    return Operands(
        work,
        described.packed,
        tables,
        [by_position(array) for array in (batch.logits, batch.draft_logits) if array is not None],
        None if grammar is None else by_position(words_from(grammar, shard, num_words)),
        first_request=first_request,
    )


def _tables(batch: Batch, num_words: int) -> tuple[Tables | None, Any]:
    """Returns tables with a row for each group, and the first group's. They are built only if a row reads them."""
    tables, settings = batch.tables, batch.rows.settings
    if tables is None:
        return None, 0

    def if_used(is_used: jax.Array, build: Callable[[], Any]) -> Any:
        shapes = jax.eval_shape(build)
        return lax.cond(
            is_used.any(), build, lambda: jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), shapes)
        )

    has_bitmask = settings.has_allowed_ids | settings.has_penalties | (batch.grammar_bitmask is not None)
    if batch.first_request is None:
        requests, whole = batch.rows.request[:: batch.num_positions], tables
        is_used = has_bitmask | settings.num_biases | settings.num_bad_word_tokens
        tables = if_used(is_used, lambda: jax.tree.map(lambda x: x[requests], whole))
    if batch.shard is not None:
        bitmasks = tables.disallowed, tables.in_prompt
        disallowed, in_prompt = if_used(
            has_bitmask, lambda: [words_from(x, batch.shard, num_words) for x in bitmasks]
        )
        tables = tables._replace(disallowed=disallowed, in_prompt=in_prompt)
    return tables, 0 if batch.first_request is None else batch.first_request


def _drawn(results: Results, batch: Batch, options: Options) -> Drawn:
    token_ids, logprob, rank = results.token_id.astype(jnp.int32), results.logprob, results.rank
    if options.method == "block" and options.has_draft_logits:
        offset = batch.rows.offset
        last_to_pass = jnp.where(results.passes > 0, offset, 0).reshape(len(batch), -1).max(axis=1)
        stands = offset < jnp.repeat(last_to_pass, batch.num_positions)
        token_ids = jnp.where(stands, batch.rows.own_draft, token_ids)
        logprob, rank = (
            jnp.where(stands, results.draft_logprob, logprob),
            jnp.where(stands, results.draft_rank, rank),
        )
    top_ids, top_logprobs = (
        x[:, : options.max_logprobs] for x in (results.top_token_ids, results.top_logprobs)
    )
    logprobs = Logprobs(logprob, rank.astype(jnp.int32), top_ids.astype(jnp.int32), top_logprobs)
    cutoff = Cutoff(results.best_logit, results.cutoff_logit, results.cutoff_id.astype(jnp.int32))
    return Drawn(
        token_ids, logprobs, results.is_fallback.astype(jnp.int32), cutoff if options.keeps_logits else None
    )
