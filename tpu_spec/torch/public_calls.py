"""The public functions, for JAX arrays and for tensors. A caller who has no tensors never loads torch."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tpu_spec.metadata import ragged
from tpu_spec.sampler import api
from tpu_spec.torch import tensors
from tpu_spec.torch.tensor_calls import holds_tensors, run

P = ParamSpec("P")
Result = TypeVar("Result")


def _accepting_tensors(function: Callable[P, Result]) -> Callable[P, Result]:
    """Wraps `function`: if its first argument is a tensor, it runs on that device and gives tensors."""
    name, signature = function.__name__, inspect.signature(function)
    parameters = signature.parameters.values()
    defaults = {p.name: None if p.default is p.empty else p.default for p in parameters}
    required = tuple(p.name for p in parameters if p.default is p.empty)
    positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if "torch" not in sys.modules:
            return function(*args, **kwargs)
        import tpu_spec.torch.pytrees  # noqa: F401

        if not any(map(holds_tensors, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        # By hand, because `signature.bind` takes a tenth of a whole call on a GPU.
        given = dict(zip(positional, args, strict=False)) | kwargs
        arguments: dict[str, Any] = defaults | given
        is_complete = len(args) >= len(required) or all(key in given for key in required)
        if not is_complete or len(given) != len(args) + len(kwargs) or len(arguments) != len(defaults):
            signature.bind(*args, **kwargs)  # raises
        if tensors.is_being_compiled(arguments[positional[0]]):
            from tpu_spec.torch import operators

            if (results := operators.call(name, arguments)) is not None:
                return results
        return tensors.call_uncompiled(run, function, arguments)

    call.__module__ = "tpu_spec"  # where pickle and help() find it
    return call


gather_drafts = _accepting_tensors(ragged.gather_drafts)
processed_logits = _accepting_tensors(api.processed_logits)
sample = _accepting_tensors(api.sample)
verify = _accepting_tensors(api.verify)
