"""Runs a file of tests that would change this process for the others."""

import subprocess
import sys
from pathlib import Path

from tests.engine.processes import environment


def run_tests(name, request, num_devices=1):
    markers = request.config.getoption("markexpr")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", markers, str(Path(__file__).with_name(name))]
    result = subprocess.run(command, env=environment(num_devices), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
