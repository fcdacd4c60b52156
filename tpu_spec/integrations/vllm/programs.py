"""What a step runs on the device. Nothing here imports vLLM, so it also compiles for a TPU that is absent."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.core.results import SampleOutput
from tpu_spec.integrations.vllm.histories import PADDING_SLOT, append
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, with_settings
from tpu_spec.proposers.drafts import fit_vocabulary
from tpu_spec.sampler import api
from tpu_spec.serving.table import Table

ANY_DRAFT = -2


@dataclasses.dataclass(frozen=True)
class Axes:
    """The runner's mesh, and the axes of it that split each dimension."""

    mesh: Mesh
    ranks: tuple[str, ...]  # the requests, by data-parallel rank
    rows: tuple[str, ...]  # the rows of logits
    vocab: tuple[str, ...]

    @functools.cached_property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def by_rank(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.ranks))

    @functools.cached_property
    def logits(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.rows, self.vocab))

    def sample(self, logits: jax.Array, rows: Table) -> SampleOutput:
        return api.sample(logits, rows.meta, mesh=self.mesh, vocab_axis=self.vocab)

    def draft(self, rows: Table, logits: jax.Array) -> tuple[Table, jax.Array]:  # i32[B]
        """Draws as the target will, and returns the rows as they are if the drafts are accepted."""
        if logits.shape[1] < (rows.meta.vocab_size or 0):  # cutting them would move logits between chips
            logits = fit_vocabulary(logits, rows.meta)
        # The runner needs a draft for every row, and any token is a valid one.
        token_ids = jnp.maximum(self.sample(logits, rows).token_ids, 0)
        return rows.appended(token_ids[:, None]), token_ids


class Plan(NamedTuple):
    """A speculative step's requests, in the order of their rows of logits. It travels as one table."""

    slots: jax.Array  # i32[R]
    num_rows: jax.Array  # i32[R]: one more than its drafts
    first_draft: jax.Array  # i32[R]: an index into the step's drafts
    required_drafts: jax.Array  # i32[R, K]: a draft that differs counts as none. `ANY_DRAFT` fits all.

    @classmethod
    def of(cls, table: jax.Array) -> "Plan":  # i32[R, 3 + K]
        return cls(table[:, 0], table[:, 1], table[:, 2], table[:, 3:])

    def drafts(self, draft_token_ids: jax.Array) -> jax.Array:  # i32[T] -> i32[R, K]
        offsets = jnp.arange(self.required_drafts.shape[1])[None]
        drafts = jnp.take(draft_token_ids, self.first_draft[:, None] + offsets, mode="clip")
        fits = (self.required_drafts == ANY_DRAFT) | (self.required_drafts == drafts)
        return jnp.where(fits & (offsets + 1 < self.num_rows[:, None]), drafts, -1)


class Programs:
    """One executable of each for each number of rows. A row that fails gives the token 0, and its status."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.sample = jax.jit(self.sample_step, donate_argnums=0, out_shardings=axes.whole)
        self.verify = jax.jit(self.verify_step, donate_argnums=0, out_shardings=axes.whole)
        self.arrange = jax.jit(self.arrange_tokens, out_shardings=axes.by_rank)
        whole_rows = NamedSharding(axes.mesh, PartitionSpec(axes.ranks, None))
        self.process = jax.jit(self.process_step, out_shardings=whole_rows)
        self.process_drafted = jax.jit(self.process_drafted_step, out_shardings=axes.logits)

    def sample_step(
        self, histories: Table, logits: jax.Array, slots: jax.Array
    ) -> tuple[Table, jax.Array, jax.Array]:  # i32[B] tokens and status
        drawn = self.axes.sample(logits, histories.take(slots))
        token_ids = jnp.maximum(drawn.token_ids, 0)
        status = jnp.where(slots == PADDING_SLOT, 0, drawn.status)
        return append(histories, slots, token_ids[:, None]), token_ids, status

    def verify_step(
        self, histories: Table, logits: jax.Array, draft_token_ids: jax.Array, table: jax.Array
    ) -> tuple[Table, jax.Array, jax.Array]:  # i32[R, K + 1] tokens, i32[R] status
        plan = Plan.of(table)
        rows = histories.take(plan.slots)
        result = api.verify(
            logits,
            plan.drafts(draft_token_ids),
            rows.meta,
            cu_num_logits=jnp.pad(jnp.cumsum(plan.num_rows), (1, 0)),
            mesh=self.axes.mesh,
            vocab_axis=self.axes.vocab,
        )
        is_next = jnp.arange(result.token_ids.shape[1])[None] == result.num_sampled[:, None]
        token_ids = jnp.where(is_next & (result.status != 0)[:, None], 0, result.token_ids)
        return append(histories, plan.slots, token_ids), token_ids, result.status

    @staticmethod
    def arrange_tokens(token_ids: jax.Array, indices: jax.Array) -> jax.Array:
        """Picks from the flattened tokens. The index -1 gives -1."""
        return jnp.where(indices >= 0, token_ids.reshape(-1)[indices], -1)

    def process_step(self, histories: Table, logits: jax.Array, slots: jax.Array) -> jax.Array:
        """Returns the logits that `--logprobs-mode processed_logprobs` describes."""
        return self.processed(logits, histories.take(slots).meta)

    def process_drafted_step(
        self, histories: Table, logits: jax.Array, draft_token_ids: jax.Array, table: jax.Array
    ) -> jax.Array:
        """The same under speculation, where each row has seen the drafts before it."""
        plan, row_ids = Plan.of(table), jnp.arange(len(logits))
        ends = jnp.cumsum(plan.num_rows)
        request = jnp.sum(row_ids[:, None] >= ends[None, :-1], axis=1)
        drafts, offset = plan.drafts(draft_token_ids)[request], row_ids - (ends - plan.num_rows)[request]
        seen = jnp.where(jnp.arange(drafts.shape[1])[None] < offset[:, None], drafts, -1)
        return self.processed(logits, histories.take(plan.slots[request]).meta.advance(seen))

    def processed(self, logits: jax.Array, meta: TPUSupportedSamplingMetadata) -> jax.Array:  # f32[B, V]
        spec = PartitionSpec(self.axes.ranks, None)
        on_each_rank = jax.shard_map(
            _processed_rows, mesh=self.axes.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        return on_each_rank(logits, meta)


def _processed_rows(logits: jax.Array, meta: TPUSupportedSamplingMetadata) -> jax.Array:
    """As in vLLM, a greedy row keeps every token."""
    temperature = settings_of(meta).temperature
    rows = api.processed_logits(
        logits, with_settings(meta, temperature=jnp.where(temperature > 0, temperature, 1.0))
    )
    return jnp.pad(rows, ((0, 0), (0, logits.shape[1] - rows.shape[1])), constant_values=-jnp.inf)
