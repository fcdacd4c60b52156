"""Brings what earlier releases stored up to today's format, in memory. Users' files are not rewritten.

Each kind of record has a step from every format to the next, so today's format is the number of its steps.
A setting that a format did not record stays absent, and is not compared.
"""

from collections.abc import Callable, Sequence
from typing import Any

Record = dict[str, Any]


def _result_with_settings(result: Record) -> Record:
    return result | {"settings": {}}


def _result_with_model_defaults(result: Record) -> Record:
    """No generation_config.json was applied. Fewer requests could be read, so a failure is tried again."""
    upgraded = result | {"settings": result["settings"] | {"generation_config": {}}}
    return upgraded | {"fingerprint": None} if result["error"] else upgraded


def _run_with_checkpoint(run: Record) -> Record:
    """The model was known only by its name, as it was typed."""
    return {"model_name" if name == "model" else name: value for name, value in run.items()}


def _run_with_recipe(run: Record) -> Record:
    """Every device had the same defaults."""
    return run | {"recipe": "small"} if run else run


_RESULT_STEPS = (_result_with_settings, _result_with_model_defaults)
_RUN_STEPS = (_run_with_checkpoint, _run_with_recipe)
RESULT_FORMAT, RUN_FORMAT = len(_RESULT_STEPS), len(_RUN_STEPS)


class UnknownFormatError(ValueError):
    def __init__(self, source: object) -> None:
        super().__init__(f"{source} has a format that this release does not know. Upgrade tpu-spec.")


def upgrade_result(result: Record, source: object) -> Record:
    """For a line of a job's results. The first two formats carry no number."""
    return _upgrade(result, result.get("format", int("settings" in result)), _RESULT_STEPS, source)


def upgrade_run(run: Record, source: object) -> Record:
    """For the run.json of `train-draft`'s work folder."""
    return _upgrade(run, run.get("format", 0), _RUN_STEPS, source)


def _upgrade(
    record: Record, start: Any, steps: Sequence[Callable[[Record], Record]], source: object
) -> Record:
    if not isinstance(start, int) or not 0 <= start <= len(steps):
        raise UnknownFormatError(source)
    for step in steps[start:]:
        record = step(record)
    return record | {"format": len(steps)}
