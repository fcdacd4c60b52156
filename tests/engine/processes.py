"""For the tests that need a process of their own."""

import os

import jax

# Tiny models spend their time in LLVM, not in the code that it makes. XLA's own passes all still run.
QUICK_CODEGEN = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # which has only the newer emitters
    QUICK_CODEGEN["xla_cpu_use_fusion_emitters"] = False


def environment(num_devices=1):
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in QUICK_CODEGEN.items())
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices), "XLA_FLAGS": flags}
