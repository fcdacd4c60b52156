"""Ends a request whose row has no token to give, and tells its client why.

vLLM has no way for one row to fail. So the worker sends the row's `Status`, negated, in place of its last
token, and the scheduler takes it out again.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.request import RequestStatus

from tpu_spec.integrations.vllm.admission import Refusal
from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.outputs import when_ready
from tpu_spec.integrations.vllm.sampler import Drawn
from tpu_spec.metadata.draw_params import Status

_NO_TOKEN_LEFT = (
    "No token is left to draw: together, allowed_token_ids, bad_words, logit_bias and the grammar ban every"
    " one. Loosen one of them."
)


def install() -> None:
    around(Scheduler, "update_from_output", _update_from_output)
    around(RequestOutputCollector, "put", _put)


def marked(output: Any, drawn: Drawn, slot_of: Mapping[str, int]) -> Any:
    """Returns the runner's output with its failures marked. An asynchronous one is marked when it is read."""
    drawn.status.copy_to_host_async()
    status, slots, slot_of = drawn.status, drawn.slots, dict(slot_of)

    def mark(ready: Any) -> Any:
        statuses = np.asarray(status)
        for row in np.flatnonzero(statuses):
            req_id = next(req_id for req_id, slot in slot_of.items() if slot == slots[row])
            ready.sampled_token_ids[ready.req_id_to_index[req_id]][-1] = -int(statuses[row])
        return ready

    return when_ready(output, mark)


def _update_from_output(
    update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    """Only a step with a failure pays for a hook on each request."""
    if all(token_ids[-1] >= 0 for token_ids in model_runner_output.sampled_token_ids if token_ids):
        return update(scheduler, scheduler_output, model_runner_output)
    scheduler._update_request_with_output = functools.partial(
        _update_request, scheduler._update_request_with_output
    )
    try:
        return update(scheduler, scheduler_output, model_runner_output)
    finally:
        del scheduler._update_request_with_output


def _update_request(
    update: Callable[..., Any], request: Any, token_ids: list[int], *args: Any, **kwargs: Any
) -> tuple[list[int], bool]:
    if token_ids[-1] >= 0:
        return update(request, token_ids, *args, **kwargs)
    status = Status(-token_ids[-1])
    kept, has_stopped = update(request, token_ids[:-1], *args, **kwargs)
    if not has_stopped:
        request.status, request.resumable = RequestStatus.FINISHED_ERROR, False
        request.stop_reason = _NO_TOKEN_LEFT if status == Status.NO_TOKEN_LEFT else status.name
    return kept, True


def _put(put: Callable[..., None], collector: Any, output: Any) -> None:
    """vLLM answers a request that ends in an error with a 500. This error is the client's."""
    completions = getattr(output, "outputs", None)
    if isinstance(completions, list) and any(each.stop_reason == _NO_TOKEN_LEFT for each in completions):
        output = Refusal(_NO_TOKEN_LEFT)
    put(collector, output)
