"""The vLLM plug-in. Its mocks and its mesh need a process of their own."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tpu_spec.integrations.vllm import register


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tpu_inference"), reason="needs tpu-inference")
def test_the_plug_in_works_in_tpu_inferences_own_runner():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # it compiles far longer than it runs
    command = [sys.executable, "-m", "pytest", "-q", "tests/integrations/under_tpu_inference.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_vllms_entry_point_does_nothing_until_it_is_turned_on(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["vllm.general_plugins"].items()
    monkeypatch.delenv("TPU_SPEC_VLLM", raising=False)
    importlib.metadata.EntryPoint(name, value, "vllm.general_plugins").load()()
    assert "tpu_inference" not in sys.modules


@pytest.mark.parametrize(
    ("switch", "message"), [("1", "needs tpu-inference 0.32.0, and finds 0.33.0"), ("on", "1 or 0")]
)
def test_an_unknown_version_or_switch_is_refused(monkeypatch, switch, message):
    monkeypatch.setenv("TPU_SPEC_VLLM", switch)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.33.0")
    with pytest.raises(RuntimeError, match=message):
        register()
