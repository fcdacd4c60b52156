"""Decides whether the results of an earlier run answer this one."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from tpu_spec.jobs.json_lines import Line, without_nulls
from tpu_spec.jobs.openai_request import from_openai
from tpu_spec.jobs.results import Earlier, RunSettings
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.models.generation_config import sampling_defaults
from tpu_spec.models.identity import checkpoint_digest
from tpu_spec.models.weights import resolve_dtype
from tpu_spec.runtime.config import EngineConfig

_FILTERS = {"top_k", "top_p", "min_p"}  # which leave a greedy request as it is


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobIdentity:
    defaults: Mapping[str, Any]  # the flags, for the fields that a line leaves out
    model: str
    engine_options: Mapping[str, Any]

    @functools.cached_property
    def settings(self) -> RunSettings:
        """The first use fetches the model, if it is on the hub."""
        options = self.engine_options
        return RunSettings(
            dtype=resolve_dtype(options.get("dtype"), jax.default_backend()).name,
            logprobs_mode=options.get("logprobs_mode", EngineConfig.logprobs_mode),
            return_sampling_mask=options.get("return_sampling_mask", False),
            thinking_tags=json.dumps(options.get("thinking_tags")),
            model=self.model,
            checkpoint=checkpoint_digest(self.model),
            generation_config=sampling_defaults(self.model, options.get("generation_config", "auto")),
        )

    def fingerprint(self, line: Line, has_failed: bool, model: str | None = None) -> str:
        """Users' files hold these, so the formula for a result without an error must never change."""
        try:
            request: Any = {**self.defaults, **without_nulls(line.parse())}
        except ValueError:
            request = line.text
        cause: tuple[Any, ...] = ()
        if has_failed:  # an error names its line, and a higher limit or another template may remove it
            run = self.settings
            cause = (line.number, self.engine_options, run.checkpoint, run.generation_config)
        text = json.dumps([request, model or self.model, cause], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def answers(self, result: Earlier, line: Line, model_names: Sequence[str]) -> bool:
        """An error no longer does once its line, the model or an option has changed."""
        return any(result.fingerprint == self.fingerprint(line, bool(result.error), x) for x in model_names)

    def conflict(self, earlier: Sequence[RunSettings], lines: Iterable[Line]) -> str | None:
        """Says why this run cannot add to the results of those runs, of which the latest is last."""
        for run in earlier:
            if run.checkpoint not in (None, self.settings.checkpoint):
                return (
                    f"was written by another model: {self.model} has other weights, or another config,"
                    " tokenizer or chat template. Use the same"
                )
            if run.return_sampling_mask != self.settings.return_sampling_mask:
                how = "with" if run.return_sampling_mask else "without"
                return f"was written {how} --return-sampling-mask. Do the same"
            for name in ("dtype", "logprobs_mode", "thinking_tags"):
                if (recorded := getattr(run, name)) not in (None, value := getattr(self.settings, name)):
                    flag = f"--{name.replace('_', '-')}"
                    return f"was written with {flag} {recorded}, and this run has {value}. Use the same"
        # The latest run has compared its defaults with those before it.
        before = earlier[-1].generation_config if earlier else None
        if before is None or not (field := self._changed_default(before, lines)):
            return None
        if not before:
            return (
                f"was written without the model's generation_config.json, whose {field} would now apply."
                " Add --generation-config vllm to resume it"
            )
        return (
            f"was written with {json.dumps(before)} from the model's generation_config.json, and this run has"
            f" another {field}. Use the same file and --generation-config"
        )

    def _changed_default(self, before: Mapping[str, Any], lines: Iterable[Line]) -> str | None:
        """Returns a field whose default has changed, if some line's output depends on it."""
        old, new = self._in_effect(before), self._in_effect(self.settings.generation_config)
        changed = {name for name in new if old[name] != new[name]} - self.defaults.keys()
        for line in lines if changed else ():
            try:
                own = from_openai(line.parse())
            except ValueError:
                continue
            is_greedy = {**new, **self.defaults, **own}["temperature"] == 0
            if used := changed - own.keys() - (_FILTERS if is_greedy else set()):
                return min(used)
        return None

    def _in_effect(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        params = SamplingParams(**defaults)
        longest = self.engine_options.get("max_model_len", EngineConfig.max_model_len)
        limits = {"top_k": max(params.top_k, 0), "max_tokens": min(params.max_tokens or longest, longest)}
        return dataclasses.asdict(params) | limits
