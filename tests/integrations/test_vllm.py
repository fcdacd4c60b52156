"""The vLLM plug-in's switch. The tests in real_vllm/ need vLLM itself, and `scripts/test-vllm` runs them."""

import importlib.metadata
import sys
import tomllib
import types
from pathlib import Path

import pytest

from tpu_spec.integrations.vllm import register


def test_vllms_entry_point_does_nothing_until_it_is_turned_on(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["vllm.general_plugins"].items()
    monkeypatch.delenv("TPU_SPEC_VLLM", raising=False)
    importlib.metadata.EntryPoint(name, value, "vllm.general_plugins").load()()
    assert "tpu_inference" not in sys.modules


@pytest.mark.parametrize(("switch", "message"), [("1", "0.32.0, and finds 0.33.0.*=force"), ("on", "1 or 0")])
def test_an_unknown_version_or_switch_is_refused(monkeypatch, switch, message):
    monkeypatch.setenv("TPU_SPEC_VLLM", switch)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.33.0")
    with pytest.raises(RuntimeError, match=message):
        register()


def test_an_unknown_version_can_be_forced_with_a_warning(monkeypatch):
    applied = []
    patches = types.SimpleNamespace(apply=lambda: applied.append(True))
    monkeypatch.setattr("tpu_spec.integrations.vllm.patches", patches, raising=False)
    monkeypatch.setenv("TPU_SPEC_VLLM", "force")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.33.0")
    with pytest.warns(UserWarning, match=r"forced onto 0\.33\.0"):
        register()
    assert applied
