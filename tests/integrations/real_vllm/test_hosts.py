"""What several hosts ask of the plug-in, against vLLM's real classes. test_clusters.py has whole runs."""

import concurrent.futures
import dataclasses
import functools
import os

import numpy as np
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


def warm_up_as_one_of_two_hosts(model):
    import jax
    from jax.experimental import multihost_utils
    from tpu_inference.runner.tpu_runner import TPUModelRunner
    from tpu_inference.worker.tpu_worker import TPUWorker

    from tpu_spec.integrations.vllm.hooks import around
    from tpu_spec.integrations.vllm.slots import Slots

    events = []

    def note(event, original, *args, **kwargs):
        events.append(event)
        return original(*args, **kwargs)

    def stop(*args):
        raise StopBeforeTheCache

    jax.process_count = lambda: 2
    multihost_utils.sync_global_devices = events.append
    around(Slots, "__init__", functools.partial(note, "histories"))
    around(TPUWorker, "determine_available_memory", functools.partial(note, "free memory"))
    around(TPUModelRunner, "initialize_kv_cache", stop)
    with pytest.raises(StopBeforeTheCache):
        engines._run(model, [], warms_up=True)
    return events


class StopBeforeTheCache(Exception):
    pass


@pytest.mark.exhaustive
def test_the_sampler_warms_up_before_the_kv_cache_and_waits_for_other_hosts(model):
    events = in_a_process(warm_up_as_one_of_two_hosts, model)
    assert events[:2] == ["histories", "free memory"]
    assert "sample" in events  # the barrier has the program's name


def place_a_drafters_input_under_ray(switch):
    import jax
    from tpu_inference.spec_decode.jax import eagle3

    load_plug_ins(switch)
    os.environ["TPU_MULTIHOST_BACKEND"] = "ray"
    with jax.set_mesh(mesh := jax.sharding.Mesh(jax.devices(), "data")):
        return eagle3.device_array(mesh, np.arange(4), sharding=jax.P("data")).tolist()


def test_only_with_its_fix_can_a_drafter_place_its_inputs_under_ray():
    assert in_a_process(place_a_drafters_input_under_ray, "1") == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="sharding should be"):
        in_a_process(place_a_drafters_input_under_ray, "0")
