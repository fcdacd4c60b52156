"""Triton's interpreter accepts kernels that its compiler refuses."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [pytest.param("sample bfloat16 151936", marks=pytest.mark.exhaustive), "everything float32 5"],
)
def test_the_kernels_compile_for_an_h100(arguments, triton):
    command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.sampler.compile_triton"]
    subprocess.run(command + arguments.split(), env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
