"""The n-gram drafter has room for one rank's requests, but under data parallelism it drafts for all ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tpu_inference.runner.tpu_runner import TPUModelRunner

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(TPUModelRunner, "_init_speculative_decoding", _make_room)


def _make_room(init: Callable[..., None], runner: Any) -> None:
    """Compiled code fills these arrays with no check of their bounds."""
    init(runner)
    if runner.speculative_config and runner.speculative_config.method == "ngram":
        drafter = runner.drafter
        drafter.valid_ngram_draft = np.zeros((runner.max_num_reqs, drafter.k), np.int32)
        drafter.valid_ngram_num_drafts = np.zeros(runner.max_num_reqs, np.int32)
