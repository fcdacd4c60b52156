"""Tries a `dense_cache_model` in the passes that an engine will make, before it serves."""

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_spec.models import agreement
from tpu_spec.models.dense_cache import DenseForward
from tpu_spec.models.interface import Model, PagedBatch

# Token by token, the model sees the same passes at any width, and a long reference would take long.
_TOKEN_BY_TOKEN_WIDTH, _TOKEN_BY_TOKEN_LENGTH = 4, 128
_NARROW_TYPE = re.compile(r":(b?f16|f8\w*|[iu][48])\[")
_logger = logging.getLogger("tpu_spec")


def checked(model: Model, *, max_model_len: int, block_size: int, widths: Collection[int]) -> Model:
    """Returns the model in a form that agrees with its plain forward. One with a paged cache is left alone.

    Args:
        model: with automatic axes.
        max_model_len: the longest sequence that it will serve.
        block_size: of its cache.
        widths: the numbers of tokens in its passes.

    Raises:
        ValueError: if no form agrees.
    """
    if not isinstance(model.forward, DenseForward):
        return model
    with jax.set_mesh(model.mesh) if model.mesh else contextlib.nullcontext():
        trials = _Trials(model, model.forward, max_model_len, block_size)
        fault = None if model.forward.token_by_token else trials.find_fault(model.forward, sorted({*widths}))
        if fault is None and not model.forward.token_by_token:
            return model
        last_fault = trials.find_fault(trials.by_token, [_TOKEN_BY_TOKEN_WIDTH])
    if last_fault:
        raise ValueError(
            f"The forward of this dense_cache_model cannot be served, even token by token: {last_fault}."
            " It must follow `positions` and the mask, write each token at its position, and read nothing"
            " from the length of the cache."
        )
    if fault:
        _logger.warning("The model runs token by token, which is slow on prompts and drafts: %s.", fault)
    return dataclasses.replace(model, forward=trials.by_token)


class _Trials:
    """Each run of two passes starts from the plain pass's cache, so the far end costs no long prefill."""

    def __init__(self, model: Model, plain: DenseForward, length: int, block_size: int) -> None:
        self.by_token = dataclasses.replace(plain, token_by_token=True)
        self._model, self._plain, self._length, self._block_size = model, plain, length, block_size
        longest = _TOKEN_BY_TOKEN_LENGTH if plain.token_by_token else agreement.LONGEST_PLAIN_PASS
        self._plain_length = min(length, longest)
        self._pages = model.cache_shape(-(-length // block_size), block_size)
        whole = model.mesh and NamedSharding(model.mesh, PartitionSpec())
        jit = functools.partial(jax.jit, out_shardings=(whole, [x.sharding for x in self._pages]))
        self._run_plain, self._run_pass = jit(self._plain_pass), jit(self._paged_pass, static_argnums=0)
        traced = self._run_plain.trace(model.params, np.zeros(self._plain_length, np.int32))
        # An accelerator multiplies float32 in fewer bits, and a model may round inside whatever its weights.
        is_coarse = jax.default_backend() != "cpu" or _NARROW_TYPE.search(str(traced.jaxpr))
        self._rounding = max(
            agreement.COARSE_ROUNDING if is_coarse else agreement.FINE_ROUNDING,
            *(float(jnp.finfo(x.dtype).eps) if _is_float(x) else 0 for x in self._pages),
        )

    def find_fault(self, form: DenseForward, widths: list[int]) -> str | None:
        return agreement.find_disagreement(
            functools.partial(self._trial, form, widths),
            vocab_size=self._model.vocab_size,
            length=self._length,
            rounding=self._rounding,
        )

    def _trial(self, form: DenseForward, widths: list[int], text: np.ndarray) -> agreement.Trial:
        near = text[: self._plain_length]
        logits, pages = self._run_plain(self._model.params, near)
        places, expected, served, disturbed = [], [], [], []
        for width in widths:
            reach = width + -(-width // 2)  # so that the second pass hangs over the end
            runs = [(near, start) for start in sorted({0, len(near) // 2, max(len(near) - reach, 0)})]
            if len(text) > len(near) and not form.token_by_token:
                runs.append((text, max(len(text) - reach, 0)))
            for tokens, start in runs:
                run = functools.partial(self._two_passes, pages, tokens, start, width)
                served.append(run(form, 0))
                disturbed.append(run(form, self._rounding))
                stop = start + len(served[-1])
                places += [(1 if form.token_by_token else width, x) for x in range(start, stop)]
                # Past the plain pass, the plainest is a token at a time from the same cache.
                expected.append(np.asarray(logits)[start:stop] if tokens is near else run(self.by_token, 0))
        plain, ours = np.concatenate(expected), np.concatenate(served)
        return agreement.Trial(places, plain, ours, ours, np.concatenate(disturbed))

    def _two_passes(
        self, pages: Any, text: np.ndarray, first: int, width: int, form: DenseForward, disturbance: float
    ) -> np.ndarray:  # f32[up to 2 * width, columns]
        """The second pass reads what the first one wrote."""
        rows = []
        for start in range(first, len(text), width)[:2]:
            tokens = text[start : start + width]
            inputs = np.pad(tokens, (0, width - len(tokens))), np.int32(start), np.int32(len(tokens))
            step = np.float32(0 if 0 < first < start else disturbance)  # once, when there is a cache
            logits, pages = self._run_pass(form, self._model.params, pages, step, *inputs)
            rows.append(np.asarray(logits)[: len(tokens)])
        return np.concatenate(rows)

    def _plain_pass(self, params: Any, token_ids: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """The whole text in a cache of just its length, whose entries are then repeated to fill the pages."""
        empty = [jnp.zeros((len(token_ids), *x.shape[2:]), x.dtype) for x in self._pages]
        output, entries = self._plain.run(params, empty, token_ids, jnp.int32(0))
        sources = np.arange(self._pages[0].shape[0] * self._block_size).reshape(-1, self._block_size)
        return self._logits(params, output.hidden), [x[sources % len(token_ids)] for x in entries]

    def _paged_pass(
        self,
        form: DenseForward,
        params: Any,
        pages: list[jax.Array],
        disturbance: jax.Array,  # f32[]
        token_ids: jax.Array,  # i32[Q]
        start: jax.Array,  # i32[]
        num_tokens: jax.Array,  # i32[]
    ) -> tuple[jax.Array, list[jax.Array]]:
        def disturb(x: jax.Array) -> jax.Array:
            factors = 1 + disturbance * agreement.random_signs((1, *x.shape[1:]))
            return (x.astype(jnp.float32) * factors).astype(x.dtype) if _is_float(x) else x

        table, sizes = jnp.arange(len(pages[0])), {"width": len(token_ids), "block_size": self._block_size}
        batch = PagedBatch.of(start[None], num_tokens[None], table[None], **sizes)
        output, pages = form(params, [*map(disturb, pages)], token_ids[None], batch)
        return self._logits(params, output.hidden[0]), pages

    def _logits(self, params: Any, hidden: jax.Array) -> jax.Array:  # [N, H] -> f32[N, columns]
        columns = agreement.compared_columns(self._model.vocab_size)
        return self._model.logits(params, hidden)[:, columns].astype(jnp.float32)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
