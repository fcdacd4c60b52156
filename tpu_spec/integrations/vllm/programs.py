"""What a step runs on the device. Nothing here imports vLLM, so it also compiles for a TPU that is absent."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.core.results import Logprobs, SampleOutput
from tpu_spec.integrations.vllm.histories import PADDING_SLOT, Tiers, append, read, take
from tpu_spec.metadata.sampling_metadata import settings_of, with_settings
from tpu_spec.proposers.drafts import fit_vocabulary
from tpu_spec.runtime.prompt_logprobs import score_tokens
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

    def sample(self, logits: jax.Array, rows: Table, **outputs: Any) -> SampleOutput:
        return api.sample(logits, rows.meta, mesh=self.mesh, vocab_axis=self.vocab, **outputs)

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


class LogprobColumns(NamedTuple):
    """Logprobs as vLLM lays them out: the token's own comes first, and then those of the listed ids."""

    logprob_token_ids: Any  # i32[..., 1 + N]; -1 where the list has ended
    logprobs: Any  # f32[..., 1 + N]
    selected_token_ranks: Any  # i32[...]

    @classmethod
    def of(cls, token_ids: jax.Array, logprobs: Logprobs) -> Self:
        ids = jnp.concatenate([token_ids[..., None], logprobs.top_token_ids], axis=-1)
        values = jnp.concatenate([logprobs.sampled[..., None], logprobs.top_logprobs], axis=-1)
        return cls(ids, values, logprobs.rank)


class Results(NamedTuple):
    """For each of R requests, and under speculation each of its K + 1 places."""

    token_ids: jax.Array  # i32[R] or i32[R, K + 1]; a row that fails gives the token 0
    status: jax.Array  # i32[R]
    logprobs: LogprobColumns
    sampling_mask: jax.Array | None  # i32[..., capacity]


class Programs:
    """One executable of each for each number of rows, whatever the requests ask for."""

    def __init__(self, axes: Axes, tiers: Tiers, logprobs_mode: str, return_sampling_mask: bool) -> None:
        """`logprobs_mode` is vLLM's name for it."""
        self.axes, self.tiers = axes, tiers
        self.outputs: dict[str, Any] = {
            "logprobs_mode": "raw" if logprobs_mode == "raw_logprobs" else logprobs_mode,
            "return_sampling_mask": return_sampling_mask,
        }
        self.sample = jax.jit(self.sample_step, donate_argnums=0, out_shardings=axes.whole)
        self.verify = jax.jit(self.verify_step, donate_argnums=0, out_shardings=axes.whole)
        self.arrange = jax.jit(self.arrange_tokens, out_shardings=axes.by_rank)
        self.score = jax.jit(self.score_prompts, static_argnums=(0, 1, 2), out_shardings=axes.whole)

    def sample_step(self, histories: Table, logits: jax.Array, slots: jax.Array) -> tuple[Table, Results]:
        sample = functools.partial(self.axes.sample, logits, **self.outputs)
        drawn = read(histories, slots, self.tiers, 1, sample)
        token_ids = jnp.maximum(drawn.token_ids, 0)
        status = jnp.where(slots == PADDING_SLOT, 0, drawn.status)
        results = Results(
            token_ids, status, LogprobColumns.of(token_ids, drawn.logprobs), drawn.sampling_mask
        )
        return append(histories, slots, self.tiers, token_ids[:, None]), results

    def verify_step(
        self, histories: Table, logits: jax.Array, draft_token_ids: jax.Array, table: jax.Array
    ) -> tuple[Table, Results]:
        plan = Plan.of(table)
        drafts, starts = plan.drafts(draft_token_ids), jnp.pad(jnp.cumsum(plan.num_rows), (1, 0))

        def verify(rows: Table) -> Any:
            on_mesh: dict[str, Any] = {"mesh": self.axes.mesh, "vocab_axis": self.axes.vocab}
            return api.verify(logits, drafts, rows.meta, cu_num_logits=starts, **on_mesh, **self.outputs)

        drawn = read(histories, plan.slots, self.tiers, drafts.shape[1] + 1, verify)
        is_next = jnp.arange(drawn.token_ids.shape[1])[None] == drawn.num_sampled[:, None]
        token_ids = jnp.where(is_next & (drawn.status != 0)[:, None], 0, drawn.token_ids)
        logprobs = LogprobColumns.of(token_ids, drawn.logprobs)
        results = Results(token_ids, drawn.status, logprobs, drawn.sampling_mask)
        return append(histories, plan.slots, self.tiers, token_ids), results

    @staticmethod
    def arrange_tokens(token_ids: jax.Array, indices: jax.Array) -> jax.Array:
        """Picks from the flattened tokens. The index -1 gives -1."""
        return jnp.where(indices >= 0, token_ids.reshape(-1)[indices], -1)

    def rows_to_draft(self, histories: Table, slots: jax.Array, num_drafts: int) -> Table:
        """A draft needs no logprobs. Nor need it be exact, so only the first tier's outputs are penalised."""
        capacities = dataclasses.replace(self.tiers[0], max_logprobs=1)
        meta, room = take(histories, slots, capacities).meta, capacities.max_distinct_output_tokens
        num_distinct = jnp.minimum(settings_of(meta).num_distinct_outputs, max(room - num_drafts, 0))
        none = jnp.full(len(slots), -1, jnp.int32)
        return Table(with_settings(meta, num_distinct_outputs=num_distinct, num_logprobs=none))

    def score_prompts(
        self,
        compute_logits: Callable[..., jax.Array],  # the runner's
        vocab_size: int,
        max_top: int,
        weights: Any,
        lora_metadata: Any,
        hidden_states: jax.Array,  # [T, H]
        token_ids: jax.Array,  # i32[T]: what each position is to predict
        num_top: jax.Array,  # i32[]
    ) -> LogprobColumns:
        """As in vLLM, nothing is processed here in any mode."""

        def logits_of(states: jax.Array) -> jax.Array:
            logits = compute_logits(weights, states, lora_metadata)
            return jnp.where(jnp.arange(logits.shape[1]) < vocab_size, logits, -jnp.inf)

        inputs = hidden_states[None], token_ids[None], jnp.full((1, len(token_ids)), num_top)
        normalises = not self.outputs["logprobs_mode"].endswith("logits")
        scores = score_tokens(logits_of, *inputs, max_top, normalises=normalises)
        columns = LogprobColumns.of(token_ids, jax.tree.map(lambda x: x[0], scores))
        return columns._replace(logprob_token_ids=jnp.maximum(columns.logprob_token_ids, 0))
