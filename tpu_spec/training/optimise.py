"""Fits a drafter to its target, with each batch split over the chips, and resumes from a checkpoint."""

import functools
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.jobs.files import write_atomically
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.linear import Linear
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.training.rows import Conversation, PackedBatch, lay_out, row_width, shuffled_rows
from tpu_spec.training.states import target_states

STEPS_PER_CHECKPOINT = 50
_NUM_REPORTS = 5
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_STATE_NOISE = 0.1
CONVERSATIONS_FOR_SCALES = 32
_AXIS = "rows"

# (weights, embedding, lm_head, rows, states, a key for each row) -> the loss, and each draft's agreement
Loss = Callable[[Any, jax.Array, Linear, PackedBatch, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Teacher(NamedTuple):
    """What does not train."""

    config: LlamaConfig
    weights: LlamaWeights
    lm_head: Linear  # cut to the draft vocabulary
    aux_layers: tuple[int, ...]


def fit(
    loss: Loss,
    weights: Any,  # with an `fc` that reads the target's states
    teacher: Teacher,
    conversations: Sequence[Conversation],
    *,
    num_steps: int,
    tokens_per_step: int,
    seed: int,
    checkpoint: Path,
    devices: Sequence[Any],
) -> Iterator[tuple[int, Any]]:
    """Yields the number of steps done and the weights, a few times on the way and then at the end."""
    mesh, whole, by_row = Mesh(np.array(devices), (_AXIS,)), PartitionSpec(), PartitionSpec(_AXIS)
    width = row_width(conversations)
    num_rows = -(-max(tokens_per_step // width, 1) // mesh.size) * mesh.size
    target, lm_head = jax.device_put((teacher.weights, teacher.lm_head), NamedSharding(mesh, whole))

    def on_each_chip(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def compute_states(target: LlamaWeights, rows: PackedBatch) -> jax.Array:
        return target_states(teacher.config, target, teacher.aux_layers, rows)

    states_of = functools.partial(jax.jit(on_each_chip(compute_states, (whole, by_row), by_row)), target)
    scales = _scales(states_of, conversations[:CONVERSATIONS_FOR_SCALES], num_rows, width)
    optimizer = _optimizer(num_steps)

    def gradients_of(weights: Any, frozen: Any, rows: PackedBatch, states: jax.Array, keys: jax.Array) -> Any:
        aux, final = jnp.split(states.astype(jnp.float32), [len(scales)], axis=2)
        noise = jax.vmap(lambda key: jax.random.uniform(key, aux.shape[1:], jnp.float32, -1))(keys[:, 0])
        states = jnp.concatenate([aux * scales[None, None] + _STATE_NOISE * noise, final], axis=2)
        return jax.lax.pmean(jax.grad(loss, has_aux=True)(weights, *frozen, rows, states, keys[:, 1]), _AXIS)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, frozen: Any, rows: PackedBatch, states: jax.Array) -> tuple[Any, jax.Array]:
        step, weights, optimizer_state = state
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), (num_rows, 2))
        run = on_each_chip(gradients_of, (whole, whole, by_row, by_row, by_row), whole)
        gradients, agreement = run(weights, frozen, rows, states, keys)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
        return (step + 1, optax.apply_updates(weights, updates), optimizer_state), agreement

    def for_serving(weights: Any) -> Any:
        return weights._replace(fc=Linear(weights.fc.weight * scales.reshape(-1, 1)))

    state = _restore(checkpoint, (jnp.int32(0), weights, optimizer.init(weights)))
    state, done = jax.device_put(state, NamedSharding(mesh, whole)), int(state[0])
    source = itertools.islice(shuffled_rows(conversations, width, seed), done * num_rows, None)
    steps = tqdm.tqdm(range(done, num_steps), "Training", num_steps, initial=done, smoothing=0, disable=None)
    with steps:
        for step in steps:
            rows = lay_out([*itertools.islice(source, num_rows)], width, np.random.default_rng([seed, step]))
            jax.block_until_ready(state[0])  # only now, so that the device works while the rows are laid out
            state, agreement = train_step(state, (target.embedding, lm_head), rows, states_of(rows))
            if (step + 1) % STEPS_PER_CHECKPOINT == 0 or step + 1 == num_steps:
                steps.set_postfix_str("drafts agree " + " ".join(f"{x:.0%}" for x in agreement.tolist()))
                with write_atomically(checkpoint) as file:
                    np.savez(file, *jax.tree.leaves(state))
            if (step + 1) % -(-num_steps // _NUM_REPORTS) == 0 and step + 1 < num_steps:
                yield step + 1, for_serving(state[1])
    yield num_steps, for_serving(state[1])


def _scales(
    states_of: Callable[[PackedBatch], jax.Array], sample: Sequence[Conversation], num_rows: int, width: int
) -> np.ndarray:  # f32[aux, H]
    """The target's states differ in size by orders of magnitude.

    A drafter trains on them scaled to about 1, and its `fc` absorbs the scales afterwards. A checkpoint holds
    the weights without them, so they must come out the same in every run.
    """
    squares, count = np.float32(0), 0
    for first in range(0, len(sample), num_rows):
        rows = lay_out(
            [sample[first + row :][:1] for row in range(num_rows)], width, np.random.default_rng(0)
        )
        # A first token's state is an outlier, and is left out.
        states = np.asarray(states_of(rows))[rows.places > 0, :-1].astype(np.float32)
        squares, count = squares + np.square(states).sum(axis=0), count + len(states)
    return 1 / np.maximum(np.sqrt(squares / count), 1e-6)


def _optimizer(num_steps: int) -> Any:
    warm_up, cool_down = num_steps // 20 + 1, num_steps // 2 + 1

    def schedule(step: Any) -> jax.Array:
        return _LEARNING_RATE * jnp.clip(
            jnp.minimum((step + 1) / warm_up, (num_steps - step) / cool_down), max=1
        )

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(schedule, weight_decay=_WEIGHT_DECAY, consistent_rms=0.2, ns_steps=4),
    )


def _restore(checkpoint: Path, initial: Any) -> Any:
    if not checkpoint.exists():
        return initial
    try:
        with checkpoint.open("rb") as file, np.load(file) as saved:
            leaves = [jnp.asarray(leaf) for leaf in saved.values()]
    except (zipfile.BadZipFile, EOFError, ValueError):
        warnings.warn(f"{checkpoint} is damaged or cut short, so training starts again.", stacklevel=2)
        return initial
    return jax.tree.unflatten(jax.tree.structure(initial), leaves)
