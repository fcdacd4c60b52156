"""The host's side of a step: it maps the runner's rows to slots, and starts the device's programs."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tpu_inference.layers.common.sharding import ShardingAxisName

from tpu_spec.integrations.vllm import parameters
from tpu_spec.integrations.vllm.histories import PADDING_SLOT
from tpu_spec.integrations.vllm.programs import ANY_DRAFT, Axes, LogprobColumns, Programs
from tpu_spec.integrations.vllm.slots import Slots

ByRank = Mapping[int, Sequence[str]]  # the ids of each data-parallel rank's requests, in row order


class Drawn(NamedTuple):
    token_ids: jax.Array  # in the runner's layout
    status: jax.Array  # i32[R]
    logprobs: LogprobColumns  # these two as in `programs.Results`
    sampling_mask: jax.Array | None
    slots: np.ndarray  # i32[R]


class Sampler:
    """One for each runner. `req_ids_dp` holds the newest step's requests."""

    def __init__(self, runner: Any) -> None:
        def present(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
            names = (names,) if isinstance(names, str) else names or ()
            return tuple(name for name in names if name in runner.mesh.shape)

        names, model, tiers = ShardingAxisName, runner.model_config, parameters.tiers(runner.vllm_config)
        self.axes = Axes(runner.mesh, *map(present, (names.ATTN_DATA, names.MLP_DATA, names.MLP_TENSOR)))
        self.programs = Programs(self.axes, tiers, model.logprobs_mode, model.return_sampling_mask)
        self.num_drafts = runner.input_batch.num_speculative_tokens
        self.max_num_reqs = runner.max_num_reqs
        self.req_ids_dp: ByRank = {rank: [] for rank in range(runner.dp_size)}
        self.slots = Slots(runner, tiers)

    def begin_step(self, req_ids_dp: ByRank, states: Mapping[str, Any], scheduled: Mapping[str, int]) -> None:
        """A request whose prompt goes on draws nothing, and has no slot. One with a slot is past that."""
        self.req_ids_dp, drew = req_ids_dp, self.slots.slot_of
        drawing = [
            req_id
            for req_ids in req_ids_dp.values()
            for req_id in req_ids
            if req_id in drew
            or states[req_id].num_computed_tokens + scheduled[req_id] >= states[req_id].num_tokens
        ]
        self.slots.assign(drawing, states)

    def slots_of_rows(self, num_rows: int) -> np.ndarray:  # i32[num_rows]
        """Each rank has an equal share of the rows, and its requests come first in it."""
        slots = np.full((len(self.req_ids_dp), num_rows // len(self.req_ids_dp)), PADDING_SLOT, np.int32)
        for rank, req_ids in self.req_ids_dp.items():
            slots[rank, : len(req_ids)] = [self.slots.slot_of.get(name, PADDING_SLOT) for name in req_ids]
        return slots.reshape(-1)

    def sample(self, logits: jax.Array) -> Drawn:  # [B, V]
        slots = self.slots_of_rows(len(logits))
        self.slots.histories, results = self.programs.sample(self.slots.histories, self.placed(logits), slots)
        return Drawn(**results._asdict(), slots=slots)

    def verify(
        self,
        logits: jax.Array,  # [T, V]: on each rank, request after request
        draft_token_ids: jax.Array,  # i32[T], likewise
        draft_counts: np.ndarray,  # i32[B]
        required_drafts: Mapping[str, Sequence[int]],
    ) -> Drawn:
        """Verifies by the coupled method, which is exact for any drafter."""
        counts = draft_counts.reshape(len(self.req_ids_dp), -1)
        rows_per_rank = len(logits) // len(counts)
        plan = self._plan(counts, rows_per_rank, required_drafts)
        table = plan.reshape(-1, plan.shape[2])
        arguments = (self.slots.histories, self.placed(logits), draft_token_ids, table)
        self.slots.histories, results = self.programs.verify(*arguments)
        indices = self._runner_layout(counts, rows_per_rank, plan.shape[1])
        arranged = results._replace(token_ids=self.programs.arrange(results.token_ids, indices))
        return Drawn(**arranged._asdict(), slots=table[:, 0])

    def placed(self, logits: jax.Array) -> jax.Array:
        """A model may shard its logits in another way than warm-up saw."""
        return logits if logits.sharding == self.axes.logits else jax.device_put(logits, self.axes.logits)

    def _plan(
        self, counts: np.ndarray, rows_per_rank: int, required_drafts: Mapping[str, Sequence[int]]
    ) -> np.ndarray:  # i32[ranks, entries, 3 + K]: the columns of `Plan`
        num_ranks = len(counts)
        # The size follows from the logits alone, so that few programs are compiled. Between ranks, one
        # more entry owns the unused rows.
        num_entries = min(rows_per_rank, self.max_num_reqs // num_ranks) + (num_ranks > 1)
        plan = np.zeros((num_ranks, num_entries, 3 + self.num_drafts), np.int32)
        plan[:, :, 0] = self.slots_of_rows(num_ranks * num_entries).reshape(num_ranks, -1)
        plan[:, :, 3:] = ANY_DRAFT
        for rank, req_ids in self.req_ids_dp.items():
            own = counts[rank, : len(req_ids)]
            plan[rank, : len(own), 1] = own + 1
            plan[rank, : len(own), 2] = rank * rows_per_rank + np.cumsum(own) - own
            if rank < num_ranks - 1:
                plan[rank, -1, 1] = rows_per_rank - own.sum() - len(own)
            for entry, req_id in enumerate(req_ids if required_drafts else ()):
                if drafts := required_drafts.get(req_id):
                    plan[rank, entry, 3 : 3 + len(drafts)] = drafts
        return plan

    def _runner_layout(self, counts: np.ndarray, rows_per_rank: int, num_entries: int) -> np.ndarray:
        """The runner wants, for each rank, the token at each draft and then each request's bonus token."""
        indices = np.full((len(counts), rows_per_rank + counts.shape[1]), -1, np.int32)
        for rank, req_ids in self.req_ids_dp.items():
            own = counts[rank, : len(req_ids)]
            firsts = (rank * num_entries + np.arange(len(own))) * (self.num_drafts + 1)
            indices[rank, : own.sum()] = np.repeat(firsts - (np.cumsum(own) - own), own) + np.arange(
                own.sum()
            )
            indices[rank, rows_per_rank : rows_per_rank + len(own)] = firsts + own
        return indices.reshape(-1)


_samplers: weakref.WeakKeyDictionary[Any, Sampler] = weakref.WeakKeyDictionary()


def sampler_of(runner: Any) -> Sampler:
    if runner not in _samplers:
        with jax.set_mesh(runner.mesh):
            _samplers[runner] = Sampler(runner)
    return _samplers[runner]
