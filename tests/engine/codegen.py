"""Chooses how hard LLVM works on an engine's programs.

Level 1 compiles about twice as long as level 0, and runs five times as fast. That pays from about a hundred
requests.
"""

import contextlib

import jax
import pytest

from tests.engine.processes import QUICK_CODEGEN

_compile = jax.stages.Lowered.compile


@contextlib.contextmanager
def optimisation_level(level):
    options = QUICK_CODEGEN | {"xla_backend_optimization_level": level}
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setattr(jax.stages.Lowered, "compile", lambda self: _compile(self, options))
        yield
