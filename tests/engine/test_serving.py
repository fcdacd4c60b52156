"""Requests that join and leave, too few KV blocks, and the batch job. One compiled engine serves them all."""

import collections
import dataclasses
import gc
import json
import os
import queue
import re
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.processes import environment
from tests.sampler.harness import random_request
from tpu_spec import Engine, SamplingParams
from tpu_spec.cli import json_lines
from tpu_spec.cli.job_results import Results
from tpu_spec.cli.main import main
from tpu_spec.runtime.compile_counter import record_compiles
from tpu_spec.runtime.runner import Runner

# Four slots could use 64 blocks.
OPTIONS = {
    "dtype": "float32",
    "max_num_seqs": 4,
    "min_batch_bucket": 4,
    "max_model_len": 64,
    "prefill_chunk_size": 8,
    "block_size": 4,
    "num_blocks": 24,
    "num_steps": 2,
    "num_speculative_tokens": 2,
    "max_queue_len": 16,
}
LONG = SamplingParams(seed=1, max_tokens=50, ignore_eos=True)
SOAK_REQUESTS = int(os.environ.get("TPU_SPEC_SOAK_REQUESTS", 400))
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(target, drafter):
    engine = Engine.from_pretrained(target, draft=drafter, **OPTIONS)
    engine.precompile()
    return engine


def drain(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {update.request_id: update.output for update in engine.step() if update.output}
    return outputs


def essence(output):
    """The acceptance counts show that the drafter's cache is right too, which the text cannot."""
    return output.token_ids, output.text, output.finish_reason, output.accepted_by_position


def mixed_request(rng):
    prompt = rng.integers(3, 12, rng.integers(1, 24)).tolist()
    params = random_request(rng, tiny.VOCAB, max_tokens=rng.integers(8, 32))
    params = dataclasses.replace(
        params, stop=["a"] if rng.random() < 0.2 else None, seed=None if rng.random() < 0.1 else params.seed
    )
    embeds = rng.normal(size=(len(prompt), tiny.WIDTH)) * rng.choice([1, np.nan])
    return prompt, params, {"prompt_embeds": embeds} if rng.random() < 0.1 else None


def memory_in_use():
    gc.collect()
    return np.array([sys.getallocatedblocks(), sum(array.nbytes for array in jax.live_arrays())])


@slow
def test_a_soak_with_aborts_nans_and_too_few_blocks(engine):
    rng = np.random.default_rng(0)
    requests = [mixed_request(rng) for _ in range(SOAK_REQUESTS)]
    alone = [
        essence(engine.generate([prompt], params, extra_inputs=[extra])[0])
        for prompt, params, extra in requests
    ]
    before, answers, reasons, memory = engine.stats(), np.zeros(SOAK_REQUESTS, int), collections.Counter(), []
    streamed, aborted, num_tokens = {}, np.zeros(SOAK_REQUESTS, bool), 0

    def step():
        nonlocal num_tokens
        for update in engine.step():
            index, output = update.request_id, update.output
            streamed[index] += update.token_ids  # a KeyError if it has had its last update
            if output:
                answers[index] += 1
                reasons[output.finish_reason] += 1
                num_tokens += len(output.token_ids)
                assert streamed.pop(index) == output.token_ids
                assert (output.finish_reason == "abort") == aborted[index]
                if requests[index][1].seed is not None and aborted[index]:
                    assert output.token_ids == alone[index][0][: len(output.token_ids)]
                elif requests[index][1].seed is not None:
                    assert essence(output) == alone[index]

    with record_compiles() as compiles, jax.transfer_guard("disallow"):
        for index, (prompt, params, extra) in enumerate(requests):
            while engine.stats().num_waiting >= 6 or rng.random() < 0.3:
                step()
            engine.add_request(index, prompt, params, extra_inputs=extra)
            streamed[index] = []
            if rng.random() < 0.1:
                victim = int(rng.choice(list(streamed)))
                engine.abort(victim)
                aborted[victim] = True
            if index + 1 in (SOAK_REQUESTS // 4, SOAK_REQUESTS):
                while engine.has_unfinished_requests():
                    step()
                memory.append(memory_in_use())

    after = engine.stats()
    assert (answers == 1).all()
    assert min(reasons[reason] for reason in ("stop", "length", "abort", "error")) > SOAK_REQUESTS / 50
    assert after.num_preemptions - before.num_preemptions > SOAK_REQUESTS / 20
    assert (after.num_free_blocks, after.num_waiting, after.num_running) == (24, 0, 0)
    assert (compiles, after.num_compiles) == ([], 0)
    assert {name: count - before.num_finished[name] for name, count in after.num_finished.items()} == reasons
    assert after.num_output_tokens - before.num_output_tokens == num_tokens
    # One object or array kept for each request would show.
    assert (memory[-1] - memory[0] < [SOAK_REQUESTS / 2, 1]).all()


@slow
def test_a_preempted_request_keeps_its_text_where_the_noise_depends_on_the_round(target, head):
    engine = Engine.from_pretrained(target, draft=head, method="block", **OPTIONS)
    params = [dataclasses.replace(LONG, seed=seed, logit_bias={3: 7, 6: 7}) for seed in range(12)]
    alone = [engine.generate([[5, 6, 7]], one)[0] for one in params]
    assert engine.generate([[5, 6, 7]] * 12, params) == alone
    stats = engine.stats()
    assert (stats.num_preemptions > 5, stats.num_compiles) == (True, 4)
    accepted, drafted = np.sum([(x.accepted_by_position, x.drafted_by_position) for x in alone], axis=0)
    assert stats.acceptance_by_position == pytest.approx(accepted / drafted)
    assert stats.tokens_per_step == pytest.approx(12 * 50 / sum(x.num_target_steps for x in alone))
    assert stats.tokens_per_step > 1.2


@slow
def test_a_grammar_goes_on_where_it_was_preempted(engine):
    class Counting:
        """Allows 10, then 11, and so on."""

        next_token = 10

        def accept(self, token_ids):
            self.next_token += len(token_ids)

        def fill_bitmasks(self, drafts, bitmasks):
            is_allowed = np.arange(320) == self.next_token + np.arange(len(bitmasks))[:, None]
            bitmasks[:] = np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32)

    before = engine.stats().num_preemptions
    outputs = engine.generate([[5]] * 4, LONG, grammars=[Counting() for _ in range(4)])
    assert [output.token_ids for output in outputs] == [list(range(10, 60))] * 4
    assert engine.stats().num_preemptions > before


@slow
def test_each_call_is_dispatched_before_the_last_is_read(engine, monkeypatch):
    dispatched, lead, decode, device_get = [], [], Runner.decode, jax.device_get

    def read(report):
        lead.extend(len(dispatched) - 1 - i for i, earlier in enumerate(dispatched) if earlier is report)
        return device_get(report)

    monkeypatch.setattr(Runner, "decode", lambda *args: dispatched.append(decode(*args)) or dispatched[-1])
    monkeypatch.setattr(jax, "device_get", read)
    engine.generate([[5]], LONG)
    assert (set(lead), len(lead) > 8) == ({1}, True)


@slow
def test_an_interrupted_step_loses_no_request(engine, monkeypatch):
    expected = engine.generate([[5], [6]], LONG)
    for index in range(2):
        engine.add_request(index, [5 + index], LONG)
    updates = [update for _ in range(4) for update in engine.step()]

    def interrupt(runner, *_):
        runner._take_state()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_call", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert updates
    assert drain(engine) == dict(enumerate(expected))


@slow
def test_other_threads_may_add_requests_while_the_engine_steps(engine):
    params, outputs = dataclasses.replace(LONG, max_tokens=6), {}
    (expected,) = engine.generate([[5]], params)
    threads = [threading.Thread(target=engine.add_request, args=(i, [5], params)) for i in range(16)]
    for thread in threads:
        thread.start()
        outputs |= {update.request_id: update.output for update in engine.step() if update.output}
    for thread in threads:
        thread.join()
    assert outputs | drain(engine) == dict.fromkeys(range(16), expected)


def test_input_past_a_limit_is_refused_at_once(target):
    engine = Engine.from_pretrained(target, **OPTIONS)
    with pytest.raises(ValueError, match="100000000 characters, more than max_model_len=64"):
        engine.add_request("text", "a" * 10**8)
    with pytest.raises(ValueError, match="max_model_len=64"):
        engine.add_request("ids", range(10**12))
    for index in range(16):
        engine.add_request(index, "a" * 63)
    with pytest.raises(ValueError, match="request_id=3"):
        engine.add_request(3, "a")
    with pytest.raises(queue.Full, match="max_queue_len=16"):
        engine.add_request(16, "a")
    with pytest.raises(RuntimeError, match="add_request"):
        engine.generate("a")
    for index in range(17):
        engine.abort(index)
    assert [update.output.finish_reason for update in engine.step()] == ["abort"] * 16
    with pytest.raises(ValueError, match="Raise it to 16"):
        Engine.from_pretrained(target, **OPTIONS | {"num_blocks": 15})


REQUESTS = [
    {"id": "first", "prompt": "é\u2028x", "seed": 1},
    {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "logprobs": 1, "top_k": None},
    {"prompt": "Hi", "raw": True, "seed": 2, "max_tokens": 20, "logit_bias": {"70": 3}},
    {"prompt_token_ids": [5, 6], "seed": 3},
]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]


@pytest.fixture
def job(engine, monkeypatch, tmp_path):
    """Runs `tpu-spec generate` on these bytes, and returns its results in order, or None if it refused."""
    monkeypatch.setattr(Engine, "from_pretrained", lambda *_, **__: engine)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(data, *flags):
        source.write_bytes(data.encode() if isinstance(data, str) else data)
        if main(
            ["generate", "--model=m", f"--input={source}", f"--output={output}", "--max-tokens=5", *flags]
        ):
            return None
        return sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda result: result["index"])

    run.output = output
    return run


@slow
def test_a_job_gives_each_line_its_own_parameters_in_any_ordinary_form_of_the_file(engine, job):
    chat = engine.tokenizer.encode_chat
    expected = engine.generate(
        [chat("é\u2028x"), chat("Hi"), "Hi", [5, 6]],
        [
            SamplingParams(seed=1, max_tokens=5),
            SamplingParams(temperature=0, max_tokens=5),
            SamplingParams(seed=2, max_tokens=20, logit_bias={70: 3}),
            SamplingParams(seed=3, max_tokens=5),
        ],
    )
    results = job("\n".join(LINES) + "\n")
    assert [(x["token_ids"], x["text"]) for x in results] == [(x.token_ids, x.text) for x in expected]
    assert (results[0]["id"], len(results[1]["logprobs"])) == ("first", 5)
    for encoding, ending in [
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n \r\n"),
        ("utf-8", "\r"),
        ("utf-8", "\n\ufeff"),
    ]:
        job.output.unlink()
        assert job(ending.join(LINES).encode(encoding)) == results


@slow
def test_a_job_that_was_killed_anywhere_completes_without_loss_or_duplicates(engine, job):
    data = "\n".join([*LINES, "{"])
    expected, whole = job(data), job.output.read_bytes()
    ends = np.cumsum([len(line) for line in whole.splitlines(keepends=True)])
    for size in [0, 4, *ends, *ends - 1, *ends[:-1] + 30]:
        job.output.write_bytes(whole[:size])
        before = sum(engine.stats().num_finished.values())
        assert job(data) == expected
        # The bad line's result comes first, and the engine never sees that line.
        assert sum(engine.stats().num_finished.values()) - before == (ends[1:] > size).sum()


@slow
def test_a_bad_line_is_named_and_is_run_again_once_it_is_mended(job, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_CHARS", 5000)
    bad = {
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": "a", "temprature": 1}': "Did you mean 'temperature'",
        b'{"prompt": "a", "seed": 1, "seed": 2}': "'seed' twice",
        b'{"prompt": "a", "logit_bias": {"300": 1}}': "logit_bias",
        b'{"prompt": "a", "json_schema": 1}': "json_schema",
        b'{"prompt": 5}': "prompt must",
        b'{"messages": [{"role": "user"}]}': "messages",
        b'{"seed": 1}': "prompt",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": "a",': "not JSON",
        b'"a"': "object",
        b'{"prompt": "a", "id": ' + b"[" * 700 + b"]" * 700 + b"}": "nested",
        b'{"prompt": "' + b"a" * 100 + b'"}': "max_model_len",
        b'{"prompt": "' + b"a" * 20_000 + b'"}': "limit of 5000",
    }
    *errors, good = job(b"\n\n".join([*bad, LINES[0].encode()]))
    assert good["finish_reason"] == "length"
    for index, (result, named) in enumerate(zip(errors, bad.values(), strict=True)):
        assert result["error"].startswith(f"Line {2 * index + 1}: ")
        assert (named in result["error"], result["finish_reason"]) == (True, "error")
    mended, *rest = job(b"\n\n".join([LINES[3].encode(), *list(bad)[1:], LINES[0].encode()]))
    assert (mended["error"], rest) == (None, [*errors[1:], good])


@slow
def test_a_job_never_writes_into_what_is_not_its_own(job, capsys):
    def assert_refused(named, *arguments):
        before = job.output.read_bytes()
        assert job(*arguments) is None
        assert (named in capsys.readouterr().err, job.output.read_bytes()) == (True, before)

    job(LINES[0])
    assert_refused("another input", LINES[1])
    assert_refused("sampling flags", LINES[0], "--top-k=3")
    assert_refused("no requests", "\n")
    assert_refused("both", LINES[0], f"--input={job.output}")
    other_job = Results(job.output)
    assert_refused("Another job", LINES[0])
    other_job.close()
    job.output.write_text("my notes")
    assert_refused("not a result", LINES[0])


ON_EACH_HOST = """
import sys
from tpu_spec import Engine
from tpu_spec.cli.main import main

def add_request(self, *arguments, add=Engine.add_request, **options):
    add(self, *arguments, **options)
    print(f"seed={self._scheduler.requests[arguments[0]].params.seed};", flush=True)

Engine.add_request = add_request
sys.exit(main(sys.argv[1:]))
"""


@slow
def test_two_hosts_of_two_devices_finish_a_job_with_one_devices_text(job, target, head, tmp_path):
    long = [json.dumps({"prompt": "x", "seed": seed, "max_tokens": 40, "top_p": 0.9}) for seed in range(3)]
    expected = job("\n".join([*LINES, *long, '{"prompt": "unseeded"}']), f"--model={target}")
    job.output.write_text(json.dumps(expected[0]) + "\n")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = {name: value for name, value in OPTIONS.items() if name != "max_queue_len"}
    options |= {"model": target, "draft": head, "input": tmp_path / "in.jsonl", "output": job.output}
    options |= {
        "max_tokens": 5,
        "tensor_parallel_size": 4,
        "coordinator": f"127.0.0.1:{port}",
        "num_processes": 2,
    }
    command = [sys.executable, "-c", ON_EACH_HOST, "generate"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    hosts = [
        subprocess.Popen(
            [*command, f"--process-id={i}"], env=environment(2), stdout=subprocess.PIPE, text=True
        )
        for i in range(2)
    ]
    try:
        printed = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first_seeds, second_seeds = (re.findall(r"seed=(\d+);", text) for text in printed)  # Gloo prints too
    assert (first_seeds, len(first_seeds)) == (second_seeds, 7)
    results = sorted(map(json.loads, job.output.read_text().splitlines()), key=lambda result: result["index"])
    assert [result["token_ids"] for result in results[:-1]] == [x["token_ids"] for x in expected[:-1]]
