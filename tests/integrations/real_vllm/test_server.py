"""`vllm serve` on loopback, with its default scheduling and its warm-up, and the `openai` client."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import openai
import pytest

from tests.integrations.real_vllm import expected
from tests.integrations.real_vllm.expected import Answer
from tests.integrations.real_vllm.tiny_models import FREQUENT, FREQUENT_IDS, TOKENIZER, VOCAB

# These only fit the server to a CPU.
SIZES = "--dtype float32 --max-num-seqs 8 --max-num-batched-tokens 64 --block-size 16"
# tpu-inference's own warm-up misses these.
RUNNERS_LATE_COMPILES = {"split", "run_compute_logits", "_select_from_array_fn"}
# It compiles these two for bfloat16, whatever the model's dtype.
RUNNERS_LATE_COMPILES |= {"_prepare_inputs", "extend_logits_simple"}
BAD_PARAMETERS = [
    ({"logit_bias": dict.fromkeys(range(1100), 1.0)}, r"logit_bias has 1100.*--additional-config"),
    ({"stop_token_ids": [*range(300)], "min_tokens": 1}, r"stop_token_ids.* has 300.*max_stop_token_ids"),
    ({"bad_words": [letter * 100 for letter in FREQUENT]}, r"bad_words.* has 1200.*max_bad_words_tokens"),
    ({"logit_bias": {VOCAB: 1.0}}, "logit_bias"),
    ({"bad_words": ["AB" * 150]}, r"bad_words has 300 tokens.*Shorten"),
    ({"min_tokens": 20, "max_tokens": 10}, "min_tokens"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"repetition_penalty": 1e-60}, "repetition_penalty"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"top_p": 0}, "top_p"),
    ({"logprobs": 1, "logprob_token_ids": [5]}, "logprob_token_ids"),
    (expected.DEAD_END, "No token is left.*Loosen"),
]


@dataclasses.dataclass
class Server:
    client: openai.OpenAI
    log: Path
    warm_up_log: str


@pytest.fixture(scope="module", params=["none", pytest.param("eagle3", marks=pytest.mark.exhaustive)])
def server(request, model, drafters, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [
        "vllm",
        "serve",
        model,
        *f"--served-model-name tiny --host 127.0.0.1 --port {port} {SIZES}".split(),
    ]
    if config := drafters[request.param]:
        command += ["--speculative-config", json.dumps(config)]
    environment = os.environ | {
        "TPU_SPEC_VLLM": "1",
        "JAX_LOG_COMPILES": "1",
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
        yield Server(client, log, log.read_text())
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


def check_completion(client, request):
    (choice,) = complete(client, request).choices
    places = choice.logprobs.top_logprobs if choice.logprobs else ()
    logprobs = [{token_id(name): value for name, value in place.items()} for place in places]
    expected.check(request, Answer(choice.token_ids, logprobs))


def check_chat(client, request):
    body = extra_body(request) | {"logprobs": True}
    if request["logprobs"]:  # otherwise `logprobs=True` stands alone
        body["top_logprobs"] = request["logprobs"]
    messages = [{"role": "user", "content": TOKENIZER.decode(request["prompt"])}]
    (choice,) = client.chat.completions.create(model="tiny", messages=messages, extra_body=body).choices
    logprobs = [
        {token_id(each.token): each.logprob for each in (place, *place.top_logprobs)}
        for place in choice.logprobs.content
    ]
    expected.check(request, Answer(choice.token_ids, logprobs), is_chat=True)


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


def test_500_mixed_requests_are_answered_rightly_or_refused(server):
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda index: ask(server.client, index), range(500)))
    check_completion(server.client, expected.with_every_parameter(500))
    assert {"write_records", "mask_logits"} < compiles(server.warm_up_log)
    assert compiles(server.log.read_text().removeprefix(server.warm_up_log)) <= RUNNERS_LATE_COMPILES


def test_several_samples_of_one_request_differ(server):
    choices = complete(server.client, {"prompt": FREQUENT_IDS, "seed": 1, "min_tokens": 16}, n=3).choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
