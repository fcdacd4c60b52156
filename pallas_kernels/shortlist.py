"""The path for a small k: one pass keeps each lane's eight best tokens, and the rest works on those."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.params import FLOAT32_TINY
from tpu_spec.noise import GROUP_SIZE, LANES
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import Token, ones_where, row_has, row_max, row_sum
from tpu_spec.pallas_kernels.draw_and_check import Candidates, draw_and_check

# At this k about one row in eight has too many of its best tokens in one lane, and takes the other path.
MAX_TOP_K = 256
_DEPTH = 8
_LOWEST_BFLOAT16 = float(jnp.finfo(jnp.bfloat16).min)
# Batcher's odd-even network sorts eight values, and the bitonic one sorts eight that fall and then rise.
_SORT = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)
_SORT_BITONIC = tuple((i, i + gap) for gap in (4, 2, 1) for i in range(_DEPTH) if not i & gap)

# A logit and the index of its tile. For bfloat16 it is one float32, with the index in its spare low bits.
_Entry = tuple[jax.Array, ...]


def draw(logits_ref: Any, params: DrawParams, is_wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the ids drawn, and the rows whose shortlist is proven to hold their top k."""
    logits, ids = _shortlist(logits_ref)
    tokens = Token(logits, ids.astype(jnp.float32))
    floor = largest_float(
        lambda value: row_sum(ones_where(logits >= value)) >= params.top_k,
        params.top_k,
        num_bits=8 * logits_ref.dtype.itemsize,
    )
    # A lane may have dropped a token as good as its last. An entry that holds an infinity or a zero may
    # have lost its index, as a NaN or as a flushed subnormal.
    size = jnp.abs(logits)
    is_unsound = ~(logits < jnp.inf) | ((logits >= floor) & (size < FLOAT32_TINY))
    is_proven = is_wanted & ~row_has(is_unsound) & (row_max(logits[-1]) < floor)

    candidates = Candidates(params, row_max(logits[0]), floor)
    masses = candidates.masses(logits)
    gumbel = noise.gumbel((params.key_left, params.key_right), ids.astype(jnp.uint32))
    perturbed = jnp.where(candidates.include(logits), candidates.scores(logits) + gumbel, -jnp.inf)

    def count_and_mass_above(logit: jax.Array) -> tuple[jax.Array, jax.Array]:
        return row_sum(ones_where(logits > logit)), row_sum(jnp.where(logits > logit, masses, 0.0))

    def draw_before(refused: Token, _: jax.Array) -> Token:
        return block.winner(jnp.where(block.ranked_before(tokens, refused), perturbed, -jnp.inf), tokens)[1]

    def count_and_mass_before(token: Token, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Ties are counted, not summed, because their order in the list depends on the dtype.
        count, mass = count_and_mass_above(token.logit)
        num_ties = row_sum(ones_where((logits == token.logit) & (tokens.id < token.id)))
        return count + num_ties, mass + num_ties * candidates.masses(token.logit)

    kept_mass = candidates.kept_mass(*count_and_mass_above(floor))
    return draw_and_check(params, is_proven, kept_mass, draw_before, count_and_mass_before), is_proven


def _shortlist(logits_ref: Any) -> tuple[jax.Array, jax.Array]:  # f32 and i32 [8, 8, 128], best first
    is_packed = logits_ref.dtype == jnp.bfloat16

    def insert_span(span: jax.Array, logits: jax.Array, best: list[_Entry]) -> list[_Entry]:
        indices = span * GROUP_SIZE + block.tile_indices(GROUP_SIZE)
        fields: _Entry = (logits, indices)
        if is_packed:
            bits = lax.bitcast_convert_type(jnp.maximum(logits, _LOWEST_BFLOAT16), jnp.int32)
            fields = (lax.bitcast_convert_type(bits | indices, jnp.float32),)
        # Four lists of eight are sorted side by side, then merged pairwise down to one.
        lists = _apply_network(_SORT, list(zip(*(jnp.split(field, _DEPTH) for field in fields), strict=True)))
        while half := len(lists[0][0]) // 2:
            lists = _merge(
                [tuple(field[:half] for field in entry) for entry in lists],
                [tuple(field[half:] for field in entry) for entry in lists],
            )
        return _merge(best, lists)

    nothing = block.filled(_LOWEST_BFLOAT16 if is_packed else -jnp.inf)[None]
    empty: _Entry = (nothing,) if is_packed else (nothing, block.tile_indices(1))
    best = block.fold_spans(logits_ref, insert_span, [empty] * _DEPTH)
    fields = [jnp.concatenate(field) for field in zip(*best, strict=True)]
    if is_packed:
        bits = lax.bitcast_convert_type(fields[0], jnp.int32)
        # +inf with an index is a NaN, and must stay one when the index is taken off.
        logits = jnp.where(
            jnp.isnan(fields[0]), jnp.nan, lax.bitcast_convert_type(bits & -0x10000, jnp.float32)
        )
        fields = [logits, bits & 0xFFFF]
    return fields[0], fields[1] * LANES + block.lanes()


def _order(a: _Entry, b: _Entry) -> tuple[_Entry, _Entry]:
    """Returns the better entry, then the other. A NaN spreads to both."""
    better, worse = [jnp.maximum(a[0], b[0])], [jnp.minimum(a[0], b[0])]
    for index_a, index_b in zip(a[1:], b[1:], strict=True):
        is_a_better = a[0] >= b[0]
        better.append(jnp.where(is_a_better, index_a, index_b))
        worse.append(jnp.where(is_a_better, index_b, index_a))
    return tuple(better), tuple(worse)


def _apply_network(network: tuple[tuple[int, int], ...], entries: list[_Entry]) -> list[_Entry]:
    entries = list(entries)
    for i, j in network:
        entries[i], entries[j] = _order(entries[i], entries[j])
    return entries


def _merge(a: list[_Entry], b: list[_Entry]) -> list[_Entry]:
    """Returns the best eight of two sorted lists, sorted."""
    return _apply_network(_SORT_BITONIC, [_order(x, y)[0] for x, y in zip(a, reversed(b), strict=True)])
