"""Fits a head to recorded states, and picks up from its last checkpoint."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm

from tpu_spec.models.head import HeadConfig, HeadWeights
from tpu_spec.models.layers import Linear
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.training.files import write_atomically
from tpu_spec.training.new_head import initial_weights
from tpu_spec.training.objective import NUM_DRAFTS, loss_and_agreement
from tpu_spec.training.states import WINDOW, Windows, cut_windows

_WINDOWS_PER_STEP = 8
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_STATE_NOISE = 0.1
STEPS_PER_CHECKPOINT = 50


def fit_head(
    config: HeadConfig,
    target: LlamaWeights,
    lm_head: Linear,  # the target's, cut to the draft vocabulary
    conversations: Sequence[Sequence[int]],
    states: Sequence[np.ndarray],
    *,
    num_steps: int,
    seed: int,
    checkpoint: Path,
) -> HeadWeights:
    # The target's states differ in size by orders of magnitude. The head trains on them scaled to about 1,
    # and `fc` absorbs the scales afterwards. A first token's state is an outlier, and is left out.
    sample = np.concatenate([rows[1:, :-1] for rows in states[:32]]).astype(np.float32)
    scales = 1 / np.maximum(np.sqrt(np.mean(sample**2, axis=0)), 1e-6)
    weights = initial_weights(config, target, jax.random.key(seed))
    warm_up, cool_down = num_steps // 20 + 1, num_steps // 2 + 1

    def schedule(step: Any) -> jax.Array:
        return _LEARNING_RATE * jnp.clip(
            jnp.minimum((step + 1) / warm_up, (num_steps - step) / cool_down), max=1
        )

    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(schedule, weight_decay=_WEIGHT_DECAY, consistent_rms=0.2, ns_steps=4),
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(
        state: Any, embedding: jax.Array, lm_head: Linear, windows: Windows
    ) -> tuple[Any, jax.Array]:
        step, weights, optimizer_state = state
        aux, final = jnp.split(windows.states.astype(jnp.float32), [len(scales)], axis=2)
        noise = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), step), aux.shape, minval=-1)
        windows = windows._replace(
            states=jnp.concatenate([aux * scales + _STATE_NOISE * noise, final], axis=2)
        )
        gradients, agreement = jax.grad(
            lambda trained: loss_and_agreement(
                config, trained._replace(embedding=embedding), lm_head, windows
            ),
            has_aux=True,
        )(weights)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
        return (step + 1, optax.apply_updates(weights, updates), optimizer_state), agreement

    state = _restore(checkpoint, (jnp.int32(0), weights, optimizer.init(weights)))
    num_tokens, done = sum(map(len, conversations)), int(state[0])
    with tqdm.tqdm(range(done, num_steps), "Training", total=num_steps, initial=done, smoothing=0) as steps:
        for step in steps:
            epoch, start = divmod(step * _WINDOWS_PER_STEP * WINDOW, num_tokens)
            order = np.random.default_rng([seed, epoch]).permutation(len(conversations))
            starts = start + WINDOW * np.arange(_WINDOWS_PER_STEP)
            windows = cut_windows(conversations, states, order, starts, WINDOW + NUM_DRAFTS)
            state, agreement = train_step(state, target.embedding, lm_head, windows)
            steps.set_postfix_str(
                f"drafts agree {' '.join(f'{x:.0%}' for x in agreement.tolist())}", refresh=False
            )
            if (step + 1) % STEPS_PER_CHECKPOINT == 0 or step + 1 == num_steps:
                with write_atomically(checkpoint) as file:
                    np.savez(file, *jax.tree.leaves(state))
    return state[1]._replace(
        embedding=target.embedding, fc=Linear(state[1].fc.weight * scales.reshape(-1, 1))
    )


def _restore(checkpoint: Path, initial: Any) -> Any:
    if not checkpoint.exists():
        return initial
    with np.load(checkpoint) as saved:
        return jax.tree.unflatten(jax.tree.structure(initial), [jnp.asarray(leaf) for leaf in saved.values()])
