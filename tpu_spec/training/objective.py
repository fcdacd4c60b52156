"""The head's loss: it matches the target's distribution over several drafts, each from its own last state."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.head import HeadConfig, HeadWeights, first_state, run_head
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import Linear
from tpu_spec.training.mixed_precision import in_mixed_precision
from tpu_spec.training.states import Windows

NUM_DRAFTS = 3
_LOSS_DECAY = 0.5
# Later drafts count only when the first is right, so they train on a share of the windows.
_LATER_DRAFTS_ONE_IN = 4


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
        queries = queries * self.head_dim**-0.5
        shared = jnp.where(
            jnp.tri(length, dtype=bool), jnp.einsum("bqhgd,bthd->bhgqt", queries, first_keys), -jnp.inf
        )
        own = [jnp.einsum("bqhgd,bqhd->bhgq", queries, step_keys)[..., None] for step_keys, _ in later]
        best = jax.lax.stop_gradient(
            jnp.concatenate([shared.max(axis=-1, keepdims=True), *own], axis=-1).max(axis=-1, keepdims=True)
        )
        weights = jnp.exp(shared - best)
        total, mixed = (
            weights.sum(axis=-1, keepdims=True),
            jnp.einsum("bhgqt,bthd->bhgqd", weights, first_values),
        )
        for scores, (_, step_values) in zip(own, later, strict=True):
            weights = jnp.exp(scores - best)
            total, mixed = total + weights, mixed + weights * step_values.transpose(0, 2, 1, 3)[:, :, None]
        return (mixed / total).transpose(0, 3, 1, 2, 4), cache


def unroll(config: HeadConfig, weights: HeadWeights, windows: Windows) -> list[jax.Array]:
    """Returns the LM head's input for each draft, [windows, T - NUM_DRAFTS, H], fed the true tokens."""
    length = windows.token_ids.shape[1] - NUM_DRAFTS
    attention = UnrolledAttention(
        num_kv_heads=config.block.num_kv_heads, head_dim=config.block.head_dim, dtype=jnp.float32
    )
    *aux, last = jnp.unstack(windows.states[:, :length], axis=2)
    caches: list[Any] = [[] for _ in weights.blocks]
    state, outputs = first_state(config, weights, last, aux), []
    for step in range(NUM_DRAFTS):
        if step == 1:
            kept = -(-len(state) // _LATER_DRAFTS_ONE_IN)
            windows, state, caches = jax.tree.map(operator.itemgetter(slice(kept)), (windows, state, caches))
        batch = PagedBatch(windows.positions[:, :length] + step, *[jnp.zeros(0, jnp.int32)] * 3)
        token_ids = windows.token_ids[:, step + 1 : step + 1 + length]
        output, state, caches = run_head(config, weights, attention, caches, token_ids, state, batch)
        outputs.append(output)
    return outputs


def loss_and_agreement(
    config: HeadConfig, weights: HeadWeights, lm_head: Linear, windows: Windows
) -> tuple[jax.Array, jax.Array]:
    """Returns the cross-entropy, and how often each draft in the first window is the target's best."""
    weights, lm_head = in_mixed_precision((weights, lm_head))
    target_logits = lm_head(windows.states[:, :, -1].astype(jnp.float32))
    targets, is_best = (
        jax.nn.softmax(target_logits),
        target_logits == target_logits.max(axis=-1, keepdims=True),
    )
    loss, agreement = jnp.zeros(()), []
    for step, output in enumerate(unroll(config, weights, windows)):
        count, length = output.shape[:2]
        rows = (slice(count), slice(step + 1, step + 1 + length))
        counts = windows.conversation[rows] == windows.conversation[:count, :length]
        logits = lm_head(output)
        entropies = jax.nn.logsumexp(logits, axis=-1) - (targets[rows] * logits).sum(axis=-1)
        loss += _LOSS_DECAY**step * entropies.mean(where=counts)
        agrees = jnp.any(is_best[rows][0] & (logits[0] == logits[0].max(axis=-1, keepdims=True)), axis=-1)
        agreement.append(jnp.mean(agrees, where=counts[0]))
    return loss, jnp.stack(agreement)
