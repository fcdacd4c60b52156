"""Lets tpu-inference's own modules import on a CPU, with mocks for vLLM and its other dependencies."""

import dataclasses
import enum
import importlib.abc
import importlib.machinery
import os
import sys
import types
from typing import Any, NamedTuple
from unittest import mock

MOCKED = (
    *("vllm", "torch", "torchax", "flax", "qwix", "jaxtyping", "transformers"),
    # The runner imports these for its models, which no test here loads.
    *("sympy", "regex", "tokamax", "tpu_inference.layers.vllm", "tpu_inference.models.common.model_loader"),
)


class _Anything(type):
    """A class that can be subclassed, called, indexed and asked for any attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)

    def __getitem__(cls, _):
        return cls


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = _mock(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value


def _mock(path):
    name = path.rpartition(".")[2]
    if name[0].isupper() and not name.isupper():
        return _Anything(name, (), {"__init__": lambda self, *args, **fields: vars(self).update(fields)})
    return mock.MagicMock(name=path)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in MOCKED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


class SamplingType(enum.IntEnum):
    GREEDY = 0
    RANDOM = 1
    RANDOM_SEED = 2


@dataclasses.dataclass
class SamplingParams:
    """The fields of vLLM's class that tpu-inference and the plug-in read."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict | None = None
    allowed_token_ids: list | None = None
    bad_words: list | None = None
    bad_words_token_ids: list | None = None
    min_tokens: int = 0
    eos_token_id: int | None = None
    all_stop_token_ids: frozenset = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def sampling_type(self):
        if self.temperature == 0:
            return SamplingType.GREEDY
        return SamplingType.RANDOM if self.seed is None else SamplingType.RANDOM_SEED


@dataclasses.dataclass
class NewRequestData:
    req_id: str
    prompt_token_ids: list
    sampling_params: Any
    block_ids: tuple = ([0],)
    num_computed_tokens: int = 0
    pooling_params: Any = None
    lora_request: Any = None


class LogprobsTensors(NamedTuple):
    logprob_token_ids: Any
    logprobs: Any
    selected_token_ranks: Any


def install():
    # Without these, importing tpu-inference asks the cloud's metadata server what machine this is.
    os.environ.update(TPU_NAME="cpu", TPU_ACCELERATOR_TYPE="v6e-1", TPU_WORKER_ID="0")
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    sys.meta_path.insert(0, _Finder())
    real = {
        "flax.nnx": {},  # a module, so that its classes can be subclassed
        "vllm.config.model": {"PROCESSED_LOGPROBS_MODES": ("processed_logits", "processed_logprobs")},
        "vllm.sampling_params": {"SamplingParams": SamplingParams, "SamplingType": SamplingType},
        "vllm.utils.math_utils": {"cdiv": lambda a, b: -(-a // b)},
        "vllm.v1.core.sched.output": {"NewRequestData": NewRequestData},
        "vllm.v1.outputs": {"LogprobsTensors": LogprobsTensors, "LogprobsLists": mock.Mock()},
    }
    for name, attributes in real.items():
        vars(importlib.import_module(name)).update(attributes)
