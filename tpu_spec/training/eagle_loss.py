"""An EAGLE-3 head's loss: it matches the target over several drafts, each from its own last state."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import Linear
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights, first_state, run_head
from tpu_spec.training.mixed_precision import in_mixed_precision
from tpu_spec.training.rows import PackedBatch

NUM_DRAFTS = 3
_LOSS_DECAY = 0.5
# Later drafts count only when the first is right, so they train on a share of the rows.
_LATER_DRAFTS_ONE_IN = 4
_QUERIES_AT_ONCE = 256
# A head drafts only answers, but a prompt teaches it the language too.
_PROMPT_WEIGHT = 0.25


class UnrolledAttention(PagedAttention):
    """Lets every row draft at once. Its cache is the list of earlier steps' keys and values.

    As when serving, a row sees the first step of the rows up to itself, and only its own later steps.
    """

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        cache, length = [*cache, (keys, values)], queries.shape[1]
        (first_keys, first_values), *later = cache

        # With the checkpoint, only a few queries' scores exist at once, so memory is linear in the length.
        @jax.checkpoint
        def attend(row: Any) -> jax.Array:
            index, query, own_steps = row
            shared = jnp.einsum("bhgd,bthd->bhgt", query, first_keys)
            shared = jnp.where(jnp.arange(length)[None, None, None] <= index, shared, -jnp.inf)
            own = [jnp.einsum("bhgd,bhd->bhg", query, key)[..., None] for key, _ in own_steps]
            best = jnp.concatenate([shared.max(axis=-1, keepdims=True), *own], axis=-1)
            best = jax.lax.stop_gradient(best.max(axis=-1, keepdims=True))
            weights = jnp.exp(shared - best)
            total = weights.sum(axis=-1, keepdims=True)
            mixed = jnp.einsum("bhgt,bthd->bhgd", weights, first_values)
            for score, (_, value) in zip(own, own_steps, strict=True):
                weight = jnp.exp(score - best)
                total, mixed = total + weight, mixed + weight * value[:, :, None]
            return mixed / total

        by_row = jax.tree.map(lambda x: x.swapaxes(0, 1), (queries * self.head_dim**-0.5, later))
        mixed = jax.lax.map(attend, (jnp.arange(length), *by_row), batch_size=min(_QUERIES_AT_ONCE, length))
        return mixed.swapaxes(0, 1), cache


def unroll(config: HeadConfig, weights: HeadWeights, rows: PackedBatch, states: jax.Array) -> list[jax.Array]:
    """Returns the LM head's input for each draft, [rows, T - NUM_DRAFTS, H], fed the true tokens."""
    length = rows.token_ids.shape[1] - NUM_DRAFTS
    attention = UnrolledAttention(
        num_kv_heads=config.block.num_kv_heads, head_dim=config.block.head_dim, dtype=jnp.float32
    )
    *aux, last = jnp.unstack(states[:, :length], axis=2)
    caches: list[Any] = [[] for _ in weights.blocks]
    state, outputs = first_state(config, weights, last, aux), []
    for step in range(NUM_DRAFTS):
        if step == 1:
            kept = -(-len(state) // _LATER_DRAFTS_ONE_IN)
            rows, state, caches = jax.tree.map(operator.itemgetter(slice(kept)), (rows, state, caches))
        batch = PagedBatch(rows.positions[:, :length] + step, *[jnp.zeros(0, jnp.int32)] * 3)
        token_ids = rows.token_ids[:, step + 1 : step + 1 + length]
        output, state, caches = run_head(config, weights, attention, caches, token_ids, state, batch)
        outputs.append(output)
    return outputs


def loss_and_agreement(
    config: HeadConfig,
    weights: HeadWeights,
    embedding: jax.Array,
    lm_head: Linear,
    rows: PackedBatch,
    states: jax.Array,  # f32[B, T, aux + 1, H]
    keys: jax.Array,  # unused: every token is drafted from
) -> tuple[jax.Array, jax.Array]:
    """Returns the cross-entropy, and how often each draft in the first row is the target's best."""
    weights, lm_head = in_mixed_precision((weights._replace(embedding=embedding), lm_head))
    target_logits = lm_head(states[:, :, -1])
    targets = jax.nn.softmax(target_logits)
    is_best = target_logits == target_logits.max(axis=-1, keepdims=True)
    loss, agreement = jnp.zeros(()), []
    for step, output in enumerate(unroll(config, weights, rows, states)):
        count, length = output.shape[:2]
        ahead = (slice(count), slice(step + 1, step + 1 + length))
        counts = rows.places[ahead] == rows.places[:count, :length] + step + 1
        logits = lm_head(output)
        entropies = jax.nn.logsumexp(logits, axis=-1) - (targets[ahead] * logits).sum(axis=-1)
        shares = counts * jnp.where(rows.is_answer[ahead], 1, _PROMPT_WEIGHT)
        loss += _LOSS_DECAY**step * jnp.average(entropies, weights=shares)
        agrees = jnp.any(is_best[ahead][0] & (logits[0] == logits[0].max(axis=-1, keepdims=True)), axis=-1)
        agreement.append(jnp.mean(agrees, where=counts[0]))
    return loss, jnp.stack(agreement)
