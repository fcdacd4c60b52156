"""The way from a public call to the TPU kernel stays short enough to follow."""

import functools
import inspect
from pathlib import Path

import jax
import pytest
from jax.experimental import pallas

import tpu_spec
from tests.sampler.hard_rows import random_call

PACKAGE = Path(tpu_spec.__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sample", "block"])
def test_at_most_five_files_lie_between_a_call_and_a_launch(monkeypatch, kind):
    paths, launch = [], pallas.pallas_call

    def recording(*arguments, **keywords):
        files = {Path(frame.filename) for frame in inspect.stack(0)}
        paths.append({str(file.relative_to(PACKAGE)) for file in files if file.is_relative_to(PACKAGE)})
        return launch(*arguments, **keywords)

    monkeypatch.setattr(pallas, "pallas_call", recording)
    jax.clear_caches()
    function, call = random_call(0, kind, 9, 300)
    jax.eval_shape(functools.partial(function, **call, implementation="pallas"))
    assert paths
    for path in paths:
        assert "api.py" in path
        assert len(path) <= 5, path
        assert not any(name in file for file in path for name in ("xla", "triton", "reference", "mesh"))
