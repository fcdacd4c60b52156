"""Under asynchronous scheduling, the runner mistakes placeholders for a preempted request's tokens."""

from collections.abc import Callable
from typing import Any

from tpu_inference.runner.tpu_runner import TPUModelRunner

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(TPUModelRunner, "_execute_model", _restore_outputs)
    around(TPUModelRunner, "_update_placeholder", _leave_out_prefills)


def _restore_outputs(execute: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any) -> Any:
    """A request that left the batch keeps zeros for its last tokens. The scheduler has the real ones."""
    cached = scheduler_output.scheduled_cached_reqs
    if runner.scheduler_config.async_scheduling:
        for req_id, token_ids in cached.all_token_ids.items():
            state = runner.requests[req_id]
            state.output_token_ids[:] = token_ids[state.num_prompt_tokens :]
    # One that is resumed at once, as after a reset of the prefix cache, must not get its dropped tokens.
    if (in_flight := runner._pre_async_results) and (resumed := cached.resumed_req_ids):
        in_flight.request_seq_lens = [
            entry for entry in in_flight.request_seq_lens if entry[1].req_id not in resumed
        ]
        for req_id in resumed:
            in_flight.placeholder_req_id_to_index.pop(req_id, None)
    return execute(runner, scheduler_output, *args)


def _leave_out_prefills(
    update: Callable[..., dict[str, int]], runner: Any, prefilling: list[int], *args: Any
) -> dict[str, int]:
    """Under speculation, the next chunk of a request that recomputes its output is replaced by drafts."""
    rows = update(runner, prefilling, *args)
    for index in prefilling:
        rows.pop(runner.input_batch.req_ids[index], None)
    return rows
