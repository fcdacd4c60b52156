"""Triton's interpreter accepts kernels that its compiler refuses."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "vocab_size"), [("bf16", 151_936), ("fp32", 5)])
def test_the_kernels_compile_for_an_h100(dtype, vocab_size):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.sampler.compile_triton", dtype, str(vocab_size)]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
