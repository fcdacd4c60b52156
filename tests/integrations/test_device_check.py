"""`tpu-spec check`, and the probe of a kernel that is picked automatically."""

import argparse
import dataclasses
import functools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine import processes
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.cli import check
from tpu_spec.core.call import Options
from tpu_spec.metadata.sampling_metadata import with_settings
from tpu_spec.sampler.backends import choice, probe, xla

pytestmark = pytest.mark.slow
VOCAB, BFLOAT16 = 1200, jnp.dtype(jnp.bfloat16)


def ignoring(**settings):
    def run(call, options):
        off = {name: jnp.full(call.num_requests, value) for name, value in settings.items()}
        return xla.BACKEND.run(call._replace(meta=with_settings(call.meta, **off)), options)

    return run


def does_not_compile(*arguments):
    raise NotImplementedError("Mosaic failed\nto compile")


def is_kernel_chosen():
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams()], 8, VOCAB)
    jax.clear_caches()
    with jax.transfer_guard("disallow"):
        program = jax.make_jaxpr(sample)(np.zeros((8, VOCAB), jnp.bfloat16), meta, np.zeros(8, np.int32))
    return "the_kernel" in str(program)


@pytest.fixture
def install_kernel(monkeypatch):
    """Makes a function a kernel's `run`. Returns the batch sizes that it has really run on."""

    def install(run, name="pallas", *, is_on_its_chip=True, **changes):
        sizes, platform = [], "tpu" if name == "pallas" else "default"

        def the_kernel(call, options):
            jax.debug.callback(lambda: sizes.append(call.num_requests))
            return run(call, options)

        backend = choice.BACKENDS[name][platform]
        marked = dataclasses.replace(backend, run=jax.jit(the_kernel, static_argnums=1), **changes)
        monkeypatch.setitem(choice.BACKENDS[name], platform, marked)
        monkeypatch.setattr(choice, "kernel_of_device", lambda: name if is_on_its_chip else None)
        return sizes

    yield install
    jax.clear_caches()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("is_on_its_chip", "tried"), [(True, [8, 16]), (False, [])])
def test_a_sound_kernel_is_tried_once_from_inside_a_trace_and_only_on_its_chip(
    install_kernel, is_on_its_chip, tried
):
    sizes = install_kernel(xla.BACKEND.run, is_on_its_chip=is_on_its_chip)
    assert all(is_kernel_chosen() for _ in range(2))
    assert sizes == tried


@pytest.mark.parametrize(
    ("name", "run", "message"),
    [
        ("pallas", ignoring(top_p=1.0), "It drew .* in place of"),
        ("pallas", does_not_compile, "Mosaic failed to compile"),
        ("pallas", ignoring(num_logprobs=-1), "It drew the right tokens, but"),
        ("triton", ignoring(has_penalties=0), "It drew"),
    ],
)
def test_a_faulty_kernel_is_replaced_by_xla_with_one_warning(install_kernel, name, run, message):
    install_kernel(run, name)
    with pytest.warns(RuntimeWarning, match=f"{name} kernel .* failed.*'xla'.*{message}") as caught:
        assert not any(is_kernel_chosen() for _ in range(2))
    assert len(caught) == 1


def test_a_back_end_that_lacks_a_parameter_is_passed_over_or_refused(install_kernel, monkeypatch):
    fewer = xla.BACKEND.parameters - {"min_p"}
    install_kernel(xla.BACKEND.run, is_on_its_chip=False, parameters=fewer)
    assert not is_kernel_chosen()
    monkeypatch.setitem(choice.BACKENDS["xla"], "default", dataclasses.replace(xla.BACKEND, parameters=fewer))
    with pytest.raises(ValueError, match="implementation='xla' does not implement min_p"):
        is_kernel_chosen()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_back_end_passes_the_probe(implementation):
    assert probe.passes(
        choice.BACKENDS[implementation]["default"], probe.Kind(Options(vocab_size=VOCAB), BFLOAT16), (16,)
    )


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "kind",
    [
        probe.Kind(Options(vocab_size=VOCAB, method="coupled", logprobs_mode="processed"), BFLOAT16, True),
        probe.Kind(Options(vocab_size=VOCAB, method="block"), BFLOAT16, True, jnp.dtype(jnp.float32)),
        probe.Kind(Options(vocab_size=VOCAB, is_draft=True, keeps_logits=True), BFLOAT16),
    ],
)
def test_the_tpu_kernel_passes_the_probe_of_each_kind_of_call(kind):
    assert probe.passes(choice.BACKENDS["pallas"]["default"], kind, (16,))


def test_a_kernel_that_fails_only_in_its_ratio_tests_is_replaced_only_there(install_kernel):
    install_kernel(lambda call, options: xla.BACKEND.run(call._replace(draft_logits=None), options))
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams()], 8, VOCAB)
    logits = np.zeros((8, 2, VOCAB), jnp.bfloat16)

    def program(method):
        call = functools.partial(verify, draft_logits=logits[:, :1], method=method)
        return str(jax.make_jaxpr(call)(logits, np.zeros((8, 1), np.int32), meta))

    with pytest.warns(RuntimeWarning, match="It drew") as caught:
        assert ["the_kernel" in program(method) for method in ("coupled", "rejection")] == [True, False]
    assert len(caught) == 1


ON_TWO_HOSTS = """
import sys, jax
from tpu_spec.sampler.backends import trials
from tpu_spec.runtime.devices import join_hosts
host = int(sys.argv[2])
join_hosts(sys.argv[1], 2, host)
both, own = jax.make_mesh((2,), ("x",)), jax.make_mesh((1,), ("x",), devices=jax.local_devices())
meshes = (both, both.abstract_mesh, own)
answers = [trials.passes("It", lambda: "A fault." * host, mesh) for mesh in meshes]
print("answers", trials.passes("It", lambda: None, both), *answers)
"""


def test_the_hosts_of_a_mesh_all_take_the_same_decision():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", ON_TWO_HOSTS, address, str(host)],
            env=processes.environment(),
            stdout=subprocess.PIPE,
            text=True,
        )
        for host in range(2)
    ]
    answers = [host.communicate(timeout=300)[0].split("answers")[-1].split() for host in hosts]
    assert answers == [["True", "False", "False", "True"], ["True", "False", "False", "False"]]


def run_check(*flags):
    parser = argparse.ArgumentParser()
    check.add_flags(parser)
    return check.run(parser.parse_args(["--batch-size=8", "--vocab-size=200", *flags]))


def test_the_report_tells_sound_back_ends_from_faulty_ones(capsys, monkeypatch, triton):
    assert run_check("--implementation=xla") == 0
    report = capsys.readouterr().out
    assert f"jax {jax.__version__}" in report
    assert all(word in report for word in ("32/32", "everything", "processed", "block", "xla: ok"))

    trials = check.device_check.trials
    monkeypatch.setattr(check.device_check, "trials", lambda *sizes: list(trials(*sizes))[:9])  # one compile
    monkeypatch.setattr("tpu_spec.sampler.backends.triton.why_unavailable", lambda: None)
    faulty = dataclasses.replace(xla.BACKEND, run=ignoring(top_p=1.0))
    monkeypatch.setitem(choice.BACKENDS, "pallas", {"default": faulty})
    monkeypatch.setattr("tpu_spec.triton_kernels.jax_call.call", does_not_compile)
    assert run_check("--implementation=pallas", "--implementation=triton") == 1
    report = capsys.readouterr().out
    assert "pallas: FAILED\ntriton: FAILED\n  NotImplementedError: Mosaic failed to compile\n" in report
    with pytest.raises(ValueError, match="--batch-size"):
        run_check("--batch-size=0")


def test_wrong_logprobs_fail_the_check():
    trial = next(trial for trial in check.device_check.trials([8], 200) if trial.name == "everything")
    shifted = [
        dataclasses.replace(
            output, logprobs=dataclasses.replace(output.logprobs, sampled=output.logprobs.sampled - 0.1)
        )
        for output in check.device_check.reference_outputs(trial)
    ]
    assert check.device_check.run_trial(trial, "xla", shifted).num_different == 32
