"""test_training.py runs this in a process with two CPU devices."""

import functools

import jax
import numpy as np

from tpu_spec.models.layers import lm_head_of
from tpu_spec.models.linear import Linear
from tpu_spec.runtime.loading import load_pretrained, read_config
from tpu_spec.training import dspark_loss, optimise
from tpu_spec.training.new_drafters import dspark_config_for, initial_dspark
from tpu_spec.training.rows import Conversation


def test_a_batch_split_over_two_chips_trains_as_on_one(tmp_path, target):
    config, rng, rows_on_a_chip = read_config(target), np.random.default_rng(0), set()
    weights, drafter = (
        load_pretrained(target, None, None, "float32").model.params,
        dspark_config_for(config, 1, 7),
    )
    teacher = optimise.Teacher(
        config, weights, Linear(lm_head_of(weights).weight[:, :32]), drafter.aux_layers
    )
    conversations = [Conversation(rng.integers(0, 300, 70).tolist(), 5) for _ in range(8)]
    initial = functools.partial(initial_dspark, drafter, weights, 4, 32, jax.random.key(0))

    def loss(weights, embedding, lm_head, rows, *others):
        rows_on_a_chip.add(len(rows.token_ids))
        return dspark_loss.loss_and_agreement(drafter, weights, embedding, lm_head, rows, *others)

    def first_moments(count):
        """After one step the optimizer's state holds the gradient."""
        path = tmp_path / f"{count}.npz"
        options = {"num_steps": 1, "seed": 0, "checkpoint": path, "devices": jax.devices()[:count]}
        list(optimise.fit(loss, initial(), teacher, conversations, tokens_per_step=512, **options))
        with np.load(path) as saved:
            leaves = [x.ravel() for x in saved.values()][1 + len(jax.tree.leaves(initial())) :]
        return np.concatenate([x for x in leaves if x.size > 3])

    whole, split = first_moments(1), first_moments(2)
    assert rows_on_a_chip == {2, 1}
    assert np.linalg.norm(split - whole) < 0.02 * np.linalg.norm(whole)
