"""A DSpark drafter's loss, as in DeepSpec: blocks at random anchors match the target's distribution."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tpu_spec.models.attention import PartialSoftmax
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.linear import Linear
from tpu_spec.proposers.block import model
from tpu_spec.proposers.block.model import DFlashConfig, DFlashWeights
from tpu_spec.training.mixed_precision import in_mixed_precision
from tpu_spec.training.rows import PackedBatch

_TOKENS_PER_ANCHOR, _MAX_ANCHORS = 4, 512  # in a row
_LOSS_DECAY = 4.0  # draft d weighs exp(-d / this)
_CROSS_ENTROPY_SHARE = 0.1  # the rest is the L1 distance


class DSparkWeights(NamedTuple):
    """What trains. The optimizer orthogonalises the updates of matrices, so tables are kept flat."""

    fc: Linear
    context_norm: jax.Array
    blocks: tuple[Any, ...]
    final_norm: jax.Array
    markov_in: jax.Array  # [V x rank]
    markov_out: Linear
    confidence: jax.Array  # [H + rank]
    confidence_bias: jax.Array  # [1]

    def for_serving(self, config: DFlashConfig, embedding: jax.Array, lm_head: Linear) -> DFlashWeights:
        num_queries = config.block.num_heads * config.block.head_dim
        return DFlashWeights(
            embedding=embedding,
            fc=self.fc,
            context_norm=self.context_norm,
            blocks=self.blocks,
            context_kv=tuple(Linear(block.qkv.weight[:, num_queries:]) for block in self.blocks),
            final_norm=self.final_norm,
            lm_head=lm_head,
            markov_in=self.markov_in.reshape(config.block.vocab_size, -1),
            markov_out=self.markov_out,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AnchoredAttention(ContextAttention):
    """Runs many blocks over one row's context.

    Its cache is the rows' keys and values, [B, T, KV heads, D] each, and what each block sees, bool[B, A, T].
    """

    def read_context(  # type: ignore[override]  # it is never causal
        self, rows: jax.Array, cache: Any, block_tables: jax.Array, first_keys: jax.Array, lengths: jax.Array
    ) -> PartialSoftmax:
        keys, values, is_visible = cache
        (num_rows, num_anchors, _), (_, num_heads, per_block, _) = is_visible.shape, rows.shape
        joined = rows.reshape(num_rows, num_anchors, num_heads, per_block, -1).swapaxes(1, 2)
        joined = joined.reshape(num_rows, num_heads, num_anchors * per_block, -1)
        # Without the checkpoint, every layer's scores would be kept for the backward pass.
        softmax = jax.checkpoint(PartialSoftmax.extended)(
            PartialSoftmax.empty(joined), joined, keys, values, jnp.repeat(is_visible, per_block, axis=1)
        )

        def by_block(x: jax.Array) -> jax.Array:
            x = x.reshape(num_rows, num_heads, num_anchors, per_block, -1)
            return x.swapaxes(1, 2).reshape(*rows.shape[:3], -1)

        return jax.tree.map(by_block, softmax)


def run_anchors(
    config: DFlashConfig,
    weights: DFlashWeights,
    rows: PackedBatch,
    states: jax.Array,  # [B, T, aux + 1, H]
    anchors: jax.Array,  # i32[B, A]: indices into each row
) -> jax.Array:  # [B, A, drafts, H]: the LM head's input
    *aux, last = jnp.unstack(states, axis=2)
    context = model.context_states(config, weights, last, aux)
    token_ids, places = (jnp.take_along_axis(x, anchors, axis=1) for x in (rows.token_ids, rows.places))
    distances = anchors[:, :, None] - jnp.arange(states.shape[1])[None, None]
    is_visible = (distances > 0) & (distances <= places[:, :, None])
    caches = [
        (
            *model.context_keys_and_values(config, projection, block.key_norm, context, rows.places),
            is_visible,
        )
        for projection, block in zip(weights.context_kv, weights.blocks, strict=True)
    ]
    shape = config.block
    attention = _AnchoredAttention(
        num_kv_heads=shape.num_kv_heads, head_dim=shape.head_dim, dtype=jnp.float32
    )
    no_tables = jnp.zeros(0, jnp.int32)
    hidden = model.run_slots(config, weights, attention, caches, token_ids.ravel(), places.ravel(), no_tables)
    return hidden.reshape(*anchors.shape, *hidden.shape[1:])


def loss_and_agreement(
    config: DFlashConfig,
    trained: DSparkWeights,
    embedding: jax.Array,
    lm_head: Linear,
    rows: PackedBatch,
    states: jax.Array,  # f32[B, T, aux + 1, H]
    keys: jax.Array,  # one for each row
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss, and how often each draft is the target's best, given the true tokens before it."""
    weights = in_mixed_precision(trained.for_serving(config, embedding, lm_head))
    width, slots = states.shape[1], jnp.arange(config.max_drafts)[None, None]
    order = jax.vmap(lambda key: jax.random.uniform(key, (width,)))(keys) + rows.is_answer
    _, anchors = jax.lax.top_k(order, min(width // _TOKENS_PER_ANCHOR, _MAX_ANCHORS))

    def at_slots(values: jax.Array) -> jax.Array:  # [B, T, ...] -> [B, A, drafts, ...]
        return jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(
            values, anchors[:, :, None] + slots
        )

    places, previous = at_slots(rows.places), at_slots(rows.token_ids)
    counts = (places == places[:, :, :1] + slots) & at_slots(rows.is_answer)[:, :, :1]
    hidden = run_anchors(config, weights, rows, states, anchors)
    logits = model.add_markov_bias(weights, model.slot_logits(config, weights, hidden), previous)
    targets = at_slots(jax.nn.softmax(weights.lm_head(states[:, :, -1])))
    log_drafts = jax.nn.log_softmax(logits)
    distance = abs(targets - jnp.exp(log_drafts)).sum(axis=-1)
    features = jnp.concatenate([hidden, weights.markov_in[previous]], axis=-1)
    confidence = jnp.dot(features, trained.confidence) + trained.confidence_bias[0]
    losses = (
        _CROSS_ENTROPY_SHARE * -(targets * log_drafts).sum(axis=-1)
        + (1 - _CROSS_ENTROPY_SHARE) * distance
        + optax.sigmoid_binary_cross_entropy(confidence, jax.lax.stop_gradient(1 - distance / 2))
    )
    agrees = counts & (logits.argmax(axis=-1) == targets.argmax(axis=-1))
    loss = jnp.mean(jnp.where(counts, losses, 0) * jnp.exp(-slots / _LOSS_DECAY))
    return loss, agrees.sum(axis=(0, 1)) / jnp.maximum(counts.sum(axis=(0, 1)), 1)
