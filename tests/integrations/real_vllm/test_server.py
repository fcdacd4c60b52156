"""`vllm serve` on loopback, with its default scheduling and its warm-up, and the `openai` client."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import openai
import pytest

from tests.integrations.real_vllm import expected
from tests.integrations.real_vllm.expected import Answer
from tests.integrations.real_vllm.tiny_models import FREQUENT_IDS, TOKENIZER, VOCAB

# These only fit the server to a CPU.
SIZES = "--dtype float32 --max-num-seqs 8 --max-num-batched-tokens 64 --block-size 16"
# /inference/v1/generate is the one route that takes a trace and returns masks.
FEATURES = [
    "--enable-scale-out",
    "--enable-trace-replay",
    "--reasoning-config",
    json.dumps(expected.REASONING),
]
RAW = ["none raw_logprobs", pytest.param("eagle3 raw_logprobs", marks=pytest.mark.exhaustive)]
OTHER_MODES = [
    pytest.param(f"{drafter} {mode}", marks=pytest.mark.exhaustive)
    for mode in ("processed_logprobs", "raw_logits", "processed_logits")
    for drafter in ("none", "eagle3")
]
# tpu-inference's own warm-up misses the first, and compiles the others for bfloat16 alone.
RUNNERS_LATE_COMPILES = {"split", "run_compute_logits", "_select_from_array_fn"}
BAD_PARAMETERS = [
    ({"logit_bias": {VOCAB: 1.0}}, "logit_bias"),
    ({"min_tokens": 20, "max_tokens": 10}, "min_tokens"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"repetition_penalty": 1e-60}, "repetition_penalty"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"top_p": 0}, "top_p"),
    ({"logprobs": 1, "logprob_token_ids": [VOCAB]}, "logprob_token_ids"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
    (expected.DEAD_END, "No token is left.*Loosen"),
]
LONGEST_LISTS = {
    "prompt": FREQUENT_IDS,
    "seed": 1,
    "max_tokens": 4,
    "min_tokens": 4,
    "top_k": 1024,
    "presence_penalty": 1,
    "logit_bias": dict.fromkeys(range(1024), -1.0),
    "stop_token_ids": [*range(300, 555)],  # and the model's own
    "bad_words": [*(letter * 255 for letter in "ABCD"), "E", "F", "G", "H"],
    "allowed_token_ids": [*range(VOCAB)],
    "logprob_token_ids": [*range(128)],
    "logprobs": 1,
}
ONE_MORE = [
    ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, r"logit_bias has 1025.*--additional-config"),
    ({"stop_token_ids": [*range(300, 556)]}, r"stop_token_ids.* has 257.*max_stop_token_ids"),
    ({"bad_words": [*LONGEST_LISTS["bad_words"], "I"]}, r"bad_words.* has 1025.*max_bad_words_tokens"),
    ({"bad_words": ["A" * 256]}, r"bad_words has 256 tokens.*Shorten"),
    ({"logprob_token_ids": [*range(129)]}, "logprob_token_ids"),
    ({"logprob_token_ids": None, "logprobs": 21}, "logprobs"),
]


@dataclasses.dataclass
class Server:
    client: openai.OpenAI
    log: Path
    warm_up_log: str
    logprobs_mode: str

    def late_compiles(self):
        return compiles(self.log.read_text().removeprefix(self.warm_up_log))


@pytest.fixture(scope="module")
def server(request, model, drafters, tmp_path_factory):
    """It returns sampling masks in the one mode that vLLM allows them in."""
    drafter, mode = request.param.split()
    if (drafter, mode, importlib.metadata.version("vllm-tpu")) == ("eagle3", "processed_logprobs", "0.31.0"):
        pytest.skip("vLLM 0.31 refuses sampling masks under speculation")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [
        "vllm",
        "serve",
        model,
        *f"--served-model-name tiny --host 127.0.0.1 --port {port} {SIZES} --logprobs-mode {mode}".split(),
        *FEATURES,
        *["--return-sampling-mask"] * (mode == "processed_logprobs"),
    ]
    if config := drafters[drafter]:
        command += ["--speculative-config", json.dumps(config)]
    environment = os.environ | {
        "TPU_SPEC_VLLM": "1",
        "JAX_LOG_COMPILES": "1",
        "VLLM_XLA_CHECK_RECOMPILATION": "1",
        "MIN_TOKEN_BUCKET": "64",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # saves importing vLLM again
    }
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=300)
    try:
        deadline = time.monotonic() + 900
        while not is_up(client):
            assert process.poll() is None, log.read_text()[-5000:]
            assert time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(1)
        yield Server(client, log, log.read_text(), mode)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_up(client):
    with contextlib.suppress(openai.APIConnectionError):
        return bool(client.models.list())
    return False


def extra_body(request):
    body = {name: value for name, value in request.items() if name not in ("prompt", "regex")}
    grammar = {"structured_outputs": {"regex": request["regex"]}} if "regex" in request else {}
    return body | grammar | {"return_token_ids": True, "return_tokens_as_token_ids": True}


def token_id(name):
    return int(name.removeprefix("token_id:"))


def complete(client, request, **options):
    return client.completions.create(
        model="tiny", prompt=request["prompt"], extra_body=extra_body(request), **options
    )


def check_completion(client, request, **how):
    (choice,) = complete(client, request).choices
    places = choice.logprobs.top_logprobs if choice.logprobs else ()
    logprobs = [{token_id(name): value for name, value in place.items()} for place in places]
    of_prompt = [
        {int(token): each["logprob"] for token, each in place.items()}
        for place in (choice.prompt_logprobs or ())[1:]
    ]
    expected.check(request, Answer(choice.token_ids, logprobs, of_prompt), **how)


def generate(client, request):
    params = {name: value for name, value in request.items() if name != "prompt"}
    body = {"model": "tiny", "token_ids": request["prompt"], "sampling_params": params}
    url = client.base_url.join("/inference/v1/generate")
    return client.post(str(url), body=body, cast_to=object)["choices"][0]


def check_generated(client, request, logprobs_mode):
    choice = generate(client, request)
    places = choice["logprobs"]["content"] if choice["logprobs"] else ()
    logprobs = [
        {each["token_id"]: each["logprob"] for each in (place, *place["top_logprobs"])} for place in places
    ]
    answer = Answer(choice["token_ids"], logprobs, sampling_mask=choice["sampling_mask"])
    how = {"logprobs_mode": logprobs_mode, "return_sampling_mask": logprobs_mode == "processed_logprobs"}
    expected.check(request, answer, is_chat=True, **how)


def check_chat(client, request, **how):
    body = extra_body(request) | {"logprobs": True}
    if request["logprobs"] and "logprob_token_ids" not in request:  # otherwise `logprobs=True` stands alone
        body["top_logprobs"] = request["logprobs"]
    messages = [{"role": "user", "content": TOKENIZER.decode(request["prompt"])}]
    (choice,) = client.chat.completions.create(model="tiny", messages=messages, extra_body=body).choices
    logprobs = [
        {token_id(each.token): each.logprob for each in (place, *place.top_logprobs)}
        for place in choice.logprobs.content
    ]
    expected.check(request, Answer(choice.token_ids, logprobs), is_chat=True, **how)


def check_cancelled(client, request):
    with complete(client, request | {"max_tokens": 80, "min_tokens": 80}, stream=True) as stream:
        token_ids = next(iter(stream)).choices[0].token_ids
    begun = request | {"max_tokens": len(token_ids), "min_tokens": 80, "logprobs": None}
    expected.check(begun, Answer(token_ids))


def check_refused(client, request, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(client, {"prompt": FREQUENT_IDS} | request)


def ask(client, index):
    request = expected.with_every_parameter(index) | {"max_tokens": 10, "min_tokens": 6}
    match index % 10:
        case 0:
            check_refused(client, *BAD_PARAMETERS[index // 10 % len(BAD_PARAMETERS)])
        case 1:
            check_cancelled(client, request)
        case 2 | 3:
            check_completion(client, expected.with_grammar(index) | {"max_tokens": 14})
        case 4 | 5:
            check_chat(client, request)
        case 6:
            check_completion(client, {name: value for name, value in request.items() if name != "seed"})
        case 7:
            biases = dict.fromkeys(range(600), -1.0)
            check_completion(
                client, {"prompt": FREQUENT_IDS, "seed": index, "max_tokens": 4, "logit_bias": biases}
            )
        case _:
            check_completion(client, request)


def compiles(log):
    return set(re.findall(r"Compiling jit\((.+?)\) with", log))


@pytest.mark.parametrize("server", RAW, indirect=True)
def test_500_mixed_requests_are_answered_rightly_or_refused(server):
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda index: ask(server.client, index), range(500)))
    check_completion(server.client, expected.with_every_parameter(500))
    assert {"write_records", "mask_logits"} < compiles(server.warm_up_log)
    assert server.late_compiles() <= RUNNERS_LATE_COMPILES


def ask_as_for_reasoning_or_training(server, index):
    client, mode, short = server.client, server.logprobs_mode, {"max_tokens": 14, "min_tokens": 10}
    match index % 7:
        case 0:
            check_completion(client, expected.with_budget(index // 7) | short, logprobs_mode=mode)
        case 1:
            check_chat(client, expected.with_budget(index // 7) | short, logprobs_mode=mode)
        case 2:
            check_completion(client, expected.with_listed_ids(index) | short, logprobs_mode=mode)
        case 3:
            check_chat(client, expected.with_listed_ids(index, 30) | short, logprobs_mode=mode)
        case 4:
            request = expected.with_prompt_logprobs(index) | short | {"logprobs": 20}
            check_completion(client, request, logprobs_mode=mode)
        case 5:
            check_generated(client, expected.with_trace(index, 2 if mode.startswith("raw") else None), mode)
        case _:
            check_generated(client, expected.with_budget(index // 7) | short, mode)


def send_long_lists(server, until):
    for longer, message in itertools.cycle(ONE_MORE):
        check_completion(server.client, LONGEST_LISTS, logprobs_mode=server.logprobs_mode)
        check_refused(server.client, LONGEST_LISTS | longer, message)
        if until.is_set() and longer is ONE_MORE[-1][0]:
            return


@pytest.mark.parametrize("server", RAW + OTHER_MODES, indirect=True)
def test_budgets_listed_ids_traces_and_masks_are_right_beside_the_longest_lists(server):
    is_done = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        other_client = pool.submit(send_long_lists, server, until=is_done)
        try:
            list(pool.map(lambda index: ask_as_for_reasoning_or_training(server, index), range(49)))
        finally:
            is_done.set()
        other_client.result()
    refused = [
        ({"trace_decode_token_ids": [5], "thinking_token_budget": 1}, "not supported with thinking"),
        ({"prompt_logprob_start": 1}, "prompt_logprob"),
    ]
    if server.logprobs_mode.startswith("processed"):
        refused += [
            ({"trace_decode_token_ids": [5], "logprobs": 1}, "trace_decode_token_ids has no logprobs")
        ]
    if server.logprobs_mode == "processed_logprobs":
        refused += [({"top_k": 1025}, "1025.*max_sampling_mask"), ({"top_k": 0}, "top_k > 0")]
    for request, message in refused:
        with pytest.raises(openai.BadRequestError, match=message):
            generate(server.client, {"prompt": FREQUENT_IDS, "top_k": 5} | request)
    assert server.late_compiles() <= RUNNERS_LATE_COMPILES


@pytest.mark.parametrize("server", RAW, indirect=True)
def test_several_samples_of_one_request_differ(server):
    choices = complete(server.client, {"prompt": FREQUENT_IDS, "seed": 1, "min_tokens": 16}, n=3).choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
