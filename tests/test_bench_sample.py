"""`tpu-spec bench sample`, and the sorting sampler that it compares with."""

import importlib.util
import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests import oracle
from tpu_spec import SamplingParams
from tpu_spec.bench import jax_timing, sampler_tasks, workloads
from tpu_spec.bench.sorting import sample_by_sorting
from tpu_spec.cli.main import main


@pytest.mark.slow
def test_it_writes_a_table_json_and_a_plot(tmp_path, capsys):
    np.save(
        tmp_path / "rows.npy", workloads.synthetic_rows(3, 100).astype(ml_dtypes.bfloat16).view(np.uint16)
    )
    files = [f"--logits={tmp_path}/rows.npy", f"--json={tmp_path}/times.json", f"--plot={tmp_path}/times.png"]
    cases = ["--case", "top-k", "extras", "coupled"]
    assert main(["bench", "sample", "--vocab-size=256", "--batch-size=2", *cases, *files]) == 0
    top_k, extras, coupled = json.loads((tmp_path / "times.json").read_text())["timings"]
    assert {"tpu-spec", "one read", "sorting"} <= top_k["microseconds"].keys()
    assert extras["microseconds"].keys() == coupled["microseconds"].keys() == {"tpu-spec", "one read"}
    ratio = extras["microseconds"]["tpu-spec"] / top_k["microseconds"]["tpu-spec"]
    assert f" {ratio:.2f}\ncoupled" in capsys.readouterr().out
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_splits_a_vocabulary_that_the_chips_do_not_divide():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    command = "bench sample --vocab-size=255 --batch-size=2 --case=bad-words --tensor-parallel-size=2"
    printed = subprocess.check_output(
        [sys.executable, "-m", "tpu_spec", *command.split()],
        env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
        text=True,
    )
    assert printed.startswith("2 x cpu, 255 synthetic")
    assert float(printed.splitlines()[-1].split()[2].replace(",", "")) > 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--logits=absent.npy", "absent.npy"),
        ("--batch-size=0", "--batch-size"),
        ("--tensor-parallel-size=99", "--tensor-parallel-size"),
        ("--plot=a.txt", "must end in"),
    ],
)
def test_a_bad_flag_is_named(flag, message, capsys):
    assert main(["bench", "sample", flag]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_rollout_cases_time_calls_that_give_masks_and_logprobs(monkeypatch):
    def call_once(function, *arguments):
        return function(0, *arguments)

    monkeypatch.setattr(jax_timing, "_seconds_per_call", call_once)
    tasks = sampler_tasks.tasks(workloads.synthetic_rows(2, 1100), sampler_tasks.ROLLOUT_CASES, [2], 1100)
    scored, masked, large = (jax_timing.time_ours(task, "reference") for task in tasks)
    assert scored.sampling_mask is None
    assert np.isfinite(scored.logprobs.sampled).all()
    for out in (masked, large):
        assert (out.sampling_mask == out.token_ids[:, None]).sum(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("cases", "peers"),
    [
        (["greedy", "top-k"], {"sorting", "FlashInfer", "vLLM"}),
        (["penalty", "penalty-top-p", "extras", "bad-words", *sampler_tasks.ROLLOUT_CASES], {"vLLM"}),
        ([sampler_tasks.VERIFY_BASELINE, "coupled"], set()),
    ],
)
def test_a_cuda_peer_is_timed_only_on_cases_that_it_can_do(cases, peers, monkeypatch):
    torch = pytest.importorskip("torch")
    from tpu_spec.bench import cuda_peers

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    for task in sampler_tasks.tasks(workloads.synthetic_rows(2, 1100), cases, [2], 1100):
        assert cuda_peers.installed(task, torch.zeros(task.logits.shape), []).keys() == peers


def test_widening_keeps_a_rows_best_tokens_and_adds_only_from_its_tail():
    rows = workloads.synthetic_rows(2, 100).astype(ml_dtypes.bfloat16).astype(np.float32)
    widened = workloads.widen(rows, 2, 1000).astype(np.float32)
    np.testing.assert_array_equal(np.sort(widened)[:, -50:], np.sort(rows)[:, -50:])


def test_for_a_mesh_the_ids_stay_where_the_model_put_them():
    rows = np.random.default_rng(0).normal(size=(2, 100)).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(workloads.widen(rows, 2, 1000, keep_ids=True)[:, :100], rows)


def test_the_sorting_sampler_draws_from_the_right_distribution():
    row, fields = np.linspace(2, -2, 20, dtype=np.float32), {"top_k": 9, "top_p": 0.9, "min_p": 0.01}
    columns = (np.full(20_000, value) for value in (0.8, *fields.values()))
    counts = np.bincount(sample_by_sorting(0, np.tile(row, (20_000, 1)), *columns), minlength=20)
    assert (
        oracle.chi_square_p(counts, oracle.probabilities(row, SamplingParams(temperature=0.8, **fields)))
        > 1e-3
    )
    assert (
        oracle.chi_square_p(counts, oracle.probabilities(row, SamplingParams(temperature=1, **fields))) < 1e-6
    )
