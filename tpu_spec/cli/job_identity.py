"""Decides whether a result of an earlier run answers a line of this one."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import jax

from tpu_spec.cli.job_request import FIELDS
from tpu_spec.cli.job_results import Earlier
from tpu_spec.cli.json_lines import Line
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.loading import resolve_dtype

# What an earlier release said of lines that it could not read yet: more fields, and content in parts.
_OUTDATED_ERROR = re.compile(
    f"The field '({'|'.join(FIELDS)})' is not known|messages must be a list of objects, each with a text"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobIdentity:
    defaults: Mapping[str, Any]  # for the fields that a line leaves out
    model: str
    engine_options: Mapping[str, Any]

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """The engine's options that change what a result holds."""
        return {
            "dtype": resolve_dtype(self.engine_options.get("dtype"), jax.default_backend()).name,
            "logprobs_mode": self.engine_options.get("logprobs_mode", EngineConfig.logprobs_mode),
        }

    def fingerprint(self, line: Line, has_failed: bool) -> str:
        return self._fingerprint(self._request(line), self.model, line, has_failed)

    def answers(self, result: Earlier, line: Line) -> bool:
        """An error no longer does once its line or an option has changed, or the line can now be read."""
        if result.error and _OUTDATED_ERROR.search(result.error):
            return False
        request, has_failed = self._request(line), bool(result.error)
        return any(
            result.fingerprint == self._fingerprint(request, model, line, has_failed)
            for model in self._spellings
        )

    def _request(self, line: Line) -> Any:
        try:
            return dict(self.defaults) | {name: x for name, x in line.parse().items() if x is not None}
        except ValueError:
            return line.text

    def _fingerprint(self, request: Any, model: str, line: Line, has_failed: bool) -> str:
        """Users' files hold these, so the formula must never change."""
        # An error names its line, and a higher limit may mend it.
        cause = (line.number, self.engine_options) if has_failed else ()
        text = json.dumps([request, model, cause], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @functools.cached_property
    def _spellings(self) -> list[str]:
        """The ways in which an earlier run may have written the model's folder."""
        path = os.path.expanduser(self.model or ".")
        absolute = [os.path.abspath(path), os.path.realpath(path)]
        relative = [*map(os.path.relpath, absolute)]
        at_home = [f"~/{os.path.relpath(name, os.path.expanduser('~'))}" for name in absolute]
        names = [os.path.normpath(self.model), *absolute, *relative, *(f"./{x}" for x in relative), *at_home]
        return list(dict.fromkeys([self.model, *(name + end for name in names for end in ("", "/"))]))
