"""Adds the sampler's logprobs and sampling masks to a step's output, in vLLM's layout."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tpu_inference.core.sched.dp_scheduler import DPScheduler
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, SamplingMaskLists

from tpu_spec.integrations.vllm.hooks import around
from tpu_spec.integrations.vllm.programs import LogprobColumns
from tpu_spec.integrations.vllm.sampler import Drawn
from tpu_spec.integrations.vllm.slots import Slots


def install() -> None:
    around(DPScheduler, "_split_model_output_by_rank", _with_each_ranks_masks)


def when_ready(output: Any, then: Callable[[Any], Any]) -> Any:
    """Returns the runner's output, changed by `then`. An asynchronous one is changed when it is read."""
    if not isinstance(output, AsyncModelRunnerOutput):
        return then(output)
    # Ray's executor and disaggregation resolve only the runner's own class. A copy makes no reference cycle.
    later = copy.copy(output)
    later.get_output = lambda: then(output.get_output())
    return later


def completed(output: Any, drawn: Drawn, slots: Slots) -> Any:
    """What no request asks for stays on the device."""
    if not slots.num_logprobs and drawn.sampling_mask is None:
        return output
    slot_of, num_logprobs, slots_of_rows = dict(slots.slot_of), dict(slots.num_logprobs), drawn.slots.tolist()
    logprobs, mask = jax.copy_to_host_async((drawn.logprobs if num_logprobs else None, drawn.sampling_mask))
    places_per_row = drawn.logprobs.selected_token_ranks.size // len(slots_of_rows)

    def complete(ready: Any) -> Any:
        first = {slot: row * places_per_row for row, slot in enumerate(slots_of_rows)}
        emitted = {
            req_id: range(start := first[slot_of[req_id]], start + len(token_ids))
            for req_id, token_ids in zip(ready.req_ids, ready.sampled_token_ids, strict=True)
            if token_ids
        }
        if logprobs is not None:
            places, starts = _joined(
                [emitted.get(name, ()) if name in num_logprobs else () for name in ready.req_ids]
            )
            ids, values, ranks = map(np.asarray, logprobs)
            columns = LogprobColumns(_at(ids, places), _at(values, places), ranks.reshape(-1)[places])
            ready.logprobs = LogprobsLists(*listed(columns, max(num_logprobs.values())), starts)
        if mask is not None:
            # vLLM 0.31 finds a mask by its request's index, so one that emits nothing has a place too.
            places, starts = _joined([emitted.get(name, (0,)) for name in ready.req_ids])
            kept = _at(np.asarray(mask), places)
            ready.sampling_masks = _as_masks(kept[kept >= 0], (kept >= 0).sum(axis=1), starts)
        return ready

    return when_ready(output, complete)


def _joined(places: list[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Returns the requests' places end to end, and where each request's start."""
    return [*itertools.chain(*places)], [*itertools.accumulate(map(len, places), initial=0)]


def _at(lists: np.ndarray, places: list[int]) -> np.ndarray:  # [..., n] -> [places, n]
    return lists.reshape(-1, lists.shape[-1])[places]


def _as_masks(token_ids: np.ndarray, sizes: np.ndarray, starts: list[int]) -> Any:
    return SamplingMaskLists(token_ids, np.pad(np.cumsum(sizes), (1, 0)), starts)


def listed(columns: LogprobColumns, count: int) -> LogprobColumns:
    """Cuts the lists to `count` ids beside the token's own.

    vLLM decodes every id, so a list that ends early goes on with the lowest ids that it lacks. Their logprob
    of -inf is true as far as the request asked, because only a kept set that small ends its list there.
    """
    ids, width = columns.logprob_token_ids[..., : count + 1], count + 1
    is_listed = np.zeros((*ids.shape[:-1], width + 1), bool)
    np.put_along_axis(is_listed, np.minimum(ids, width), True, axis=-1)  # the last column takes -1 too
    lacking = np.argsort(is_listed[..., :width], axis=-1, kind="stable")
    fillers = np.take_along_axis(lacking, np.cumsum(ids < 0, axis=-1) - 1, axis=-1)
    return LogprobColumns(
        np.where(ids < 0, fillers, ids), columns.logprobs[..., :width], columns.selected_token_ranks
    )


def _with_each_ranks_masks(
    split: Callable[..., list[Any]], scheduler: Any, scheduler_output: Any, output: Any
) -> list[Any]:
    """Under data parallelism, tpu-inference's scheduler drops the masks as it splits the output."""
    parts = split(scheduler, scheduler_output, output)
    if (masks := output.sampling_masks) is not None:
        by_place, bounds = np.split(masks.token_ids, masks.offsets[1:-1]), masks.cu_num_generated_tokens
        for part in (part for part in parts if part.req_ids):
            indices = [output.req_id_to_index[req_id] for req_id in part.req_ids]
            places, starts = _joined([range(bounds[index], bounds[index + 1]) for index in indices])
            token_ids = np.concatenate([by_place[place] for place in places])
            part.sampling_masks = _as_masks(token_ids, np.diff(masks.offsets)[places], starts)
    return parts
