"""The digest by which a job and `train-draft` know their model again."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.engine import tiny
from tpu_spec.models.identity import checkpoint_digest

TENSORS = {"a": np.arange(2**22, dtype=np.float32).reshape(1024, -1), "b": np.arange(7, dtype=np.float32)}


def test_the_digest_stays_the_same_in_shards_and_reads_little(tmp_path, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, place: sizes.append(size) or pread(file, size, place))
    digest = checkpoint_digest(tiny.save(tmp_path, {"vocab_size": 1}, TENSORS))
    assert (digest, 0 < sum(sizes) < TENSORS["a"].nbytes / 50) == (
        "08c362d143906a7e",
        True,
    )  # users' files hold these
    (tmp_path / "model.safetensors").unlink()
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "a", "b": "b"}}))
    (tmp_path / "config.json").write_text('{"transformers_version": "5",\r\n "vocab_size": 1}')
    assert checkpoint_digest(tmp_path) == digest


def test_any_tensor_the_config_and_the_template_count(tmp_path):
    last_row = np.vstack([TENSORS["a"][:-1], TENSORS["a"][:1]])
    changes = [{}, {"a": last_row}, {"b": TENSORS["b"] + (TENSORS["b"] == 3)}]
    digests = [checkpoint_digest(tiny.save(tmp_path, {}, TENSORS | change)) for change in changes]
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).write_text('{"rope_theta": 1}')
        digests.append(checkpoint_digest(tmp_path))
    assert len(set(digests)) == 6


@pytest.mark.slow
def test_a_torch_file_is_known_by_its_tensors(tmp_path):
    torch, digests = pytest.importorskip("torch"), []
    for value in (1.0, 1.0, 2.0):
        torch.save({"a": torch.full((3,), value)}, tmp_path / "pytorch_model.bin")
        digests.append(checkpoint_digest(tmp_path))
    assert digests[0] == digests[1] != digests[2]
