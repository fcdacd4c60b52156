"""Real torch_xla, with PJRT_DEVICE=CPU: the calls join its graph and stop compiling after warm-up."""

import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from scripts.tpu_estimate import mosaic
from tests.sampler import harness
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec import sample, verify
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.metadata.sampling_metadata import settings_of, tables_of
from tpu_spec.sampler.backends import choice, pallas, xla

torch_xla = pytest.importorskip("torch_xla")
torch = pytest.importorskip("torch")
metrics = pytest.importorskip("torch_xla.debug.metrics")
pytestmark = pytest.mark.slow

VOCAB = 300


def counts():
    """Returns how many graphs were compiled, how many were run, and how many reads the host made."""
    compiled, reused = (metrics.counter_value(name) or 0 for name in ("UncachedCompile", "CachedCompile"))
    return np.array([compiled, compiled + reused, (metrics.metric_data("TransferFromDeviceTime") or [0])[0]])


def fallbacks():
    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def speculate(logits, meta, positions, stream):
    """Drafts from the target's first row, so that some drafts stand and some fall."""
    drafts = sample(logits[:, 0], meta, positions, stream=stream).token_ids[:, None]
    result = verify(logits, drafts, meta, positions)
    return drafts, result.token_ids, tables_of(meta.advance(result.token_ids)).output_counts


def test_100_changing_batches_compile_nothing_stay_on_the_device_and_match_jax():
    rng, device = np.random.default_rng(0), torch_xla.device()

    def step(num_reqs, stream):
        params = [harness.random_request(rng, VOCAB) for _ in range(num_reqs)]
        outputs = [rng.integers(0, VOCAB, rng.integers(0, 9)) for _ in params]
        jax_meta, meta = (
            Metadata.from_params(
                params,
                vocab_size=VOCAB,
                prompt_token_ids=[[]] * num_reqs,
                output_token_ids=outputs,
                device=place,
            )
            for place in (None, device)
        )
        logits = rng.normal(0, 3, (meta.padded_num_reqs, 2, VOCAB)).astype(np.float32)
        positions = rng.integers(0, 2, meta.padded_num_reqs) * rng.integers(0, 5000)

        before = counts()
        lazy = speculate(
            torch.tensor(logits).to(device) * 2, meta, torch.tensor(positions).to(device), stream
        )
        assert (meta.temperature.device, meta.all_greedy) == (device, jax_meta.all_greedy)
        torch_xla.sync(wait=True)
        assert (counts() - before)[1:].tolist() == [1, 0]
        for tensor, array in zip(lazy, speculate(logits * 2, jax_meta, positions, stream), strict=True):
            assert tensor.tolist() == array.tolist()

    torch_xla.sync(wait=True)
    metrics.clear_all()
    step(1, stream=5)
    step(9, stream=5)
    assert counts()[0] == 2
    with record_compiles() as jax_compiles:
        for index in range(100):
            step(rng.integers(0, 17), stream=index % 3)
    assert (counts()[0], metrics.metric_data("CompileTime")[0], jax_compiles) == (2, 2, [])
    assert fallbacks() == []


def test_a_back_end_that_cannot_join_the_graph_is_refused():
    logits = torch.zeros(harness.ROWS, harness.VOCAB).to(torch_xla.device())
    with pytest.raises(ValueError, match="implementation='reference'"):
        sample(logits, harness.metadata([]), implementation="reference")


@pytest.fixture
def draw_on_a_tpu(monkeypatch):
    """torch_xla reports a TPU, and its tensors stay on its CPU device. Gives the graph and the tokens."""
    device = torch_xla.device()
    monkeypatch.setattr(torch_xla.runtime, "device_type", lambda: "TPU")

    def draw(vocab_size, **options):
        logits = torch.arange(8.0 * vocab_size).reshape(8, -1).to(device).bfloat16() % 7
        drawn = sample(logits, Metadata.from_params([], 8, vocab_size, device=device), **options).token_ids
        return torch_xla._XLAC._get_xla_tensors_hlo([drawn]), drawn, logits.argmax(dim=1)

    return draw


def test_on_a_tpu_the_kernel_is_written_in_the_version_that_its_libtpu_reads(draw_on_a_tpu):
    graph, *_ = draw_on_a_tpu(16, implementation="pallas")
    (body,) = re.findall(r'"body": ?"([^"]+)"', graph.replace("\\", ""))
    assert mosaic.parse(body)[1] == 7


def test_a_kernel_that_torch_xla_cannot_compile_is_replaced_by_xla(draw_on_a_tpu):
    """The failure is real: this device is a CPU, which has no compiler for the kernel."""
    with pytest.warns(RuntimeWarning, match="pallas kernel .* failed its trial.*custom call"):
        graph, drawn, best = draw_on_a_tpu(17)
    assert "tpu_custom_call" not in graph
    assert drawn.tolist() == best.tolist()


@pytest.mark.parametrize("error", [0, 1])
def test_a_kernel_is_used_if_it_draws_right_through_torch_xla(draw_on_a_tpu, monkeypatch, recwarn, error):
    def kernel(call, options):
        answer = xla.BACKEND.run(call, options)
        # The probe has no padding rows, so this shows the kernel in the result without failing it.
        token_ids = answer.output.token_ids + error + 100 * (1 - settings_of(call.meta).is_request)
        return answer._replace(output=dataclasses.replace(answer.output, token_ids=token_ids))

    monkeypatch.setitem(choice.BACKENDS["pallas"], "tpu", dataclasses.replace(pallas.COMPILED, run=kernel))
    _, drawn, best = draw_on_a_tpu(18 + error)
    assert (drawn - best).tolist() == [0 if error else 100] * 8
    assert sum("It drew" in str(warning.message) for warning in recwarn) == error


# JAX's own start-up for a TPU VM runs, and torch_xla reports a TPU. The tensors stay on its CPU device.
ON_A_TPU_VM = """
import os, {first}, jax, torch, torch_xla, tpu_spec
assert jax.config.jax_platforms == "tpu,cpu"
logits = torch.zeros(8, 300).to(torch_xla.device())
torch_xla.runtime.device_type = lambda: "TPU"
meta = tpu_spec.TPUSupportedSamplingMetadata.from_params([], device="xla")
tpu_spec.processed_logits(logits, meta)
print(jax.config.jax_platforms, os.environ["LIBTPU_INIT_ARGS"].strip())
"""


@pytest.mark.parametrize(
    ("first", "barrier"), [("tpu_spec", "false"), pytest.param("jax", "true", marks=pytest.mark.exhaustive)]
)
def test_on_a_tpu_vm_jax_stays_on_the_cpu_and_the_launch_barrier_is_off_or_reported(first, barrier):
    unset = ("JAX_PLATFORMS", "LIBTPU_INIT_ARGS")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"JAX_FORCE_TPU_INIT": "1", "TPU_SKIP_MDS_QUERY": "1", "PJRT_DEVICE": "CPU"}
    command = [sys.executable, "-c", ON_A_TPU_VM.format(first=first)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["cpu", f"--xla_tpu_use_enhanced_launch_barrier={barrier}"]
    assert ("torch_xla can hang" in run.stderr) == (barrier == "true")
