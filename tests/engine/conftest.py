import contextlib

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engine import tiny
from tests.engine.codegen import optimisation_level

# These run for longer than they compile.
SOAK_MODULES = {"test_rollouts", "test_serving"}


@pytest.fixture(scope="module", autouse=True)
def _compile_engines_quickly(request):
    level = optimisation_level(int(request.path.stem in SOAK_MODULES))
    with contextlib.nullcontext() if request.node.get_closest_marker("hub") else level:
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_cache_for_the_command_line(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("newer"), seed=5)


@pytest.fixture(scope="session")
def drafter(tmp_path_factory, target):
    """The target with noise on its weights, so that some drafts are accepted and some are not."""
    rng, tensors = np.random.default_rng(1), load_file(target / "model.safetensors")
    noisy = {name: x * rng.normal(1, 0.15, x.shape).astype(np.float32) for name, x in tensors.items()}
    folder = tiny.save(tmp_path_factory.mktemp("drafter"), tiny.CONFIG, noisy)
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("head"), *tiny.eagle3_head())
