"""One description of a call, which every back end takes. `sample` is `verify` with no drafts."""

import dataclasses
from typing import Any, NamedTuple

# The bound on a call's temporaries, unless it states its own.
DEFAULT_CHUNK_BYTES = 192 << 20
METHODS = ("coupled", "rejection", "block")
# The last three are vLLM's, and mean what they do there.
LOGPROBS_MODES = ("raw", "processed", "processed_logprobs", "raw_logits", "processed_logits")


class Call(NamedTuple):
    """The arrays of a call, with their shapes checked: JAX arrays, or for Triton torch tensors too."""

    logits: Any  # [B, >=V] for `sample`; [B, K + 1, >=V]; or with `cu_num_logits` [R, >=V]
    meta: Any  # a `TPUSupportedSamplingMetadata` of B requests
    positions: Any  # i32[B]
    grammar_bitmask: Any = None  # i32[..., >=V / 32], one mask per row of logits
    stream: Any = None  # i32[B]; None is 0
    drafts: Any = None  # i32[B, K]; None for `sample`
    draft_logits: Any = None  # [B, K, >=V]; None for "coupled", and when K = 0
    cu_num_logits: Any = None  # i32[B + 1]
    in_prefill: Any = None  # bool[B]

    @property
    def num_requests(self) -> int:
        return len(self.positions)

    @property
    def num_drafts(self) -> int:
        return 0 if self.drafts is None else self.drafts.shape[1]

    def mask_capacity(self, options: "Options") -> int | None:
        """Returns the width of a sampling mask, or None if the call gives none."""
        return self.meta.capacities.max_sampling_mask if options.return_sampling_mask else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What is fixed when a call is compiled."""

    vocab_size: int
    logprobs_mode: str = "raw"
    return_sampling_mask: bool = False
    max_chunk_bytes: int = DEFAULT_CHUNK_BYTES
    method: str | None = None  # None for `sample`
    gives_logits: bool = False  # for `processed_logits`
    is_draft: bool = False  # a `sample` that wants no logprobs, and has no grammar
    keeps_logits: bool = False  # for a draft: also give the logits that it was drawn from

    @property
    def logprobs_are_processed(self) -> bool:
        return self.logprobs_mode.startswith("processed")

    @property
    def logprobs_are_logits(self) -> bool:
        return self.logprobs_mode.endswith("logits")

    @property
    def greedy_logprobs_keep_all(self) -> bool:
        """Whether a greedy row's processed logprobs describe all its adjusted logits, and not one token."""
        return self.logprobs_mode in ("processed_logprobs", "processed_logits")
