"""Nothing public may disappear. After adding to the surface, run this file as a script to record it."""

import argparse
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest

from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.cli import main
from tpu_spec.compilation.precompile import CompiledProgram
from tpu_spec.core.results import Logprobs, SampleOutput, VerifyOutput
from tpu_spec.metadata.ragged import GatheredDrafts
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate, TokenLogprobs
from tpu_spec.runtime.stats import EngineStats
from tpu_spec.text.tokenizer import Tokenizer

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = ["tpu_spec", "tpu_spec.models", "tpu_spec.proposers", "tpu_spec.integrations.llguidance"]
MODULES += ["tpu_spec.integrations.transformers"]
# Users never name these, but they read their fields, or pass `EngineConfig`'s as options.
UNNAMED = [SampleOutput, VerifyOutput, Logprobs, GatheredDrafts, EngineConfig]
UNNAMED += [RequestOutput, StreamUpdate, TokenLogprobs, EngineStats, CompiledProgram]


def parameters(name, function):
    """A parameter that can be given by position must keep that position."""
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            place = f" at {index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            need = "" if parameter.default is parameter.empty else ", optional"
            yield f"{name}({parameter.name}){place}{need}"


def fields(owner):
    names = [f.name for f in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return [name for name in (*names, *getattr(owner, "_fields", ())) if not name.startswith("_")]


def members(name, value):
    yield name
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        if value is not TPUSupportedSamplingMetadata:  # it is made by its class methods
            yield from parameters(name, value)
        yield from (f"{name}.{field}" for field in fields(value))
        ours = [base for base in value.__mro__ if base.__module__.startswith("tpu_spec")]
        for attribute in {key for base in ours for key in vars(base) if not key.startswith("_")}:
            yield from members(f"{name}.{attribute}", getattr(value, attribute))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters(name, value)


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from flags(f"{name} {command}", subparser)
        elif action.dest != "help":
            spellings = action.option_strings or [action.dest.upper()]
            yield from (f"{name} {spelling}" for spelling in spellings)
            yield from (f"{name} {spellings[0]} {choice}" for choice in action.choices or ())


def surface():
    lines = set(flags("tpu-spec", main._parser()))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines.update(members(f"{module.__name__}.{name}", getattr(module, name)))
    for method in ("encode", "encode_chat", "decode"):
        lines.update(members(f"Engine.tokenizer.{method}", getattr(Tokenizer, method)))
    for owner in UNNAMED:
        properties = [key for key, value in vars(owner).items() if isinstance(value, property)]
        shown = fields(owner) + (properties if owner is not EngineConfig else [])
        lines.update(f"{owner.__name__}.{name}" for name in shown)
    return lines


def test_the_public_surface_is_the_recorded_one():
    pytest.importorskip("llguidance")
    pytest.importorskip("transformers")
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert not recorded - present, "Released programs use these. Keep them working."
    assert not present - recorded, "These are new. Record them: python -m tests.test_public_surface"


# Smooth enough for hundreds of ids to matter, over several spans of the noise.
LOGITS = (np.arange(10_000) * 7919 % 1000 / 100).astype(np.float32)
REQUESTS = [
    SamplingParams(seed=0),
    SamplingParams(seed=-1, temperature=0.7, top_p=0.9),
    SamplingParams(seed=2**40 + 3, top_k=50, frequency_penalty=1),
]


def test_seeds_keep_their_tokens():
    meta, steps = TPUSupportedSamplingMetadata.from_params(REQUESTS, 3, len(LOGITS)), []
    for position in range(5):
        out = sample(
            np.tile(LOGITS, (3, 1)), meta, [position] * 3, stream=[0, 0, 7], implementation="reference"
        )
        meta = meta.advance(out.token_ids)
        steps.append(out.token_ids)
    assert np.transpose(steps).tolist() == [
        [5274, 347, 7013, 8568, 2642],
        [7507, 988, 9211, 2507, 4247],
        [1321, 5605, 1926, 6284, 7605],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("rejection", [[436, -1, -1, -1], [284, 642, 963, 433], [284, 642, 963, 5963]]),
        ("block", [[436, -1, -1, -1], [284, 642, 963, 433], [284, 642, 963, 5963]]),
    ],
)
def test_seeds_keep_their_tokens_under_the_ratio_tests(method, expected):
    meta = TPUSupportedSamplingMetadata.from_params(REQUESTS, 3, len(LOGITS))
    options = {"draft_logits": np.tile(1.5 * LOGITS, (3, 3, 1)), "method": method}
    drafts = np.tile(np.argsort(-LOGITS, kind="stable")[[30, 10, 20]], (3, 1))
    result = verify(np.tile(LOGITS, (3, 4, 1)), drafts, meta, [4] * 3, implementation="reference", **options)
    assert result.token_ids.tolist() == expected


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface())))
