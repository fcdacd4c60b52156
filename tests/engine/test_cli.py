"""The command line, on a tiny model."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import time
import types
from unittest import mock

import jax
import pytest

from tpu_spec import Capacities, Engine, SamplingParams
from tpu_spec.cli.main import main
from tpu_spec.jobs.json_lines import read_prompts
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.outputs import RequestOutput

# A background job, as these tests may be, starts with Ctrl-C ignored.
IN_THE_FOREGROUND = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("tpu_spec", run_name="__main__")
"""
EVERY_FLAG = {
    "temperature": "0.8",
    "top_k": "40",
    "top_p": "0.9",
    "min_p": "0.01",
    "seed": "-5",
    "repetition_penalty": "1.2",
    "frequency_penalty": "0.1",
    "presence_penalty": "-0.2",
    "logit_bias": '{"70": 3}',
    "allowed_token_ids": json.dumps(list(range(60, 90))),
    "bad_words_token_ids": "[[70, 70]]",
    "min_tokens": "3",
    "max_tokens": "20",
    "stop_token_ids": "[5, 6]",
    "logprobs": "2",
    "prompt_logprobs": "1",
    "n": "3",
    "logprob_token_ids": "[7, 8]",
    "thinking_token_budget": "0",
    "truncate_prompt_tokens": "-1",
    "repetition_detection": '{"max_pattern_size": 2, "min_count": 3}',
}


def test_every_sampling_flag_reaches_the_engine(target, monkeypatch):
    seen = []

    def add_request(self, request_id, prompt, params, **_):
        seen.append((prompt == self.tokenizer.encode_chat("Hi"), params))
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "add_request", add_request)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in EVERY_FLAG.items()]
    flags += ["--stop=a", "--stop=b", "--bad-words=c", "--bad-words=d"]
    flags += ["--ignore-eos", "--no-skip-special-tokens", "--include-stop-str-in-output"]
    for given in (flags, ["--trace-decode-token-ids=5,6"]):  # which goes with few of the others
        assert main(["generate", f"--model={target}", *given, "--json", "Hi"]) == 130
    fields = {name: json.loads(value) for name, value in EVERY_FLAG.items()}
    fields |= {"stop": ["a", "b"], "bad_words": ["c", "d"]}
    fields |= {"ignore_eos": True, "skip_special_tokens": False, "include_stop_str_in_output": True}
    trace = {"trace_decode_token_ids": [5, 6]}
    assert seen == [(True, SamplingParams(**fields)), (True, SamplingParams(**trace))]
    assert (fields | trace).keys() == {field.name for field in dataclasses.fields(SamplingParams)}


@pytest.mark.slow
def test_streamed_text_and_json_agree_with_speculation_on_and_off(target, capsys):
    command = [
        "generate",
        f"--model={target}",
        "--dtype=float32",
        "--seed=1",
        "--max-tokens=30",
        "--allowed-token-ids=70,71",
        "Hi",
    ]
    assert main(command) == 0
    streamed = capsys.readouterr()
    assert "1.00 tokens per target step, 0 compiles after warm-up" in streamed.err
    assert "\r" not in streamed.err  # a progress bar is for a terminal
    assert main([*command, "--draft=ngram", "--json", "--logprobs=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result.keys() > {field.name for field in dataclasses.fields(RequestOutput)}
    assert (result["text"] + "\n", len(result["logprobs"]), result["compiles_after_warmup"]) == (
        streamed.out,
        30,
        0,
    )
    assert (result["tokens_per_target_step"] > 1, result["num_fallback_rows"]) == (True, 0)


def test_the_models_defaults_fill_in_the_flags_unless_they_are_turned_off(target, tmp_path, monkeypatch):
    seen = []

    def add_request(self, request_id, prompt, params, **_):
        seen.append(params)
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "add_request", add_request)
    model = shutil.copytree(target, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    for flags in ([], ["--generation-config=vllm"]):
        main(["generate", f"--model={model}", "--top-k=5", "--seed=1", *flags, "Hi"])
    assert seen == [SamplingParams(temperature=0.6, top_k=5, seed=1), SamplingParams(top_k=5, seed=1)]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tpu-spec {importlib.metadata.version('tpu-spec')}\n"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--top-p=2"], "top_p"),
        (["--logprobs=1"], "--json"),
        (["--n=2"], "--json"),
        (["--logprob-token-ids=5"], "--json"),
        (["--return-sampling-mask"], "--json"),
        (["--chat-template-kwargs=[1]"], "chat_template_kwargs"),
        (["--grammar=missing.lark"], "missing.lark"),
        (["--raw", '--chat-template-kwargs={"a": 1}'], "chat_template_kwargs"),
        (["--max-model-len=5"], "max_model_len"),
        (["--capacities=[]"], "--capacities"),
        (["--json-schema=missing.json"], "missing.json"),
        (["--draft=./no/such/folder"], "no/such/folder"),
    ],
)
def test_a_mistake_gives_one_line(target, capsys, flags, named):
    assert main(["generate", f"--model={target}", *flags, "Hi"]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("tpu-spec: error: ")
    assert named in last_line


def test_running_out_of_memory_gives_one_line_and_a_bug_keeps_its_traceback(target, capsys, monkeypatch):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(Engine, "from_pretrained", fail)
    message = "RESOURCE_EXHAUSTED: Used 17G of 15G.\nLargest allocations:"
    assert main(["generate", f"--model={target}", "Hi"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("tpu-spec: error: Out of memory. Lower")
    message = "INTERNAL: a bug"
    with pytest.raises(jax.errors.JaxRuntimeError):
        main(["generate", f"--model={target}", "Hi"])


@pytest.mark.slow
def test_ctrl_c_while_compiling_stops_cleanly(target):
    screen, terminal = pty.openpty()  # where the progress bar says what is being compiled
    termios.tcsetwinsize(terminal, (24, 200))
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            IN_THE_FOREGROUND,
            "generate",
            f"--model={target}",
            "--max-model-len=99",
            "Hi",
        ],
        stderr=terminal,
    ) as process:
        os.close(terminal)
        seen = b""
        while b"prefill" not in seen:
            seen += os.read(screen, 4096)
        time.sleep(3)
        process.send_signal(signal.SIGINT)
        with open(screen, "rb", buffering=0) as rest, contextlib.suppress(OSError):  # Linux's end of file
            while more := rest.read(4096):
                seen += more
        assert (b"Traceback" in seen, process.wait()) == (False, 130)


@pytest.mark.slow
def test_triton_without_a_gpu_is_refused(target):
    if jax.default_backend() == "gpu":
        pytest.skip("there is a GPU")
    command = [
        sys.executable,
        "-m",
        "tpu_spec",
        "generate",
        f"--model={target}",
        "--implementation=triton",
        "Hi",
    ]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "implementation='triton' needs" in result.stderr


@pytest.mark.slow
def test_bench_reports_each_setting(target, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "bench.json"), "--plot", str(tmp_path / "bench.png")]
    assert (
        main(
            [
                "bench",
                "generate",
                "--model",
                str(target),
                "--draft",
                str(target),
                "-k",
                "2",
                "--max-tokens=7",
                "--dtype=float32",
                *files,
            ]
        )
        == 0
    )
    assert "the best K is 2" in capsys.readouterr().out
    plain, speculating = json.loads((tmp_path / "bench.json").read_text())["measurements"]
    assert (plain["tokens_per_target_step"], plain["speedup"]) == (1, 1)
    assert speculating["tokens_per_target_step"] == pytest.approx(7 / 3)
    assert speculating["acceptance_by_position"] == [1, 1]
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_every_engine_flag_reaches_the_engines_that_bench_compares(target, head, monkeypatch):
    seen = []

    def from_pretrained(_, **options):
        seen.append(options)
        output = types.SimpleNamespace(
            error=None, token_ids=[1], num_target_steps=1, drafted_by_position=[], accepted_by_position=[]
        )
        return mock.Mock(tokenizer=None, generate=lambda prompts, _: [output] * len(prompts))

    monkeypatch.setattr(Engine, "from_pretrained", from_pretrained)
    numbers = ["max_num_seqs", "min_batch_bucket", "max_model_len", "num_steps", "prefill_chunk_size"]
    numbers += ["max_prefill_seqs", "block_size", "num_blocks", "tensor_parallel_size"]
    given = {name: value for value, name in enumerate(numbers, start=2)} | {
        "dtype": "bfloat16",
        "logprobs_mode": "processed",
        "implementation": "xla",
        "method": "block",
        "num_speculative_tokens": "auto",
    }
    command = ["bench", "generate", f"--model={target}", "--draft", "suffix", f"suffix+{head}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    command += ['--draft-config={"a": 1}', '--capacities={"max_logprobs": 3}', "--cache-dir=kept"]
    command += ["--return-sampling-mask", '--thinking-tags=["<", ">"]']
    assert main([*command, "--no-enable-prefix-caching"]) == 0
    given |= {"return_sampling_mask": True, "thinking_tags": ["<", ">"]}
    given |= {"capacities": Capacities(max_logprobs=3), "enable_prefix_caching": False}
    given |= {"cache_dir": "kept", "draft_config": {"a": 1}}
    assert seen == [
        given | {"draft": None, "draft_config": None, "method": "coupled", "num_speculative_tokens": 0},
        given | {"draft": "suffix"},
        given | {"draft": ["suffix", str(head)]},
    ]
    assert {field.name for field in dataclasses.fields(EngineConfig)} - given.keys() == {"max_queue_len"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_are_read_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes('{"prompt": "é\u2028x"}\r\n\r\n {"id": 1, "prompt": "b"}'.encode(encoding))
    assert read_prompts(path) == ["é\u2028x", "b"]
    path.write_bytes('{"prompt": "a"}\n{"text": "b"}\n'.encode(encoding))
    with pytest.raises(ValueError, match=r"line 2.*prompt"):
        read_prompts(path)
