"""Tensor parallelism. A mesh needs a process of its own; test_serving.py has the engine on two hosts."""

import itertools
import subprocess
import sys
import types

import pytest

from tests.engine import tiny
from tests.engine.processes import environment
from tpu_spec import Engine
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.parallel import split_heads


def test_every_query_head_is_on_one_chip_beside_its_kv_head():
    for num_kv_heads, group, chips in itertools.product(range(1, 10), range(1, 8), range(1, 18)):
        sizes = {
            "num_attention_heads": num_kv_heads * group,
            "num_key_value_heads": num_kv_heads,
            "head_dim": 2,
        }
        config = LlamaConfig.from_dict(tiny.CONFIG | sizes)
        queries, keys = split_heads(config, types.SimpleNamespace(size=chips))
        assert [column for part in queries.parts for column in part] == list(range(queries.size))
        for own_queries, own_keys in zip(queries.parts, keys.parts, strict=True):
            assert (len(own_queries) <= queries.width, len(own_keys) <= keys.width) == (True, True)
            for place, column in enumerate(own_queries[::2]):
                assert own_keys[::2][place // (queries.width // keys.width)] // 2 == column // 2 // group


@pytest.mark.slow
def test_models_and_drafts_on_a_mesh_give_one_devices_logits():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "tests/engine/on_four_devices.py"]
    result = subprocess.run(command, env=environment(num_devices=4), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"tensor_parallel_size": 4096}, "more than the number of devices"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_the_model_is_looked_for(options, named):
    with pytest.raises(ValueError, match=named):
        Engine.from_pretrained("/no/such/model", **options)
