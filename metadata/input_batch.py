"""Reads vLLM's `InputBatch`, or any object with its fields. Nothing is written to it."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import DEFAULT_SAMPLING_PARAMS, HostBatch, naming_request
from tpu_spec.metadata.params import SamplingParams, output_readers

_PROCESS_KEY = secrets.token_bytes(16)
_PENALTY_FIELDS = {
    "repetition_penalty": "repetition_penalties_cpu_tensor",
    "frequency_penalty": "frequency_penalties_cpu_tensor",
    "presence_penalty": "presence_penalties_cpu_tensor",
}


def read_input_batch(
    input_batch: Any, num_rows: int, capacities: Capacities, with_filters: bool
) -> HostBatch:
    """Packs the live requests of `input_batch`. `with_filters` reads them even if all are greedy."""
    num_reqs = int(input_batch.num_reqs)
    fields = {name: field for name, field in _PENALTY_FIELDS.items() if _has(input_batch, field)}
    if with_filters or not input_batch.all_greedy:
        fields |= {name: f"{name}_cpu_tensor" for name in DEFAULT_SAMPLING_PARAMS}
    columns = {name: getattr(input_batch, field)[:num_reqs].tolist() for name, field in fields.items()}
    for name, values in columns.items():
        if len(values) < num_reqs:
            raise ValueError(f"{fields[name]} has {len(values)} rows, but {num_reqs=}.")

    batch = HostBatch(num_rows, getattr(input_batch, "vocab_size", None), capacities)
    for row in range(num_reqs):
        scalars = {name: values[row] for name, values in columns.items()}
        temperature = scalars.pop("temperature", DEFAULT_SAMPLING_PARAMS["temperature"])
        outputs = _entry(input_batch, "req_output_token_ids", row, default=())
        with naming_request(row):
            lists = _read_lists(input_batch, row)
            params = SamplingParams(temperature=0 if temperature <= 0 else temperature, **scalars, **lists)
            reads_outputs = output_readers(params)
            if reads_outputs and not _has(input_batch, "req_output_token_ids"):
                raise ValueError("penalties, bad words and min_tokens need the batch's req_output_token_ids.")
            prompt = _prompt(input_batch, row) if params.repetition_penalty != 1 else ()
            batch.add(row, params, prompt_token_ids=prompt, output_token_ids=outputs if reads_outputs else ())
        if temperature <= 0:
            batch.write(row, temperature=temperature)
        # A plain greedy row needs no position, and without one it is not copied again in each step.
        if temperature > 0 or reads_outputs:
            batch.write(row, position=int(_entry(input_batch, "num_prompt_tokens", row, 0)) + len(outputs))
    return batch


def _read_lists(input_batch: Any, row: int) -> dict[str, Any]:
    """Returns the request's parameters that the batch keeps outside its per-row tensors."""
    req_id = _entry(input_batch, "req_ids", row)
    min_tokens, stop_token_ids = _entry(input_batch, "min_tokens", row) or (0, None)
    if req_id in (getattr(input_batch, "thinking_token_budget_reqs", None) or ()):
        raise ValueError("thinking_token_budget is not in the batch's fields. Use from_params.")
    if logprob_token_ids := (getattr(input_batch, "logprob_token_ids", None) or {}).get(req_id):
        logprobs = None
    elif getattr(input_batch, "num_logprobs", None) and req_id is not None:
        logprobs = input_batch.num_logprobs.get(req_id)
    else:
        logprobs = input_batch.max_num_logprobs or None
    return {
        "seed": _seed(_entry(input_batch, "generators", row), req_id),
        "logit_bias": _entry(input_batch, "logit_bias", row),
        "allowed_token_ids": _allowed_token_ids(input_batch, row, req_id),
        "bad_words_token_ids": _entry(input_batch, "bad_words_token_ids", row),
        "min_tokens": min_tokens,
        "stop_token_ids": stop_token_ids,
        "logprobs": logprobs,
        "logprob_token_ids": logprob_token_ids,
    }


def _seed(generator: Any, req_id: Any) -> int | None:
    if generator is not None:
        return generator.initial_seed() if hasattr(generator, "initial_seed") else generator
    if req_id is None:
        return None
    # A request keeps its seed from call to call, wherever its row moves.
    digest = hashlib.blake2b(str(req_id).encode(), key=_PROCESS_KEY, digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _allowed_token_ids(input_batch: Any, row: int, req_id: Any) -> np.ndarray | None:
    restricted = getattr(input_batch, "has_allowed_token_ids", None)
    if restricted is not None and req_id is not None and req_id not in restricted:
        return None
    is_banned = _entry(input_batch, "allowed_token_ids_mask_cpu_tensor", row)
    if is_banned is None or not is_banned.any():
        return None
    return np.flatnonzero(~np.asarray(is_banned, bool))


def _prompt(input_batch: Any, row: int) -> Sequence[int]:
    if not (_has(input_batch, "token_ids_cpu") and _has(input_batch, "num_prompt_tokens")):
        raise ValueError("repetition_penalty needs the batch's token_ids_cpu and num_prompt_tokens.")
    return input_batch.token_ids_cpu[row, : int(input_batch.num_prompt_tokens[row])]


def _has(input_batch: Any, field: str) -> bool:
    return getattr(input_batch, field, None) is not None


def _entry(input_batch: Any, field: str, row: int, default: Any = None) -> Any:
    """Returns a row's entry in a field that vLLM keeps as a list or as a dict by row."""
    entries = getattr(input_batch, field) if _has(input_batch, field) else ()
    entry = entries.get(row) if isinstance(entries, dict) else entries[row] if row < len(entries) else None
    return default if entry is None else entry
