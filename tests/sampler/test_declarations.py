"""A field that is added to `SamplingParams` reaches every host, or is refused by name."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tpu_spec

LAST_FIELD = "\n    def __post_init__"
NEW_FIELD = '    new_limit: int | None = _parameter(None, _integer(), "", has_column=True)\n'
PROGRAM = """
import argparse, json, types
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata
from tpu_spec.cli import flags
from tpu_spec.integrations.vllm.parameters import convert
from tpu_spec.jobs.openai_request import from_openai
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.sampler.backends import choice

flags.add_sampling_flags(parser := argparse.ArgumentParser())
given = SamplingParams(new_limit=7.0)
meta = TPUSupportedSamplingMetadata.from_params([given, SamplingParams()], 2, 10)
try:
    refusal = choice.check_implementation("xla")
except ValueError as error:
    refusal = str(error)
print(json.dumps({
    "flag": flags.sampling_fields(parser.parse_args(["--new-limit=7"])),
    "line": from_openai({"new_limit": "7"})["new_limit"],
    "vllm": convert(types.SimpleNamespace(**vars(given)), 10).new_limit,
    "column": settings_of(meta).new_limit.tolist(),
    "refusal": refusal,
}))
"""


@pytest.mark.slow
def test_one_declaration_gives_a_flag_a_job_field_a_vllm_field_and_a_column(tmp_path):
    copy = shutil.copytree(Path(tpu_spec.__file__).parent, tmp_path / "tpu_spec")
    source = copy / "metadata" / "params.py"
    source.write_text(source.read_text().replace(LAST_FIELD, NEW_FIELD + LAST_FIELD))
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path)
    assert json.loads(printed) == {
        "flag": {"new_limit": 7},
        "line": 7,
        "vllm": 7,
        "column": [7, -1],
        "refusal": "implementation='xla' does not implement new_limit.",
    }
