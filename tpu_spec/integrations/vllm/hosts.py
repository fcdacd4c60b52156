"""Sees to it that the plug-in is on in all of vLLM's processes, or that vLLM does not start.

A front end with the plug-in accepts seeds and penalties, which a worker without it would silently ignore.
Such a process runs none of the hooks, so each check rests on something that the other side sends.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tpu_inference.platforms.tpu_platform import TpuPlatform
from tpu_inference.worker.tpu_worker import TPUWorker
from vllm.ray import ray_env
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.core_client import MPClient

from tpu_spec.integrations.vllm import SWITCH
from tpu_spec.integrations.vllm.hooks import around

_WORKER_CLASS = f"{__name__}.Worker"
_VERSION_SUFFIX = "+tpu-spec"
_REMEDY = (
    f"Install tpu-spec on every host, and give every vLLM process the same {SWITCH}. If you set"
    " VLLM_PLUGINS, list tpu_spec in it."
)


class Worker(TPUWorker):
    """The configuration names this class, and reaches every worker whatever its environment."""

    has_plug_in = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_plug_in:
            raise RuntimeError(
                f"tpu-spec's plug-in is on in vLLM's engine, but off in this worker. {_REMEDY}"
            )
        super().__init__(*args, **kwargs)


def install() -> None:
    Worker.has_plug_in = True
    # The platform's own list reaches Ray's workers, but not the engines that Ray starts for data parallelism.
    ray_env.DEFAULT_EXTRA_ENV_VARS.add(SWITCH)
    update_config = functools.partial(_name_the_worker, TpuPlatform.check_and_update_config)
    TpuPlatform.check_and_update_config = staticmethod(update_config)
    around(TPUWorker, "init_device", _check_worker)
    around(EngineCoreProc, "_make_ready_response", _sign_ready_response)
    around(MPClient, "_apply_ready_response", _check_engine)


def _name_the_worker(update_config: Callable[..., None], vllm_config: Any) -> None:
    update_config(vllm_config)
    vllm_config.parallel_config.worker_cls = _WORKER_CLASS


def _check_worker(init_device: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    """An engine without the plug-in neither checks requests, nor understands how a failure is reported."""
    if worker.parallel_config.worker_cls != _WORKER_CLASS:
        raise RuntimeError(f"tpu-spec's plug-in is on in this worker, but off in vLLM's engine. {_REMEDY}")
    init_device(worker, *args, **kwargs)


def _sign_ready_response(make_response: Callable[..., Any], engine: Any) -> Any:
    response = make_response(engine)
    return dataclasses.replace(response, vllm_version=response.vllm_version + _VERSION_SUFFIX)


def _check_engine(apply_response: Callable[..., None], client: Any, payload: bytes) -> None:
    """A `--headless` engine makes its own configuration, from its own environment."""
    if payload and _VERSION_SUFFIX.encode() not in payload:
        raise RuntimeError(f"tpu-spec's plug-in is on in vLLM's front end, but off in an engine. {_REMEDY}")
    apply_response(client, payload)
