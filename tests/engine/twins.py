"""Compiling is most of a test's time, so engines that differ only on the host share their programs."""

import copy
import dataclasses

import jax

from tpu_spec import Engine


def twin_of(engine, params=None, *, seed=None, model_fields=(), **options):
    """Returns a new engine with the same programs, and by default the same weights."""
    step, weights = engine._runner.step, engine._runner.programs.unflatten(engine._runner.weights)
    proposer = step.proposer
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(step.weights.proposer)):
        proposer = copy.copy(proposer)
        proposer.params = weights.proposer
    twin = Engine(
        dataclasses.replace(step.target, params=params or weights.target, **dict(model_fields)),
        proposer=proposer,
        tokenizer=engine.tokenizer,
        eos_token_ids=engine.eos_token_ids,
        seed=seed,
        **vars(step.config) | options,
    )
    twin._runner._executables = engine._runner._executables
    twin._updates.checkpoints = engine._updates.checkpoints
    return twin
