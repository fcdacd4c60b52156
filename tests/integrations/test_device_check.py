"""`tpu-spec check`, and the probe of a kernel that is picked automatically."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_spec.backends import choice, probe, reference
from tpu_spec.cli import check
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.sampling_metadata import with_settings
from tpu_spec.results import Logprobs
from tpu_spec.sampling import xla

pytestmark = pytest.mark.slow
VOCAB = 1200


def ignores_top_p(logits, params, vocab_size):
    return xla.draw(logits, params._replace(top_p=jnp.ones_like(params.top_p)), vocab_size)


def leaves_every_row_to_the_draw(logits, rows, meta, *others, interpret):
    no_logprobs = Logprobs.empty(rows.request.shape, meta.capacities.max_logprobs)
    return jnp.zeros_like(rows.request), no_logprobs, rows.request >= 0


def does_not_compile(logits, params, vocab_size):
    raise NotImplementedError("Mosaic failed\nto compile")


def trace_automatic_choice():
    params = DrawParams(*[np.zeros(8, dtype) for dtype in ("f4", "f4", "f4", "i4", "u4", "u4")])
    draw = functools.partial(choice.resolve(None), vocab_size=VOCAB)
    with jax.transfer_guard("disallow"):
        return str(jax.make_jaxpr(jax.jit(draw))(np.zeros((8, VOCAB), jnp.bfloat16), params))


@pytest.fixture
def on_a_tpu_with(monkeypatch):
    """Makes a function the TPU's kernel. Returns, for each call to it, whether its logits were real."""

    def install(kernel, platform="tpu"):
        calls = []

        def marked_kernel(logits, params, vocab_size):
            calls.append(not isinstance(logits, jax.core.Tracer))
            return jax.lax.population_count(jnp.int32(0)) + kernel(logits, params, vocab_size)

        monkeypatch.setattr(choice, "_compiled_pallas", marked_kernel)
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        return calls

    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("platform", "num_sizes"), [("tpu", 2), ("cpu", 0)])
def test_a_sound_kernel_is_tried_once_from_inside_a_trace_and_only_on_its_chip(
    on_a_tpu_with, platform, num_sizes
):
    calls = on_a_tpu_with(xla.draw, platform)
    assert all("population_count" in trace_automatic_choice() for _ in range(2))
    assert sum(calls) == num_sizes


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(ignores_top_p, "It drew .* in place of"), (does_not_compile, "Mosaic failed to compile")],
)
def test_a_faulty_kernel_is_replaced_by_xla_with_one_warning(on_a_tpu_with, kernel, message):
    on_a_tpu_with(kernel)
    with pytest.warns(RuntimeWarning, match=f"pallas kernel failed.*'xla'.*{message}") as caught:
        programs = [trace_automatic_choice() for _ in range(2)]
    assert len(caught) == 1
    assert not any("population_count" in program for program in programs)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_back_end_passes_the_probe(implementation):
    dtype = jnp.dtype(jnp.bfloat16)
    if implementation in choice.WHOLE_CALLS:
        assert probe.call_passes(implementation, choice.WHOLE_CALLS[implementation], dtype, VOCAB)
    else:
        assert probe.draw_passes(implementation, choice.resolve(implementation), dtype, VOCAB)


def test_faulty_triton_kernels_are_not_chosen(monkeypatch):
    def ignores_penalties(call, options):
        off = with_settings(call.meta, has_penalties=jnp.zeros(call.num_requests, jnp.int32))
        return reference.run(call._replace(meta=off), options)

    monkeypatch.setattr(choice, "kernel_of_device", lambda: "triton")
    monkeypatch.setattr("tpu_spec.backends.triton.run", ignores_penalties)
    with pytest.warns(RuntimeWarning, match="triton kernel failed.*It drew"):
        assert choice.whole_call(None, jnp.dtype(jnp.bfloat16), VOCAB) is None


def run_check(*flags):
    parser = argparse.ArgumentParser()
    check.register(parser.add_subparsers())
    arguments = parser.parse_args(["check", "--batch-size=8", "--vocab-size=200", *flags])
    return arguments.run(arguments)


def test_the_report_tells_sound_back_ends_from_faulty_ones(capsys, monkeypatch, triton):
    assert run_check("--implementation=xla") == 0
    report = capsys.readouterr().out
    assert f"jax {jax.__version__}" in report
    assert all(word in report for word in ("32/32", "everything", "processed", "block", "xla: ok"))

    trials = check.device_check.trials
    monkeypatch.setattr(check.device_check, "trials", lambda *sizes: list(trials(*sizes))[:9])  # one compile
    monkeypatch.setattr("tpu_spec.backends.triton.why_unavailable", lambda: None)
    monkeypatch.setitem(choice._DRAWS, "pallas", ignores_top_p)
    monkeypatch.setattr("tpu_spec.sampling.tpu_rows.draw_rows", leaves_every_row_to_the_draw)
    monkeypatch.setattr("tpu_spec.triton_kernels.jax_call.call", does_not_compile)
    assert run_check("--implementation=pallas", "--implementation=triton") == 1
    report = capsys.readouterr().out
    assert "pallas: FAILED\ntriton: FAILED\n  NotImplementedError: Mosaic failed to compile\n" in report
    with pytest.raises(ValueError, match="--batch-size"):
        run_check("--batch-size=0")


def test_wrong_logprobs_fail_the_check():
    trial = next(trial for trial in check.device_check.trials([8], 200) if trial.name == "everything")
    shifted = [
        output._replace(logprobs=output.logprobs._replace(sampled=output.logprobs.sampled - 0.1))
        for output in check.device_check.reference_outputs(trial)
    ]
    assert check.device_check.run_trial(trial, "xla", shifted).num_different == 32
