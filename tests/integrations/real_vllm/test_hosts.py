"""The plug-in is on in every process, or vLLM does not start. test_clusters.py has whole runs."""

import concurrent.futures
import dataclasses
import os

import pytest

from tests.integrations.real_vllm import engines


def in_a_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, engines._context) as pool:
        return pool.submit(function, *args).result()


def load_plug_ins(switch):
    from vllm.plugins import load_general_plugins

    os.environ["TPU_SPEC_VLLM"] = switch
    load_general_plugins()


def make_config(model, switch):
    from vllm.engine.arg_utils import EngineArgs

    load_plug_ins(switch)
    return EngineArgs(model, **engines.SETTINGS).create_engine_config()


def start_worker(config, switch):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    load_plug_ins(switch)
    worker = WorkerWrapperBase()
    worker.init_worker([{"vllm_config": config, "local_rank": 0, "rank": 0, "distributed_init_method": ""}])
    worker.init_device()


@pytest.mark.parametrize(
    ("engine", "worker", "message"), [("1", "0", "off in this worker"), ("0", "1", "off in vLLM's engine")]
)
def test_a_worker_that_differs_from_its_engine_does_not_start(model, engine, worker, message):
    config = in_a_process(make_config, model, engine)
    with pytest.raises(RuntimeError, match=message):
        in_a_process(start_worker, config, worker)


def greet_as_an_engine_without_the_plug_in():
    import msgspec
    from vllm.v1.engine import EngineCoreReadyResponse
    from vllm.v1.engine.core_client import MPClient
    from vllm.version import __version__

    load_plug_ins("1")
    fields = dict.fromkeys(field.name for field in dataclasses.fields(EngineCoreReadyResponse))
    response = EngineCoreReadyResponse(**fields | {"vllm_version": __version__})
    MPClient._apply_ready_response(None, msgspec.msgpack.encode(response))


def test_the_front_end_refuses_an_engine_without_the_plug_in():
    with pytest.raises(RuntimeError, match="off in an engine"):
        in_a_process(greet_as_an_engine_without_the_plug_in)


def variables_that_ray_copies():
    from vllm.ray.ray_env import get_env_vars_to_copy

    load_plug_ins("1")
    return get_env_vars_to_copy()


def test_ray_copies_the_switch():
    assert "TPU_SPEC_VLLM" in in_a_process(variables_that_ray_copies)
