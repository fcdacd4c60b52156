import gc
import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

# Before jax is imported: libtpu must compile for a TPU without looking for one.
if importlib.util.find_spec("libtpu"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
if os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Two workers fill two cores, so the threads of torch and NumPy would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The older of this version's two code generators for a CPU compiles several times faster.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import jax
import ml_dtypes
import numpy as np
import pytest

# Tracing makes millions of objects, and at the default threshold a tenth of the time goes to collecting.
gc.set_threshold(100_000)

DATA = Path(os.environ.get("TPU_SPEC_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
# These run for longer than they compile, or are about the compiler's own output.
OPTIMISED_MODULES = {
    "test_exactness",
    "test_real_model",
    "test_tpu_compile",
    "test_training",
    "test_verify_distribution",
}
# These start first, so that no worker begins a long module while the other runs out of work.
LONG_MODULES = [
    "test_sharded",
    "test_docs",
    "test_exactness",
    "test_tunix",
    "test_parallel",
    "test_engine",
    "test_hard_rows",
    "test_serving",
    "test_torch_decoder",
    "test_training",
    "test_verify_distribution",
    "test_verify",
    "test_strict_interpreter",
    "test_pallas_lowering",
    "test_triton_compiles",
    "test_fallback_counts",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONG_MODULES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # no collection needs to visit what the imports made


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(request):
    """Most tests spend their time in LLVM, and not in the code that it makes. XLA's own passes still run."""
    is_optimised = jax.default_backend() != "cpu" or request.path.stem in OPTIMISED_MODULES
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    yield
    if request.path.parent.name != "engine":  # whose executables go with their engines
        jax.clear_caches()  # thousands of live CPU executables would exhaust the process's memory maps


@pytest.fixture(
    params=[
        "reference",
        "xla",
        pytest.param("pallas", marks=pytest.mark.slow),
        pytest.param("triton", marks=pytest.mark.slow),
    ]
)
def implementation(request):
    """Every back end. Off their own chips, Pallas and Triton run interpreted."""
    if request.param == "triton":
        request.getfixturevalue("triton")
    return request.param


@pytest.fixture(scope="session")
def triton():
    """Triton's interpreter patches the language anew in every call of a function. Once is enough."""
    pytest.importorskip("torch")
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    call, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_quickly
    if (
        jax.default_backend() != "gpu"
    ):  # the interpreter's batches are all tiny, and should count as both sizes
        importlib.import_module("tpu_spec.triton_kernels.launch")._FEW_SPANS = 6


@pytest.fixture
def bulk_implementation(implementation):
    """The back ends that can make thousands of draws here."""
    if implementation == "triton" and jax.default_backend() != "gpu":
        pytest.skip("too many draws for Triton's interpreter; this runs on a GPU")
    return implementation


@pytest.fixture(scope="session")
def real_logits():
    """64 rows from SmolLM2-135M-Instruct, bfloat16 [64, 49152]."""
    if not (DATA / "logits.npy").exists():
        pytest.skip("no logits.npy: set TPU_SPEC_TEST_DATA to its folder")
    return np.load(DATA / "logits.npy").view(ml_dtypes.bfloat16)
