"""Runs a kernel through Mosaic's layout passes, which refuse many forms that lowering accepts.

jaxlib 0.7.1 still ships those passes, and needs a process of its own. They stop short of instructions.
Usage: lay_out_vectors.py GENERATION < BODY
"""

import base64
import sys

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

chip = f"hardware-generation={sys.argv[1]} sublane-count=8 lane-count=128"
passes = (
    "mosaic-serde{serialize=false}",
    f"func.func(tpu-infer-memref-layout{{{chip}}})",
    "canonicalize",
    "cse",
    f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
    f"func.func(tpu-infer-vector-layout{{{chip}}})",
    f"func.func(tpu-relayout-insertion{{{chip}}})",
    f"func.func(tpu-apply-vector-layout{{{chip}}})",
)
dialects = ir.DialectRegistry()
_jax_mlir_ext.register_dialects(dialects)
with ir.Context() as context:
    context.append_dialect_registry(dialects)
    context.load_all_available_dialects()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(base64.b64decode(sys.stdin.read()))
    PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)
