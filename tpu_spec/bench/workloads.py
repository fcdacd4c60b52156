"""The logits and requests that the sampler's benchmarks run."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np

from tpu_spec.metadata.params import SamplingParams

TEMPERATURE = 0.8
_PROMPT_LENGTH, _OUTPUT_LENGTH, _NUM_BIASES, _NUM_BAD_WORDS = 512, 128, 20, 16


def load_rows(path: Path) -> np.ndarray:  # f32[N, V]
    """Reads a model's logits from a .npy file: floats, or bfloat16 stored as uint16."""
    try:
        rows = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a readable .npy file: {error}") from None
    if not isinstance(rows, np.ndarray) or rows.ndim != 2 or not rows.size:
        raise ValueError(f"{path} must hold one array of shape (rows, vocabulary).")
    if rows.dtype != np.uint16 and rows.dtype.kind != "f":
        raise ValueError(f"{path} must hold floats, or bfloat16 bits as uint16, not {rows.dtype}.")
    return (rows.view(ml_dtypes.bfloat16) if rows.dtype == np.uint16 else rows).astype(np.float32)


def synthetic_rows(num_rows: int = 64, vocab_size: int = 32768) -> np.ndarray:  # f32[N, V]
    """Returns rows whose probabilities follow power laws, from nearly certain to open-ended."""
    rng = np.random.default_rng(0)
    ranks = np.cumsum(rng.exponential(size=(num_rows, vocab_size)), axis=1)
    return (20 - rng.uniform(1.2, 3.0, (num_rows, 1)) * np.log(ranks)).astype(np.float32)


def widen(
    rows: np.ndarray, num_rows: int, vocab_size: int, *, keep_ids: bool = False
) -> np.ndarray:  # f32[N, any] -> bf16[R, V]
    """Fills each row up with values from its own lower half, or keeps its best, and shuffles it.

    A mesh needs `keep_ids`: a tokenizer gives common tokens low ids, so the first chip holds most of them.
    """
    rng = np.random.default_rng(0)
    widened = np.empty((num_rows, vocab_size), ml_dtypes.bfloat16)
    for index in range(num_rows):
        row = rows[index % len(rows)]
        order = np.argsort(-row)
        tail = rng.choice(row[order[len(row) // 2 :]], max(vocab_size - len(row), 0))
        if keep_ids:
            widened[index] = np.concatenate([row[np.sort(order[:vocab_size])], tail])
        else:
            widened[index] = rng.permutation(np.concatenate([row[order[:vocab_size]], tail]))
    return widened


def _flat(logits: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(logits.shape, np.float32).astype(logits.dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """Rows take the `filters` in turn."""

    filters: Sequence[dict[str, Any]]
    reshape: Callable[[np.ndarray], np.ndarray] = np.asarray  # widened rows -> this case's logits
    num_outputs: int = 0  # with any, there are a prompt and all three penalties
    has_bias: bool = False
    has_bad_words: bool = False

    def with_fields(self, **fields: Any) -> Self:
        """Returns the case with these fields of `SamplingParams` in every request."""
        return dataclasses.replace(self, filters=[request | fields for request in self.filters])

    def requests(self, logits: np.ndarray) -> dict[str, Any]:  # [B, V]
        """Returns the arguments of `TPUSupportedSamplingMetadata.from_params`."""
        num_rows, vocab_size = logits.shape
        fields = [
            {"temperature": TEMPERATURE, "seed": row, **self.filters[row % len(self.filters)]}
            for row in range(num_rows)
        ]
        history: dict[str, Any] = {}
        if self.num_outputs:
            rng = np.random.default_rng(0)
            biased, prompts, outputs = (
                [_likely_and_other_ids(row, count, rng) for row in logits]
                for count in (_NUM_BIASES, _PROMPT_LENGTH, self.num_outputs)
            )
            history = {"prompt_token_ids": prompts, "output_token_ids": outputs}
            for request, ids in zip(fields, biased, strict=True):
                request.update(repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.2)
                if self.has_bias:
                    request.update(logit_bias={token: rng.normal() for token in ids})
        if self.has_bad_words:
            rng = np.random.default_rng(0)
            outputs = history.setdefault(
                "output_token_ids", [_likely_and_other_ids(row, _OUTPUT_LENGTH, rng) for row in logits]
            )
            for request, row, output in zip(fields, logits, outputs, strict=True):
                request["bad_words_token_ids"] = _bad_words(row, output, rng)
        params = [SamplingParams(**request) for request in fields]
        return {"params": params, "padded_num_reqs": num_rows, "vocab_size": vocab_size, **history}


def _likely_and_other_ids(row: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """A text tends to hold the tokens that are likely next, so a quarter are among the row's best."""
    likely = np.argpartition(-row.astype(np.float32), min(count, len(row) - 1))[:count]
    return [*rng.choice(likely, count // 4).tolist(), *rng.integers(len(row), size=count * 3 // 4).tolist()]


def _bad_words(row: np.ndarray, output: list[int], rng: np.random.Generator) -> list[list[int]]:
    """Words of one to three tokens. The output ends as every other one begins, which bans a token."""
    words = []
    for index, last in enumerate(_likely_and_other_ids(row, _NUM_BAD_WORDS, rng)):
        before = output if index % 2 else rng.integers(len(row), size=2).tolist()
        words.append([*before[len(before) - index % 3 :], last])
    return words


def top_k_case(top_k: int) -> Case:
    return Case([{"top_k": top_k, "top_p": 0.95}])


_TOP_P = {"top_p": 0.95}
CASES = {
    "greedy": Case([{"temperature": 0}]),
    "temperature": Case([{}]),
    "top-k": top_k_case(50),
    "top-p": Case([_TOP_P]),
    "extras": Case([{"top_k": 50, **_TOP_P, "logprobs": 5}], num_outputs=_OUTPUT_LENGTH, has_bias=True),
    "penalty": Case([{}], num_outputs=256),
    "penalty-top-p": Case([_TOP_P], num_outputs=256),
    "bad-words": dataclasses.replace(top_k_case(50), has_bad_words=True),
    "hot": Case([{"temperature": 1.5, **_TOP_P}]),
    "flat": Case([_TOP_P], reshape=_flat),
    "all-equal": Case([_TOP_P], reshape=np.zeros_like),
    "large-k": top_k_case(1000),
    "mixed": Case(
        [
            {"top_k": 50, **_TOP_P},
            {"temperature": 0},
            _TOP_P,
            {"temperature": 1.5, **_TOP_P},
            {"top_k": 1000, **_TOP_P},
            {},
            {"min_p": 0.05},
            {"top_k": 20, "temperature": 1.0},
        ]
    ),
}
