"""Requests that join and leave, too few KV blocks, and interrupts. One compiled engine serves most."""

import collections
import contextlib
import dataclasses
import gc
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engine import tiny
from tests.engine.processes import environment
from tests.engine.twins import twin_of
from tests.sampler.harness import random_request
from tpu_spec import Engine, SamplingParams
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.runtime.runner import Runner

# Four slots could use 64 blocks.
OPTIONS = {
    "dtype": "float32",
    "max_num_seqs": 4,
    "min_batch_bucket": 4,
    "max_model_len": 64,
    "prefill_chunk_size": 8,
    "max_prefill_seqs": 2,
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


@pytest.fixture(scope="module")
def block_engine(target, head):
    return Engine.from_pretrained(target, draft=head, method="block", **OPTIONS | {"max_prefill_seqs": 1})


def drain(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {update.request_id: update.output for update in engine.step() if update.output}
    return outputs


def essence(output):
    """The acceptance counts show that the drafter's cache is right too, which the text cannot."""
    return output.token_ids, output.text, output.finish_reason, output.accepted_by_position


def mixed_request(rng):
    """Many prompts begin alike, so that they share blocks."""
    prompt = [*[5, 6, 7] * rng.integers(0, 5), *rng.integers(3, 12, rng.integers(1, 12)).tolist()]
    params = dataclasses.replace(
        params := random_request(rng, tiny.VOCAB, max_tokens=rng.integers(8, 32)),
        stop=["a"] if rng.random() < 0.2 else None,
        seed=None if rng.random() < 0.1 else params.seed,
        n=3 if rng.random() < 0.1 else 1,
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
    uncached = twin_of(engine, enable_prefix_caching=False)
    alone = [
        [*map(essence, uncached.generate([prompt], params, extra_inputs=[extra])[0].outputs)]
        for prompt, params, extra in requests
    ]
    before, answers, reasons, memory = engine.stats(), np.zeros(SOAK_REQUESTS, int), collections.Counter(), []
    streamed, aborted, num_tokens = {}, np.zeros(SOAK_REQUESTS, bool), 0

    def step():
        nonlocal num_tokens
        for update in engine.step():
            index = update.request_id
            streamed[index][update.index] += update.token_ids  # a KeyError if it has had its last update
            if update.output:
                samples = update.output.outputs
                answers[index] += 1
                reasons.update(sample.finish_reason for sample in samples)
                num_tokens += sum(len(sample.token_ids) for sample in samples)
                assert streamed.pop(index) == [sample.token_ids for sample in samples]
                assert any(sample.finish_reason == "abort" for sample in samples) == aborted[index]
                for sample, expected in zip(samples, alone[index], strict=True):
                    if requests[index][1].seed is not None and sample.finish_reason == "abort":
                        assert sample.token_ids == expected[0][: len(sample.token_ids)]
                    elif requests[index][1].seed is not None:
                        assert essence(sample) == expected

    with record_compiles() as compiles, jax.transfer_guard("disallow"):
        for index, (prompt, params, extra) in enumerate(requests):
            while engine.stats().num_waiting >= 6 or rng.random() < 0.3:
                step()
            engine.add_request(index, prompt, params, extra_inputs=extra)
            streamed[index] = [[] for _ in range(params.n)]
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
    assert after.num_cached_tokens - before.num_cached_tokens > 4 * SOAK_REQUESTS
    assert (after.num_free_blocks, after.num_waiting, after.num_running) == (24, 0, 0)
    assert (compiles, after.num_compiles) == ([], 0)
    finished = {name: count - before.num_finished[name] for name, count in after.num_finished.items()}
    assert finished == {"repetition": 0, **reasons}
    assert after.num_output_tokens - before.num_output_tokens == num_tokens
    # One object or array kept for each request would show.
    assert (memory[-1] - memory[0] < [SOAK_REQUESTS / 2, 1]).all()


@slow
def test_a_preempted_request_keeps_its_text_where_the_noise_depends_on_the_round(block_engine):
    engine = block_engine
    params = [dataclasses.replace(LONG, seed=seed, logit_bias={3: 7, 6: 7}) for seed in range(12)]
    alone = [engine.generate([[5, 6, 7]], one)[0] for one in params]
    assert engine.generate([[5, 6, 7]] * 12, params) == alone
    stats = engine.stats()
    assert (stats.num_preemptions > 5, stats.num_compiles) == (True, 4)
    accepted, drafted = np.sum([(x.accepted_by_position, x.drafted_by_position) for x in alone], axis=0)
    assert stats.acceptance_by_position == pytest.approx(accepted / drafted)
    assert stats.tokens_per_step == pytest.approx(12 * 50 / sum(x.num_target_steps for x in alone))
    assert stats.tokens_per_step > 1.2


class Counting:
    """Allows 10, then 11, and so on."""

    next_token = 10

    def accept(self, token_ids):
        self.next_token += len(token_ids)

    def fill_bitmasks(self, drafts, bitmasks):
        is_allowed = np.arange(320) == self.next_token + np.arange(len(bitmasks))[:, None]
        bitmasks[:] = np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32)


@slow
def test_a_grammar_goes_on_where_it_was_preempted(engine):
    before = engine.stats().num_preemptions
    (output,) = engine.generate([[5]], dataclasses.replace(LONG, n=4), grammars=[Counting()])
    assert [sample.token_ids for sample in output.outputs] == [list(range(10, 60))] * 4
    assert engine.stats().num_preemptions > before


@slow
def test_each_call_is_dispatched_before_the_last_is_read(engine, monkeypatch):
    dispatched, lead, decode, device_get = [], [], Runner.decode, jax.device_get

    def read(report):
        calls = [i for i, earlier in enumerate(dispatched) if earlier.integers is report.integers]
        lead.extend(len(dispatched) - 1 - i for i in calls)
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
def test_an_interrupt_at_any_line_of_a_step_changes_no_text(block_engine):
    engine, rng = block_engine, np.random.default_rng(0)
    fields = {"seed": 1, "max_tokens": 12, "logit_bias": {70: 7, 72: 7}, "logprobs": 1}
    params = [
        SamplingParams(**fields, n=2, bad_words_token_ids=[[70, 70, 70]]),
        SamplingParams(**fields, stop="dfd", frequency_penalty=0.5, prompt_logprobs=1),
    ]
    expected, lines_left, num_interrupts = engine.generate([[5] * 9] * 2, params), 0, 0

    def interrupt(frame, event, _):
        nonlocal lines_left
        # An interrupt as `step` returns would lose what it returns, as with any function.
        if "tpu_spec" not in frame.f_code.co_filename or frame.f_code.co_name in ("step", "_step"):
            return None
        lines_left -= event == "line"
        if lines_left == 0 and event == "line":
            raise KeyboardInterrupt
        return interrupt

    for _ in range(100):
        for index, one in enumerate(params):
            engine.add_request(index, [5] * 9, one)
        lines_left, updates, tracer = rng.integers(1, 9000), [], sys.gettrace()
        while engine.has_unfinished_requests():
            sys.settrace(interrupt)
            try:
                updates += engine.step()
            except KeyboardInterrupt:
                num_interrupts += 1
            finally:
                sys.settrace(tracer)
        for index, output in enumerate(expected):
            own = [update for update in updates if update.request_id == index]
            (actual,) = [update.output for update in own if update.output]
            assert [*map(essence, actual.outputs)] == [*map(essence, output.outputs)]
            assert len(actual.prompt_logprobs or ()) == len(output.prompt_logprobs or ())
            for place, sample in enumerate(output.outputs):
                pieces = [update for update in own if update.index == place]
                assert "".join(update.text for update in pieces) == sample.text
                assert [token for update in pieces for token in update.token_ids] == sample.token_ids
                assert sum(len(update.logprobs) for update in pieces) == len(sample.token_ids)
        assert engine.stats().num_free_blocks == 24
    assert num_interrupts > 50


@slow
def test_ctrl_c_inside_a_grammar_gives_it_each_token_once(engine):
    class Interrupted(Counting):
        def accept(self, token_ids):
            super().accept(token_ids)
            if self.next_token in (12, 13):
                signal.raise_signal(signal.SIGINT)

    handler, outputs = signal.signal(signal.SIGINT, signal.default_int_handler), {}
    engine.add_request(0, [5], LONG, grammar=Interrupted())
    with pytest.raises(KeyboardInterrupt):
        drain(engine)
    while not outputs:
        with contextlib.suppress(KeyboardInterrupt):
            outputs = drain(engine)
    signal.signal(signal.SIGINT, handler)
    assert outputs[0].token_ids == list(range(10, 60))


@slow
@pytest.mark.parametrize(("name", "draft", "row"), [("engine", "drafter", 9), ("block_engine", "head", 3)])
def test_an_infinite_embedding_fails_only_a_request_that_holds_its_token(
    request, tmp_path, target, name, draft, row
):
    """The drafter favours token 9, to which the target gives no probability under top-k."""
    engine, draft = twin_of(request.getfixturevalue(name)), request.getfixturevalue(draft)
    weights, draft_weights = (load_file(folder / "model.safetensors") for folder in (target, draft))
    weights["lm_head.weight"][9], draft_weights["lm_head.weight"][row] = 0, 3
    tiny.save(tmp_path, json.loads((draft / "config.json").read_text()), draft_weights)
    params = [dataclasses.replace(LONG, seed=seed, top_k=20, max_tokens=20) for seed in range(3)]
    engine.update_weights(weights, draft=tmp_path)
    expected = engine.generate([[5] * 6] * 3, params)

    weights["model.embed_tokens.weight"][9] = np.inf
    engine.update_weights(weights)
    spoiler, *outputs = engine.generate([[5] * 5 + [9], *[[5] * 6] * 3], [LONG, *params])
    assert (spoiler.finish_reason, outputs) == ("error", expected)
    (forced,) = engine.generate([[5]], dataclasses.replace(LONG, allowed_token_ids=[9]))
    assert (forced.finish_reason, forced.token_ids) == ("error", [9])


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


ON_EACH_HOST = """
import sys
from tpu_spec import Engine
from tpu_spec.cli.main import main

def add_request(self, *arguments, add=Engine.add_request, **options):
    add(self, *arguments, **options)
    print(f"seed={self._scheduler.requests[arguments[0]].samples[0].params.seed};", flush=True)

Engine.add_request = add_request
sys.exit(main(sys.argv[1:]))
"""


@slow
@pytest.mark.parametrize("k", [2, pytest.param("auto", marks=pytest.mark.exhaustive)])
def test_two_hosts_of_two_devices_finish_a_job_with_one_devices_text(engine, target, head, tmp_path, k):
    fields = [{"seed": seed, "max_tokens": 40, "top_p": 0.9, "logprobs": seed} for seed in range(5)]
    expected = engine.generate([[5, 6] * 4] * 5, [SamplingParams(**one) for one in fields])
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"prompt_token_ids": [5, 6] * 4, **one}) for one in [*fields, {}]]
    source.write_text("\n".join(lines))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = {name: value for name, value in OPTIONS.items() if name != "max_queue_len"}
    options |= {"model": target, "draft": head, "input": source, "output": output}
    options |= {
        "max_tokens": 5,
        "num_speculative_tokens": k,
        "max_prefill_seqs": 1,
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
    assert (first_seeds, len(first_seeds)) == (second_seeds, 6)
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda result: result["index"])
    assert [result["token_ids"] for result in results[:-1]] == [x.token_ids for x in expected]
