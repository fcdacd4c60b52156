"""The calls that `tpu-spec bench sample` times, with their arrays still on the host."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpu_spec.bench import workloads
from tpu_spec.core.call import METHODS

NUM_DRAFTS = 4
# `sample` on as many rows as `verify` has.
VERIFY_BASELINE = "rows-of-verify"
# What a trainer asks of `sample`: the case that each adds to, its requests' fields, and the call's options.
ROLLOUT_CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "processed-logprobs": ("top-p", {"logprobs": 0}, {"logprobs_mode": "processed"}),
    "masks": ("top-k", {}, {"return_sampling_mask": True}),
    "large-k-masks": ("large-k", {}, {"return_sampling_mask": True}),
}
CASE_NAMES = (*workloads.CASES, *ROLLOUT_CASES, VERIFY_BASELINE, *METHODS)
OURS, FLOOR, SORTING = "tpu-spec", "one read", "sorting"
# On CUDA those are times in a graph. These say what an ordinary call costs.
EAGER, IN_JIT, EAGER_PEER = "tpu-spec eager", "tpu-spec jax.jit", "fastest peer eager"
_DISTINCT_ROWS = 64


class Task(NamedTuple):
    case: str
    batch_size: int
    logits: np.ndarray  # bf16[B, V], or for `verify` [B, K + 1, V]
    requests: dict[str, Any]  # for `from_params`
    drafts: np.ndarray | None = None  # i32[B, K]
    draft_logits: np.ndarray | None = None  # bf16[B, K, V]

    @property
    def only_filters(self) -> bool:
        """Whether a sampler that takes a temperature and filters, and gives tokens, does all of the work."""
        case = workloads.CASES.get(self.case)
        return case is not None and not case.num_outputs and not case.has_bad_words

    @property
    def options(self) -> dict[str, Any]:
        """The call's keywords that are known when it compiles."""
        if self.case in METHODS:
            return {"method": self.case}
        return ROLLOUT_CASES[self.case][2] if self.case in ROLLOUT_CASES else {}

    def columns(self) -> list[np.ndarray]:  # each [B]
        dtypes = {"temperature": "float32", "top_k": "int32", "top_p": "float32", "min_p": "float32"}
        params = self.requests["params"]
        return [np.array([getattr(each, name) for each in params], dtype) for name, dtype in dtypes.items()]


def tasks(
    rows: np.ndarray,
    cases: Sequence[str],
    batch_sizes: Sequence[int],
    vocab_size: int,
    *,
    keep_ids: bool = False,
) -> Iterator[Task]:
    pool = workloads.widen(rows, _DISTINCT_ROWS, vocab_size, keep_ids=keep_ids)
    for name in cases:
        baseline, fields, _ = ROLLOUT_CASES.get(name, (name, {}, {}))
        case = workloads.CASES.get(baseline, workloads.CASES["top-k"]).with_fields(**fields)
        target = case.reshape(pool)
        drafter, drafts = _drafter_for(target) if name in METHODS else (target, target)
        for batch_size in batch_sizes:
            num_rows = batch_size * (1 if baseline in workloads.CASES else NUM_DRAFTS + 1)
            picks: np.ndarray = np.arange(num_rows) % len(pool)
            if name not in METHODS:
                logits = target[picks]
                yield Task(name, batch_size, logits, case.requests(logits))
                continue
            picks = picks.reshape(batch_size, -1)
            logits, draft_logits = target[picks], None if name == "coupled" else drafter[picks[:, :-1]]
            yield Task(
                name, batch_size, logits, case.requests(logits[:, 0]), drafts[picks[:, :-1]], draft_logits
            )


def _drafter_for(target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [N, V] -> [N, V], i32[N]
    """Returns logits that are off by a nat or so, and a draw from each row."""
    rng = np.random.default_rng(1)
    logits = (target + rng.standard_normal(target.shape, np.float32)).astype(target.dtype)
    gumbel = -np.log(rng.standard_exponential(target.shape, np.float32) + np.float32(1e-30))
    scores = logits.astype(np.float32) / workloads.TEMPERATURE + gumbel
    return logits, scores.argmax(axis=1).astype(np.int32)
