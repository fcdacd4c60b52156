"""The public calls that are counted, and their inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from scripts.tpu_estimate import decisions, mosaic, replay
from tpu_spec import TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.bench import workloads

CALLS = ("sample", "coupled", "rejection", "block")
NUM_DRAFTS = 4
# The drafter is the target with normal noise of this size on its logits.
_DRAFTER_ERROR = 1.0


@dataclasses.dataclass(frozen=True)
class Program:
    """One executable: `sample`, or `verify` with a method."""

    call: str
    batch: int
    vocab_size: int
    dtype: str = "bfloat16"
    logprobs_mode: str = "raw"
    gives_masks: bool = False

    @property
    def num_rows(self) -> int:
        return self.batch if self.call == "sample" else self.batch * (NUM_DRAFTS + 1)

    def __call__(self, arguments: dict[str, Any], implementation: str | None = None) -> Any:
        function = sample if self.call == "sample" else functools.partial(verify, method=self.call)
        if self.gives_masks:  # the package that `calibrate` runs has no such keyword
            function = functools.partial(function, return_sampling_mask=True)
        return function(**arguments, logprobs_mode=self.logprobs_mode, implementation=implementation)

    def counter(self, rows: np.ndarray) -> Callable[[workloads.Case], replay.Work]:  # f32[N, any]
        """Returns a function that counts the work of a case on a model's rows."""
        with decisions.tagging():
            kernels = replay.Replay(mosaic.kernels_of(mosaic.lower("v5e", self, self.shapes())))
        record = decisions.recorder(functools.partial(self, implementation="pallas"), [self.shapes()])
        widened = workloads.widen(rows, self.num_rows, self.vocab_size)
        # A sampling mask needs a kept set's edge, and leaves its mass unused.
        return lambda case: kernels.count(record(self.arguments(widened, case)), may_drop=self.gives_masks)

    def shapes(self) -> dict[str, Any]:
        def logits(*positions: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.batch, *positions, self.vocab_size), self.dtype)

        # By the public call, since `calibrate` runs this beside an older package.
        meta = TPUSupportedSamplingMetadata.from_params([], self.batch, self.vocab_size)
        shapes = {
            "meta": jax.eval_shape(lambda: meta),
            "positions": jax.ShapeDtypeStruct((self.batch,), np.int32),
        }
        if self.call == "sample":
            return {**shapes, "logits": logits()}
        return {
            **shapes,
            "target_logits": logits(NUM_DRAFTS + 1),
            "draft_token_ids": jax.ShapeDtypeStruct((self.batch, NUM_DRAFTS), np.int32),
            "draft_logits": None if self.call == "coupled" else logits(NUM_DRAFTS),
        }

    def arguments(self, widened: np.ndarray, case: workloads.Case) -> dict[str, Any]:  # [num_rows, V]
        logits = case.reshape(widened).astype(self.dtype).reshape(self.batch, -1, self.vocab_size)
        meta = TPUSupportedSamplingMetadata.from_params(**case.requests(logits[:, 0]))
        arguments = {"meta": meta, "positions": np.zeros(self.batch, np.int32)}
        if self.call == "sample":
            return {**arguments, "logits": logits[:, 0]}
        error = np.random.default_rng(0).standard_normal(logits[:, :-1].shape, np.float32)
        drafter = (logits[:, :-1] + _DRAFTER_ERROR * error).astype(self.dtype)
        drafts = [
            sample(drafter[:, i], meta, arguments["positions"] + i).token_ids for i in range(NUM_DRAFTS)
        ]
        return {
            **arguments,
            "target_logits": logits,
            "draft_token_ids": np.stack(drafts, axis=1),
            "draft_logits": None if self.call == "coupled" else drafter,
        }
