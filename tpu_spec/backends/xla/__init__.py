"""The back end in plain XLA, for any device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends import chunks, rows
from tpu_spec.backends.batch import Batch, Drawn
from tpu_spec.backends.interface import Answer, Backend, Stages
from tpu_spec.backends.xla import adjust, sharded, whole_rows
from tpu_spec.backends.xla.draw import draw
from tpu_spec.call import Call, Options
from tpu_spec.results import Logprobs

# The most copies of a row, in float32, that the compilers keep alive at once. The tests check the bound.
_LIVE_COPIES = 8


def _run(call: Call, options: Options) -> Answer:
    batch = rows.describe(call, options)
    if options.keeps_logits:
        batch = batch.adjusted(_adjust(batch, options))
    return rows.answer(_draw(batch, options), batch, call, options)


def _draw(batch: Batch, options: Options) -> Drawn:
    def with_every_rule() -> Drawn:
        return _in_chunks(whole_rows.draw_rows, batch, options)

    def with_filters_only() -> Drawn:
        token_ids = draw(batch.by_row().logits, batch.rows.params, options.vocab_size)
        return Drawn(token_ids, Logprobs.empty(token_ids.shape, options.max_logprobs), 0 * token_ids, None)

    if batch.draft_logits is not None or options.keeps_logits:
        return with_every_rule()
    needs_more = adjust.is_needed(batch) | jnp.any(batch.rows.settings.num_logprobs >= 0)
    return lax.cond(needs_more, with_every_rule, with_filters_only)


def _adjust(batch: Batch, options: Options) -> jax.Array:
    return adjust.adjust(whole_rows.floats_of(batch.logits, batch, options), batch)[0]


def _summarise(batch: Batch, options: Options) -> jax.Array:
    return _in_chunks(sharded.summarise, batch, options, axis=1)


def _in_chunks(
    process: Callable[[Batch, Options], Any], batch: Batch, options: Options, axis: int = 0
) -> Any:
    table_words = sum(table.shape[1] for table in batch.tables or ())
    group_bytes = 4 * batch.num_positions * (_LIVE_COPIES * batch.logits.shape[-1] + 4 * table_words)
    size = max(options.max_chunk_bytes // group_bytes, 1)
    return chunks.map_chunks(lambda *part: process(batch.slice(*part), options), len(batch), size, axis)


BACKEND = Backend(
    name="xla",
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
    run=_run,
    stages=Stages(_draw, _summarise, sharded.select, _adjust),
)
