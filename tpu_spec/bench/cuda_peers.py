"""Other samplers on torch CUDA tensors, from logits and per-row parameters to tokens.

Each function returns every documented way that its package has for the batch. The fastest one is reported.
"""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch

from tpu_spec.bench.sampler_tasks import SORTING, VERIFY_BASELINE, Task

Path = Callable[[int], Any]  # takes the step's number
_CAKE_MAX_K = 1024


class _Columns:
    """Per-row tensors. As in vLLM, a filter that no row uses is None, and a top-k that is off is V."""

    def __init__(self, task: Task, logits: Any, positions: list[Any]) -> None:
        temperature, top_k, top_p, min_p = (torch.tensor(x, device=logits.device) for x in task.columns())
        is_greedy = temperature == 0
        kept = torch.where(is_greedy, 1, torch.where(top_k > 0, top_k, logits.shape[-1]))
        self.temperature = torch.where(is_greedy, 1.0, temperature)
        self.top_k: Any = kept if top_k.any() else None  # 1 for a greedy row among random ones
        self.top_p: Any = top_p if (top_p < 1).any() else None
        self.min_p = min_p
        self.has_top_p_alone = bool(((top_p < 1) & (kept >= logits.shape[-1])).any())
        self.largest_k = int(kept.max())
        self.is_greedy = bool(is_greedy.all())
        self.positions = positions  # for each step


def installed(task: Task, logits: Any, positions: list[Any]) -> dict[str, Callable[[], list[Path]]]:
    """Returns, for each peer that can do all of the task, a function that imports it and gives its paths."""
    if task.drafts is not None or task.case == VERIFY_BASELINE:
        return {}
    columns = _Columns(task, logits, positions)
    peers: dict[str, tuple[str, Callable[[Any, _Columns], list[Path]]]]
    if task.only_filters:
        peers = {
            SORTING: ("torch", _sorting),
            "FlashInfer": ("flashinfer", _flashinfer),
            "vLLM": ("vllm", _vllm),
        }
    else:
        peers = {"vLLM": ("vllm", functools.partial(_vllm_with_rules, task))}
    return {
        name: functools.partial(paths, logits, columns)
        for name, (package, paths) in peers.items()
        if importlib.util.find_spec(package)
    }


def _sorting(logits: Any, columns: _Columns) -> list[Path]:
    def draw(step: int) -> Any:
        ranked, ids = (logits.float() / columns.temperature[:, None]).sort(dim=1, descending=True)
        masses = (ranked - ranked[:, :1]).exp()
        masses *= masses >= columns.min_p[:, None]
        if columns.top_k is not None:
            masses *= torch.arange(logits.shape[1], device=logits.device) < columns.top_k[:, None]
        if columns.top_p is not None:
            running = masses.cumsum(dim=1)
            masses *= running - masses < columns.top_p[:, None] * running[:, -1:]
        scores = masses if columns.is_greedy else masses / torch.empty_like(masses).exponential_()
        return ids.gather(1, scores.argmax(dim=1, keepdim=True))

    return [draw]


def _flashinfer(logits: Any, columns: _Columns) -> list[Path]:
    """It has no min-p beside the other filters, and leaves it out."""
    peer, top_k, top_p = importlib.import_module("flashinfer.sampling"), columns.top_k, columns.top_p

    def scaled() -> Any:
        return logits / columns.temperature[:, None]

    def probabilities() -> Any:
        return peer.softmax(logits, columns.temperature)

    def noise(step: int) -> dict[str, int]:
        return {"seed": step + 1, "offset": 0}

    if columns.is_greedy:
        return [lambda _: logits.argmax(dim=1)]
    if top_k is None and top_p is None:
        return [
            lambda step: peer.sampling_from_probs(probabilities(), **noise(step)),
            lambda step: peer.sampling_from_logits(scaled(), **noise(step)),
        ]
    if top_k is None:
        return [lambda step: peer.top_p_sampling_from_probs(probabilities(), top_p, **noise(step))]

    def from_logits(step: int, top_k_max: int | None = None) -> Any:
        return peer.top_k_top_p_sampling_from_logits(
            scaled(), top_k, top_p, top_k_max=top_k_max, **noise(step)
        )

    paths: list[Path] = [from_logits, functools.partial(from_logits, top_k_max=columns.largest_k)]
    if columns.largest_k <= _CAKE_MAX_K and importlib.util.find_spec("flashinfer.cake_sampling"):
        cake = importlib.import_module("flashinfer.cake_sampling").top_k_top_p_sampling_from_probs
        options = {"top_k_max": columns.largest_k, "philox_offset": 0}
        paths.append(lambda step: cake(probabilities(), top_k, top_p, philox_seed=step + 1, **options))
    return paths


def _vllm(logits: Any, columns: _Columns) -> list[Path]:
    """Its Triton mask, then its Gumbel kernel. Min-p is left out."""
    mask, gumbel_sample = _vllm_mask(columns), _vllm_module("gumbel").gumbel_sample
    is_filtered = columns.top_k is not None or columns.top_p is not None
    temperature = columns.temperature * (not columns.is_greedy)
    rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)

    def draw(step: int) -> Any:
        kept = mask(logits / temperature[:, None]) if is_filtered else logits
        return gumbel_sample(kept, rows, temperature, rows, columns.positions[step], not is_filtered, False)

    return [draw]


def _vllm_with_rules(task: Task, logits: Any, columns: _Columns) -> list[Path]:
    """The kernels that its sampler runs for seeded requests, in its order. No such case has a min-p."""
    mask, gumbel, logprob, output = _vllm_mask(columns), *map(_vllm_module, ("gumbel", "logprob", "output"))
    bounds = torch.arange(len(logits) + 1, dtype=torch.int32, device=logits.device)
    rows, num_sampled = bounds[:-1], bounds.new_ones(len(logits))
    rules, num_logprobs = _vllm_rules(task, rows), task.requests["params"][0].logprobs
    is_processed = task.options.get("logprobs_mode") == "processed"
    gives_mask = task.options.get("return_sampling_mask")

    def draw(step: int) -> Any:
        kept = logits.to(torch.float32, copy=True)
        for rule in rules:
            rule(kept)
        gumbel.apply_temperature(kept, rows, columns.temperature)
        kept = mask(kept)
        tokens = gumbel.gumbel_sample(
            kept, rows, columns.temperature, rows, columns.positions[step], False, False
        )
        scores = support = None
        if num_logprobs is not None:
            scores = logprob.compute_topk_scores(kept if is_processed else logits, num_logprobs, tokens)
        if gives_mask:
            support = output.SamplingMaskTensors.from_logits(kept, bounds, num_sampled, columns.largest_k)
        return tokens, kept, scores, support

    return [draw]


def _vllm_rules(task: Task, rows: Any) -> list[Callable[[Any], None]]:
    """Builds the state of biases, penalties and bad words. Each rule changes float32 logits in place.

    A case's requests all have the same rules, and histories of one length.
    """
    params, vocab_size = task.requests["params"], task.logits.shape[-1]
    prompts, outputs = (
        task.requests.get(name, [[]] * len(rows)) for name in ("prompt_token_ids", "output_token_ids")
    )

    def table(lists: list[list[Any]], width: int, dtype: Any = torch.int32) -> Any:
        return rows.new_tensor([each + [0] * (width - len(each)) for each in lists], dtype=dtype)

    longest = len(prompts[0]) + len(outputs[0])
    history = table([prompt + output for prompt, output in zip(prompts, outputs, strict=True)], longest)
    zeros, prompt_len, total_len = (torch.full_like(rows, n) for n in (0, len(prompts[0]), longest))
    rules: list[Callable[[Any], None]] = []
    if params[0].logit_bias:
        bias = _vllm_module("logit_bias")
        width = bias.MAX_NUM_LOGIT_BIAS_TOKENS
        ids = table([list(each.logit_bias) for each in params], width)
        values = table([list(each.logit_bias.values()) for each in params], width, torch.float32)
        biases = rows.new_tensor([len(each.logit_bias) for each in params]), ids, values
        no_allowed_ids, no_stop_ids = (zeros, ids), (zeros, zeros, zeros, ids)
        rules.append(lambda x: bias.apply_logit_bias(x, rows, zeros, *no_allowed_ids, *biases, *no_stop_ids))
    if params[0].repetition_penalty != 1:
        penalties = _vllm_module("penalties")
        strengths = [
            rows.new_tensor([getattr(each, f"{name}_penalty") for each in params], dtype=torch.float32)
            for name in ("repetition", "frequency", "presence")
        ]
        seen = rows.new_empty(len(rows), -(-vocab_size // 32)), rows.new_empty(len(rows), vocab_size)
        penalties.bincount(rows, history, prompt_len, total_len, *seen, longest)
        rules.append(lambda x: penalties.apply_penalties(x, rows, zeros, zeros, *strengths, *seen))
    if params[0].bad_words_token_ids:
        ban, words = _vllm_module("bad_words").apply_bad_words, [each.bad_words_token_ids for each in params]
        most = max(map(len, words))
        offsets = table([[0, *itertools.accumulate(map(len, each))] for each in words], most + 1)
        tokens = table([list(itertools.chain(*each)) for each in words], int(offsets.max()))
        state = tokens, offsets, rows.new_tensor(list(map(len, words))), history, prompt_len, total_len
        rules.append(lambda x: ban(x, rows, *state, zeros, zeros, most))
    return rules


def _vllm_mask(columns: _Columns) -> Callable[[Any], Any]:
    mask = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton
    return functools.partial(
        mask, k=columns.top_k, p=columns.top_p, has_topp_only_rows=columns.has_top_p_alone
    )


def _vllm_module(name: str) -> Any:
    return importlib.import_module(f"vllm.v1.worker.gpu.sample.{name}")
