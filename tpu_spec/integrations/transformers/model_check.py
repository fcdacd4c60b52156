"""Tries a `transformers` model in the passes that the decoder will make, before it serves."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tpu_spec.integrations.transformers.causal_lm import CausalLM, cache_keyword
from tpu_spec.models import agreement
from tpu_spec.serving import SpeculativeLoop
from tpu_spec.serving.dense import Pass
from tpu_spec.torch import tensors


def check_passes(model: Any, loop: SpeculativeLoop, sync: Callable[[], None]) -> None:
    """Refuses a model whose logits there are not those of its plain forward. `sync` ends a lazy graph."""
    trials, length = _Trials(model, loop, sync), loop.max_model_len
    refusal = f"{type(model).__name__} cannot be decoded with max_model_len={length}"
    try:
        fault = agreement.find_disagreement(
            trials.run, vocab_size=loop.vocab_size, length=length, rounding=trials.rounding
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model fails in its own way on a cache or a mask that it did not expect
        raise ValueError(f"{refusal}: a trial pass raised {type(error).__name__}: {error}") from error
    if fault:
        raise ValueError(
            f"{refusal}: {fault}. The model must take its positions from position_ids, counted from 0, and"
            " what it attends to from the mask. SamplingLogitsProcessor works with its own generate."
        )


class _Trials:
    def __init__(self, model: Any, loop: SpeculativeLoop, sync: Callable[[], None]) -> None:
        self._model, self._loop, self._sync = model, loop, sync
        # The decoder's rows stand at different positions, and two are enough to show whether they may.
        self._num_rows = min(loop.max_num_seqs, 2)
        self.rounding = agreement.FINE_ROUNDING if _is_float32(model) else agreement.COARSE_ROUNDING

    def run(self, text: np.ndarray) -> agreement.Trial:
        length, width, chunk = len(text), self._loop.num_speculative_tokens + 1, self._loop.prefill_chunk_size
        target = CausalLM(self._model, 1, length)
        chunks = range(0, length, chunk)
        prefilled = [self._pass(target, text, [x], chunk, last_only=True) for x in chunks]
        places = [(chunk, min(x + chunk, length) - 1) for x in chunks]

        # The last step hangs over the end. What lies past a step in the cache is like rejected drafts.
        starts = np.reshape([1, max(length - width, 1), length // 2, length - 1], (-1, self._num_rows))
        places += [(width, x) for start in starts.flat for x in range(length)[start : start + width]]

        def steps() -> np.ndarray:
            return np.concatenate([self._pass(target, text, x, width, last_only=False) for x in starts])

        target.change_cache(lambda entries: entries.repeat(self._num_rows, 1, 1, 1))
        stepped = steps()
        target.change_cache(self._disturbed)
        disturbed = steps()
        plain = self._plain_logits(text, np.array([position for _, position in places]))
        return agreement.Trial(places, plain, np.concatenate([*prefilled, stepped]), stepped, disturbed)

    def _pass(
        self, target: CausalLM, text: np.ndarray, starts: Any, width: int, *, last_only: bool
    ) -> np.ndarray:  # f32[real tokens, or one a row, columns]
        token_ids = np.stack([np.pad(text, (0, width))[start : start + width] for start in starts])
        counts = np.minimum(len(text) - np.array(starts), width)
        tokens = Pass(*map(self._tensor, (token_ids, starts, counts)))
        logits = self._on_host(target(tokens, last_only=last_only)[0])
        return logits[np.arange(logits.shape[1]) < counts[:, None]]

    def _plain_logits(self, text: np.ndarray, positions: np.ndarray) -> np.ndarray:  # f32[N, columns]
        """The model gets nothing but the tokens, and for a text of several passes its own cache."""
        size, keyword = agreement.LONGEST_PLAIN_PASS, cache_keyword(self._model)
        cache: dict[str, Any] = {}
        found: dict[int, np.ndarray] = {}
        for start in range(0, len(text), size):
            rows = np.unique([0, *(positions[positions // size == start // size] - start)])
            pick = functools.partial(_pick_rows, self._tensor(rows).long())
            with torch.no_grad(), self._model.get_output_embeddings().register_forward_pre_hook(pick):
                token_ids = self._tensor(text[None, start : start + size]).long()
                output = self._model(input_ids=token_ids, use_cache=len(text) > size, **cache)
            if len(text) > size:
                cache = {keyword: output[keyword]}
            found.update(zip(rows + start, self._on_host(output.logits)[0], strict=True))
        return np.stack([found[position] for position in positions])

    def _disturbed(self, entries: torch.Tensor) -> torch.Tensor:  # [B, heads, L, D]
        factors = 1 + self.rounding * agreement.random_signs(entries.shape[2:])
        return (entries * tensors.from_numpy(factors, entries.device)).to(entries.dtype)

    def _tensor(self, values: Any) -> torch.Tensor:
        return tensors.from_numpy(np.asarray(values, np.int32), self._model.device)

    def _on_host(self, logits: torch.Tensor) -> np.ndarray:  # [B, Q, >=V] -> f32[B, Q, columns]
        logits = logits[..., agreement.compared_columns(self._loop.vocab_size)].float()
        self._sync()
        return tensors.to_numpy(logits)


def _pick_rows(rows: torch.Tensor, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Spares the LM head the other rows, whose logits may take gigabytes."""
    return inputs[0].index_select(1, rows)


def _is_float32(model: Any) -> bool:
    """Whether all its arithmetic is. An accelerator may multiply float32 in fewer bits."""
    is_exact = model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return is_exact and all(x.dtype in (torch.float32, torch.float64) for x in model.parameters())
