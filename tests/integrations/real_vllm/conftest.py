import importlib.util
import os

import pytest

from tests.integrations.real_vllm import tiny_models

# Without those variables, importing tpu-inference would query the network.
if not (importlib.util.find_spec("vllm") and os.environ.get("VLLM_HOST_IP") == "127.0.0.1"):
    collect_ignore_glob = ["test_*.py"]  # scripts/test-vllm runs them


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_models.write_target(tmp_path_factory.mktemp("target") / "model", tiny_models.RANDOM)


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    """vLLM's `speculative_config` for each kind of drafter."""
    folder, two = tmp_path_factory.mktemp("drafters"), {"num_speculative_tokens": 2}
    head = tiny_models.write_eagle3(folder / "e", tiny_models.RANDOM, range(16, 16 + tiny_models.VOCAB // 2))
    return {
        "none": None,
        "ngram": two | {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "eagle3": two | {"method": "eagle3", "model": head},
        "dflash": two | {"method": "dflash", "model": tiny_models.write_dflash(folder / "d")},
    }
