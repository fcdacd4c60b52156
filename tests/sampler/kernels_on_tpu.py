"""The real TPU compiler lets the kernel read dense logits in place.

libtpu admits one process at a time, so this runs as part of tests/test_tpu_compile.py, which imports it.
"""

import pytest

from scripts.tpu_estimate.programs import Program
from scripts.tpu_estimate.schedule import compile_for


@pytest.mark.slow
def test_coupled_does_not_copy_dense_logits():
    program = Program("coupled", batch=256, vocab_size=32_000)
    temporaries = compile_for("v6e", program, [program.shapes()]).memory_analysis().temp_size_in_bytes
    assert temporaries < program.num_rows * program.vocab_size * 2 / 4
