"""`tpu-spec generate --input`. One compiled engine serves every job."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from tests.engine import fuzzing, tiny
from tpu_spec import Engine, SamplingParams
from tpu_spec.cli.main import main
from tpu_spec.jobs import json_lines
from tpu_spec.jobs.job import seed_of_line
from tpu_spec.jobs.results import Results
from tpu_spec.models.generation_config import sampling_defaults
from tpu_spec.runtime.intake import seed_of_sample

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not reach the model")]

TEMPLATE = (
    "{% if tools is not none %}{{ tools[0].function.name }}{% endif %}{% for m in messages %}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | items | list }}{% endfor %}{% endfor %}"
    f"{tiny.CHAT_TEMPLATE}{{{{ mood }}}}"
)
REQUESTS = [
    {"id": "first", "prompt": "é\u2028x", "seed": 1},
    {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "logprobs": 1, "top_k": None},
    {"prompt": "Hi", "raw": True, "seed": 2, "max_tokens": 20, "logit_bias": {"70": 3}},
    {"prompt_token_ids": [5, 6], "seed": 3},
]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
OPENAI = {
    "model": "gpt-4o",
    "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}],
    "max_completion_tokens": 7,
    "logprobs": True,
    "top_logprobs": 2,
    "n": 1,
    "response_format": {"type": "text"},
    "tools": TOOLS,
    "tool_choice": "auto",
    "chat_template_kwargs": {"mood": "!"},
    "stream": False,
    "user": "u",
    "seed": 4,
}
TEXT_FIELDS = {
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "bad_words": ["xy"],
    "truncate_prompt_tokens": 3,
    "repetition_detection": {"max_pattern_size": 2, "min_count": 4},
    "logprob_token_ids": [5, 6],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    engine = Engine.from_pretrained(
        folder, dtype="float32", max_num_seqs=4, min_batch_bucket=4, max_model_len=96
    )
    engine.precompile()
    return engine


@pytest.fixture
def job(engine, folder, monkeypatch, tmp_path):
    """Runs `tpu-spec generate` on these bytes, and returns its results in order, or None if it failed."""

    def from_pretrained(model, generation_config="auto", **_):
        defaults = SamplingParams(**sampling_defaults(model, generation_config))
        monkeypatch.setattr(engine, "default_sampling_params", defaults)
        return engine

    monkeypatch.setattr(Engine, "from_pretrained", from_pretrained)
    shutil.copytree(folder, tmp_path / "m")
    monkeypatch.chdir(tmp_path)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(data, *flags):
        data = "\n".join(map(json.dumps, data)) if isinstance(data, list) else data
        source.write_bytes(data.encode() if isinstance(data, str) else data)
        if main(
            ["generate", "--model=m", f"--input={source}", f"--output={output}", "--max-tokens=5", *flags]
        ):
            return None
        lines = filter(bytes.strip, output.read_bytes().splitlines())
        return sorted(map(json.loads, lines), key=lambda result: result["index"])

    run.output = output
    return run


def num_run(engine):
    return sum(engine.stats().num_finished.values())


def keep_results(job, *indices):
    """Leaves the file as a kill might have, and returns it."""
    lines = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(kept := b"".join(x for x in lines if json.loads(x)["index"] in indices))
    return kept


def assert_refused(job, capsys, named, *arguments):
    before = job.output.read_bytes()
    assert job(*arguments) is None
    assert (named in capsys.readouterr().err, job.output.read_bytes()) == (True, before)


def write_defaults(**values):
    Path("m/generation_config.json").write_text(json.dumps(values))


def tokens(results):
    return [result["token_ids"] for result in results]


def batch_line(body, url="/v1/chat/completions"):
    return {"custom_id": "request-1", "method": "POST", "url": url, "body": body}


def tool_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}], "seed": 1}


def test_each_line_has_its_own_parameters_in_any_ordinary_form_of_the_file(engine, job):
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
        ("utf-16-be", "\n"),
        ("utf-8", "\r"),
        ("utf-8", "\n\ufeff"),
        ("utf-8", " \u00a0\n\t"),
    ]:
        job.output.unlink()
        assert job(ending.join(LINES).encode(encoding)) == results


def test_openai_requests_give_the_results_of_plain_lines(engine, job):
    prompt = engine.tokenizer.encode_chat("a\nb", tools=TOOLS, mood="!")
    assert engine.tokenizer.decode(prompt) == "fuser: a\nbassistant: !"
    plain = {"prompt_token_ids": prompt, "max_tokens": 7, "logprobs": 2, "seed": 4}
    completion = {"model": "x", "prompt": "Hi", "seed": 2, "logprobs": 1, "echo": False}
    pairs = [
        (OPENAI, plain),
        (batch_line(OPENAI), plain),
        (OPENAI | {"top_logprobs": None}, plain | {"logprobs": 0}),
        (OPENAI | {"logprobs": False, "top_logprobs": 0}, plain | {"logprobs": None}),
        (batch_line(completion, "/v1/completions"), {"prompt": "Hi", "raw": True, "seed": 2, "logprobs": 1}),
        (batch_line({"prompt": [[5, 6]], "seed": 3}, "/v1/completions"), REQUESTS[3]),
        (tool_call('{"a": 1}'), tool_call({"a": 1})),
        (
            OPENAI | {"max_completion_tokens": "7", "seed": "4", "logprobs": "TRUE", "top_logprobs": "2"},
            plain,
        ),
        (
            OPENAI | {"temperature": "0.7", "prompt_cache_options": {"ttl": "30m"}},
            plain | {"temperature": 0.7},
        ),
    ]
    results = job([line for pair in pairs for line in pair])
    assert [result.pop("custom_id", None) for result in results[:4]] == [None, None, "request-1", None]
    for openai, own in zip(results[::2], results[1::2], strict=True):
        assert (openai["error"], len(openai["token_ids"]) > 4) == (None, True)
        assert tiny.without(openai, "index", "fingerprint", "custom_id", "response") == tiny.without(
            own, "index", "fingerprint"
        )


def test_every_way_to_give_a_schema_constrains_the_output(job):
    pytest.importorskip("llguidance")
    schema = {"enum": ["xy"]}
    wrapped = {"name": "answer", "strict": True, "schema": schema}
    ways = [
        {"json_schema": schema},
        {"json_schema": wrapped},
        {"response_format": {"type": "json_schema", "json_schema": wrapped}},
        {"extra_body": {"guided_json": schema}},
        {"structured_outputs": {"json": json.dumps(schema)}},
        {"structured_outputs": {"json": schema}, "response_format": {"type": "text"}},
        {"response_format": {"type": "json_object"}},
    ]
    *results, any_object = job([{"prompt": "a", "seed": 0} | way for way in ways])
    assert ({result["text"] for result in results}, any_object["text"][0]) == ({'"xy"'}, "{")


def test_every_way_to_give_a_choice_a_regex_or_a_grammar_holds_and_replaces_the_flags(job):
    pytest.importorskip("llguidance")
    Path("g.lark").write_bytes('start: "f"\r\n'.encode("utf-8-sig"))
    ways = [
        way
        for name, value in {"choice": ["xy"], "regex": "x[y]", "grammar": 'root ::= "x" "y"'}.items()
        for way in ({name: value}, {f"guided_{name}": value}, {"structured_outputs": {name: value}})
    ]
    lines = [{"prompt": "a"} | way for way in ways]
    lines += [*map(batch_line, lines), {"prompt": "a"}]
    for flag in ("--choice=f", "--regex=f", "--grammar=g.lark"):
        assert [result["text"] for result in job(lines, flag)] == ["xy"] * 18 + ["f"]
        job.output.unlink()


def test_the_fields_of_text_give_the_engines_output_from_any_form_of_line_or_from_flags(engine, job):
    fields = TEXT_FIELDS | {"seed": 5, "max_tokens": 30, "allowed_token_ids": [1, 90, 91]}
    (expected,) = engine.generate("Hello", SamplingParams(**fields))
    assert ("<s>" in expected.text, expected.finish_reason, len(expected.prompt_token_ids)) == (
        True,
        "repetition",
        3,
    )
    line = {"prompt": "Hello" * 99} | fields
    spelt = {"skip_special_tokens": "no", "truncate_prompt_tokens": "3", "logprobs": 0}
    results = job([line | {"raw": True}, batch_line(line | spelt, "/v1/completions")])
    job.output.unlink()
    flags = [
        "--no-skip-special-tokens",
        "--bad-words=xy",
        "--truncate-prompt-tokens=3",
        "--logprob-token-ids=5,6",
    ]
    flags.append(f"--repetition-detection={json.dumps(fields['repetition_detection'])}")
    from_flags, chat = job(
        [tiny.without(line, *TEXT_FIELDS) | {"raw": True}, {"prompt": "a" * 999, "logprobs": 1}], *flags
    )
    names = ("prompt_token_ids", "text", "finish_reason", "stop_reason", "seed")
    for result in (*results, from_flags):
        assert [result[name] for name in names] == [getattr(expected, name) for name in names]
        assert (result["cumulative_logprob"], [*result["logprobs"][0]["top"]]) == (
            pytest.approx(expected.cumulative_logprob),
            ["5", "6"],
        )
        assert not result.keys() & {"weights_versions", "sampling_mask"}
    assert (engine.tokenizer.decode(chat["prompt_token_ids"]), len(chat["logprobs"][0]["top"])) == ("t: ", 1)


def test_openais_own_types_parse_each_batch_result(engine, job):
    types = pytest.importorskip("openai.types")
    chat, completions = pytest.importorskip("openai.types.chat"), "/v1/completions"
    looping = {"allowed_token_ids": [90], "repetition_detection": {"max_pattern_size": 1, "min_count": 2}}
    hello = {"prompt": "Hello", "seed": 1, "logprobs": 2, "max_tokens": 12}
    lines = [
        batch_line(OPENAI | {"n": 2, "max_completion_tokens": 20}),
        batch_line(OPENAI | {"logprob_token_ids": [90, 1]} | looping),
        batch_line({"messages": OPENAI["messages"], "logit_bias": {tiny.EOS: 100}}),
        batch_line(hello | {"allowed_token_ids": [1, 90, 91, 92], "stop": "z"}, completions),
        batch_line(hello | {"return_tokens_as_token_ids": True}, completions),
        batch_line(hello | {"top_p": 2}, completions),
        batch_line(hello | {"allowed_token_ids": [5], "bad_words_token_ids": [[5, 5]]}, completions),
        batch_line({}, "/v1/embeddings"),
        OPENAI,
    ]
    *results, bare = job(lines)
    responses = [result["response"] for result in results]
    assert [x["status_code"] for x in responses] == [200] * 5 + [400, 500, 400]
    assert ("response" in bare, len({x["request_id"] for x in responses})) == (False, 8)
    kinds = [chat.ChatCompletion] * 3 + [types.Completion] * 2
    bodies = [
        kind.model_validate(x["body"], strict=True) for kind, x in zip(kinds, responses[:5], strict=True)
    ]
    for result in results[5:]:
        assert (
            types.ErrorObject.model_validate(result["response"]["body"]["error"]).message == result["error"]
        )
    for body, result in zip(bodies, results[:5], strict=True):
        num_read, num_written = (
            len(result["prompt_token_ids"]),
            sum(map(len, tokens(result.get("outputs", [result])))),
        )
        assert body.usage.to_dict() == {
            "prompt_tokens": num_read,
            "completion_tokens": num_written,
            "total_tokens": num_read + num_written,
        }

    two, looped, ended, stopped, by_ids = (body.choices for body in bodies)
    for choice, sample in zip(two, results[0]["outputs"], strict=True):
        content = choice.logprobs.content
        spelt = b"".join(
            bytes(x.bytes or ())
            for x, token in zip(content, sample["token_ids"], strict=True)
            if token > tiny.EOS
        )
        assert choice.message.content == sample["text"] == spelt.decode(errors="replace")
        assert [(x.logprob, [y.logprob for y in x.top_logprobs]) for x in content] == [
            (x["logprob"], [*x["top"].values()]) for x in sample["logprobs"]
        ]
    assert (looped[0].finish_reason, looped[0].stop_reason) == ("length", "repetition_detected")
    assert [x.token for x in looped[0].logprobs.content[0].top_logprobs] == ["x", "<s>"]
    assert (ended[0].finish_reason, ended[0].message.content, ended[0].logprobs) == ("stop", "", None)
    logprobs = stopped[0].logprobs
    assert (stopped[0].stop_reason, "".join(logprobs.tokens).replace("<s>", "")) == (
        "z",
        stopped[0].text + "z",
    )
    assert logprobs.text_offset == [
        len("".join(logprobs.tokens[:i]).replace("<s>", "")) for i in range(len(logprobs.tokens))
    ]
    assert [
        top[x] for top, x in zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
    ] == logprobs.token_logprobs
    assert by_ids[0].logprobs.tokens == [f"token_id:{x}" for x in results[4]["token_ids"]]


def test_several_samples_and_prompt_logprobs_are_in_the_result_only_if_asked_for(engine, job):
    (expected,) = engine.generate([[5, 6]], SamplingParams(seed=3, max_tokens=5, n=3, prompt_logprobs=1))
    plain, more = job([REQUESTS[3], REQUESTS[3] | {"n": 3, "prompt_logprobs": 1}])
    assert more.keys() - plain.keys() == {"outputs", "prompt_logprobs"}
    assert [sample["token_ids"] for sample in more["outputs"]] == [x.token_ids for x in expected.outputs]
    assert len({str(sample["token_ids"]) for sample in more["outputs"]}) == 3
    first, second = more["prompt_logprobs"]
    assert (first, second["logprob"]) == (None, pytest.approx(expected.prompt_logprobs[1].logprob))


def test_a_job_that_was_killed_anywhere_completes_without_loss_or_duplicates(engine, job):
    data = "\n".join([*LINES, "{"])
    expected, whole = job(data), job.output.read_bytes()
    ends = np.cumsum([len(line) for line in whole.splitlines(keepends=True)])
    for size in [0, 4, *ends, *ends - 1, *ends[:-1] + 30]:
        tails = [b"\0" * 4096] * bool(size > ends[-2]) + [b"\n", b"\r\n \n\0\0"] * (size in ends[-2:])
        for tail in (b"", *tails):
            job.output.write_bytes(whole[:size] + tail)
            before = num_run(engine)
            assert job(data) == expected
            # The bad line's result comes first, and the engine never sees that line.
            assert num_run(engine) - before == (ends[1:] > size).sum()
    job.output.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"))
    assert job(data) == expected


def test_the_first_releases_results_are_kept_and_its_fingerprints_still_hold(engine, job):
    """The file answers the last three of `REQUESTS`, and refuses a line with a field that is now known."""
    old = (Path(__file__).parent / "first_release_results.jsonl").read_bytes()
    requests = [*REQUESTS, {"prompt": "a", "top_p": 2}, {"prompt": "a", "seed": 4, "model": "gpt"}]
    fresh = job(requests)
    job.output.write_bytes(old)
    before = num_run(engine)
    resumed = job(requests, "--model=./m/", "--logprobs-mode=processed")  # which it did not record
    kept = [line for line in old.splitlines(keepends=True) if b'"error": null' in line]
    assert (job.output.read_bytes().startswith(b"".join(kept)), num_run(engine) - before) == (True, 2)
    assert [x["token_ids"] for x in resumed] == [x["token_ids"] for x in fresh]
    assert [x["fingerprint"] for x in resumed[1:4]] == [x["fingerprint"] for x in fresh[1:4]]


@pytest.mark.parametrize("release", ["aca1943", "d16adfa"])
def test_a_released_versions_job_resumes_with_a_seed_for_each_line_and_no_new_default(job, capsys, release):
    """Each release wrote its file for these lines with --seed 1, and could not read the third."""
    plain = {"prompt": "a"}
    lines = [plain, plain, plain | {"prompt_cache_options": {"mode": "explicit"}}]
    lines += [plain | {"seed": 7, "temperature": 0.5}, plain, plain]
    fresh = job(lines, "--seed=1")
    shutil.copy(Path(__file__).with_name("old_results") / f"{release}.jsonl", job.output)
    keep_results(job, 0, 1, 2, 3)
    finished = [x for x in job.output.read_bytes().splitlines(keepends=True) if b'"error": null' in x]
    write_defaults(temperature=0.6)
    assert_refused(job, capsys, "--generation-config vllm", lines, "--seed=1")
    resumed = job(lines, "--seed=1", "--generation-config=vllm")
    assert all(x["fingerprint"] == fresh[x["index"]]["fingerprint"] for x in map(json.loads, finished))
    assert (len(finished), job.output.read_bytes().startswith(b"".join(finished))) == (3, True)
    assert tokens(resumed[2:]) == tokens(fresh[2:])
    assert resumed[0]["token_ids"] == resumed[1]["token_ids"] != fresh[0]["token_ids"]
    assert job(lines, "--seed=1", "--generation-config=vllm") == resumed


def test_fields_that_are_now_parameters_leave_a_released_jobs_fingerprints_as_they_were(engine, job):
    """d16adfa wrote the file. It took these fields only at their defaults, and so refused the last line."""
    pytest.importorskip("llguidance")
    folder = Path(__file__).with_name("old_results")
    lines, old = ((folder / f"d16adfa_vllm_fields{x}.jsonl").read_bytes() for x in ("_input", ""))
    Path("schema.json").write_text('{"enum": ["xy"]}')
    flags = ["--ignore-eos", "--stop=a", "--json-schema=schema.json"]
    fresh = job(lines, *flags)
    job.output.write_bytes(old)
    before, stored = num_run(engine), sorted(map(json.loads, old.splitlines()), key=lambda x: x["index"])
    *kept, retried = job(lines, *flags)
    assert (kept, num_run(engine) - before, retried["error"]) == (stored[:-1], 1, None)
    assert [(x["fingerprint"], x["text"]) for x in kept] == [
        (x["fingerprint"], x["text"]) for x in fresh[:-1]
    ]


def test_each_line_has_its_own_seed_and_minus_one_is_none(engine, job):
    lines = [{"prompt_token_ids": [5]}] * 2 + [{"prompt_token_ids": [5], "seed": -1}] * 3
    seeded = job(lines, "--seed=1")
    params = [SamplingParams(seed=seed_of_line(1, index), max_tokens=5) for index in range(5)]
    assert tokens(seeded) == [output.token_ids for output in engine.generate([[5]] * 5, params)]
    keep_results(job, 0, 3)
    assert job(lines, "--seed=1") == seeded
    job.output.unlink()
    assert len({str(ids) for ids in tokens(seeded + job(lines, "--max-tokens=20"))}) == 10
    seeds = {
        seed_of_sample(seed_of_line(flag, i), n) for flag in range(9) for i in range(9) for n in range(9)
    }
    assert (len(seeds), seed_of_line(1, 0)) == (9**3, 10839640076845830723)


def test_a_line_comes_before_the_flags_and_those_before_the_models_defaults(engine, job):
    write_defaults(temperature=0.5, top_k=3, repetition_penalty=1.5)
    lines = [REQUESTS[3], REQUESTS[3] | {"top_k": 0, "temperature": 2}]
    with_defaults = job(lines, "--temperature=5")
    job.output.unlink()
    without = job(lines, "--generation-config=vllm")
    fields = [{"temperature": 5, "top_k": 3}, {"temperature": 2}]
    fields = [*(x | {"repetition_penalty": 1.5} for x in fields), {}, {"temperature": 2}]
    expected = engine.generate([[5, 6]] * 4, [SamplingParams(seed=3, max_tokens=5, **x) for x in fields])
    assert tokens(with_defaults + without) == [output.token_ids for output in expected]


def test_other_model_defaults_refuse_a_resume_only_if_a_line_depends_on_them(job, capsys):
    lines = [REQUESTS[1], REQUESTS[3] | {"top_p": 0.5}]  # the first is greedy
    expected = job(lines)
    keep_results(job, 0)
    write_defaults(top_p=0.9, temperature=1.0, top_k=-1, max_new_tokens=9)
    assert_refused(job, capsys, "top_p would now apply", [*lines, REQUESTS[3]])
    assert tokens(job(lines)) == tokens(expected)
    job([*lines, REQUESTS[3]])
    assert_refused(job, capsys, "another top_p", [*lines, REQUESTS[3]], "--generation-config=vllm")


def test_a_resume_needs_the_same_checkpoint_wherever_it_is_now(job, capsys):
    expected = job(REQUESTS)
    keep_results(job, 1)
    shutil.copytree("m", "copy", copy_function=shutil.copyfile)
    tiny.write_model(Path("m"), seed=1)
    assert_refused(job, capsys, "other weights", REQUESTS)
    assert tokens(job(REQUESTS, "--model=copy")) == tokens(expected)


def test_lines_share_cached_prompts_only_under_the_same_salt(engine, job):
    def num_cached(**salt):
        before = engine.stats().num_cached_tokens
        job([{"prompt_token_ids": list(range(100, 170))} | salt])
        job.output.unlink()
        return engine.stats().num_cached_tokens - before

    counts = [num_cached(), num_cached(), num_cached(cache_salt="a"), num_cached(cache_salt="a")]
    assert [*counts, num_cached(cache_salt="b")] == [0, 64, 0, 64, 0]


def test_a_job_fails_if_every_line_does_and_names_the_first_cause(job, capsys):
    bad = [{"prompt": "a", "top_p": 0}, {"prompt": "a", "n": 0}]
    for _ in range(2):
        assert job(bad) is None
        assert "error: Every request failed. Line 1: top_p must" in capsys.readouterr().err
    assert len(job([*bad, REQUESTS[3]])) == 3
    printed = capsys.readouterr().err
    assert ("Line 1: top_p must" in printed, "\r" in printed) == (True, False)


def test_a_json_array_is_refused_in_one_message(job, capsys):
    one_a_line = "[" + ",\n".join(LINES) + "]"
    for text in (json.dumps(REQUESTS), json.dumps(REQUESTS, indent=2).encode("utf-8-sig"), one_a_line):
        assert job(text) is None
        (message,) = capsys.readouterr().err.splitlines()
        assert ("one JSON array, and must be JSON Lines" in message, job.output.read_bytes()) == (True, b"")
    assert [bool(result["error"]) for result in job([[REQUESTS[3]], REQUESTS[3]])] == [True, False]


def test_a_bad_line_is_named_and_is_run_again_once_it_is_mended(job, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_CHARS", 5000)
    image = {"role": "user", "content": [{"type": "image_url"}]}
    bad = {
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": "a", "temprature": 1}': "Did you mean 'temperature'",
        b'{"prompt": "a", "max_new_words": 1}': "Your own data",
        b'{"prompt": "a", "seed": 1, "seed": 2}': "'seed' twice",
        b'{"prompt": "a", "logit_bias": {"300": 1}}': "logit_bias",
        b'{"prompt": "a", "json_schema": 1}': "json_schema",
        b'{"prompt": "a", "temperature": %d}' % (2**1024 - 1): "temperature",
        b'{"prompt": "a", "stream": true}': "stream",
        b'{"prompt": "a", "top_logprobs": 2}': "top_logprobs",
        b'{"prompt": "a", "tool_choice": "required"}': "tool_choice",
        b'{"prompt": "a", "raw": true, "tools": [{}]}': "tools",
        b'{"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}': "may not set",
        b'{"prompt": 5}': "prompt must",
        b'{"messages": [{"role": "user"}]}': "messages",
        json.dumps({"messages": [image]}).encode(): "image_url",
        b'{"prompt": "a", "cache_salt": 1}': "cache_salt",
        json.dumps(batch_line({"input": "a"}, "/v1/embeddings")).encode(): "/v1/embeddings",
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
        assert (named in result["error"], result["finish_reason"]) == (True, "error"), result["error"]
    mended, *rest = job(b"\n\n".join([LINES[3].encode(), *list(bad)[1:], LINES[0].encode()]))
    assert (mended["error"], rest) == (None, [*errors[1:], good])


def test_no_line_ends_a_job_whatever_it_raises(engine, job, monkeypatch):
    def render_chat(*_, **__):
        raise RuntimeError("a\nbug")

    monkeypatch.setattr(engine.tokenizer.chat_templates, "render", render_chat)
    assert [result["error"] for result in job(REQUESTS[1:])] == ["Line 1: RuntimeError: a bug", None, None]


def test_fuzzed_lines_give_results_or_errors_that_name_a_cause(job):
    sampling = {
        **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"], 0.5),
        **dict.fromkeys(["top_k", "seed", "min_tokens", "logprobs", "n", "prompt_logprobs"], 1),
        **{name: [5, 6] for name in ("prompt_token_ids", "allowed_token_ids", "stop_token_ids")},
        **{
            "bad_words_token_ids": [[7, 8]],
            "logit_bias": {"5": 1},
            "stop": ["a"],
            "ignore_eos": True,
            "id": 1,
        },
    }
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "maxItems": 1}}}
    with_schema = {"prompt": "a", "response_format": schema}
    seeds = [sampling, sampling, OPENAI, batch_line(OPENAI), tool_call("{}"), with_schema, *REQUESTS]
    seeds += [batch_line({"prompt": "a"} | TEXT_FIELDS, "/v1/completions")]
    seeds += [{"prompt": "a", "structured_outputs": {"choice": ["a"]}}, {"prompt": "a", "regex": "a"}]
    lines = []

    @fuzzing.seeded(600)
    @given(fuzzing.mutated_bytes(*seeds))
    def collect(line):  # into one job, where a bad line must not harm the others
        lines.append(line)

    collect()
    data = b"\n".join(lines)
    results = job(data, "--max-tokens=2")
    errors = [result["error"] for result in results if result["error"]]
    assert (len(results), 200 < len(errors) < 550) == (600, True)
    unexplained = [error for error in errors if "Error: " in error and "chat template" not in error]
    assert (unexplained, any("\n" in error for error in errors)) == ([], False)
    assert job(data, "--max-tokens=2") == results


def test_a_fuzzed_results_file_is_resumed_or_refused_in_one_line(job, capsys):
    (result,), outcomes = job(LINES[3]), set()

    @fuzzing.seeded(100)
    @given(fuzzing.mutated_bytes(result))
    def check(line):
        job.output.write_bytes(line + b"\n")
        capsys.readouterr()
        outcomes.add(
            is_refused := main(
                ["generate", "--model=m", "--input=in.jsonl", "--output=out.jsonl", "--max-tokens=5"]
            )
        )
        assert ("out.jsonl" in capsys.readouterr().err) == is_refused

    check()
    assert outcomes == {0, 1}


def test_a_rerun_may_spell_the_model_otherwise_and_retries_failures_after_a_flag_changes(
    engine, job, tmp_path
):
    data = [REQUESTS[3], {"prompt": "a", "top_p": 2}]
    (good, failed), before = job(data, "--model=m/"), num_run(engine)
    for model in ("m", "./m", tmp_path / "m"):
        assert job(data, f"--model={model}", "--logprobs-mode=raw")[0] == good
    assert (job(data, "--max-model-len=99")[1] != failed, num_run(engine)) == (True, before)


def test_a_job_never_writes_into_what_is_not_its_own(job, capsys):
    job(LINES[0], "--dtype=float32")
    tiny.write_model(Path("other/m"), seed=1)
    for named, *arguments in [
        ("another input", LINES[1]),
        ("model", LINES[0], "--model=other/m"),
        ("sampling flags", LINES[0], "--top-k=3"),
        ("--dtype float32", LINES[0], "--dtype=bfloat16"),
        ("--logprobs-mode raw", LINES[0], "--dtype=float32", "--logprobs-mode=processed"),
        ("without --return-sampling-mask", LINES[0], "--return-sampling-mask"),
        ("--thinking-tags null", LINES[0], "--thinking-tags=[]"),
        ("no requests", "\n"),
        ("both", LINES[0], f"--input={job.output}"),
    ]:
        assert_refused(job, capsys, named, *arguments)
    other_job = Results(job.output)
    assert_refused(job, capsys, "Another job", LINES[0])
    other_job.close()
    job.output.write_bytes(job.output.read_bytes().replace(b'"format": ', b'"format": 9'))
    assert_refused(job, capsys, "Upgrade tpu-spec", LINES[0])
    for contents in (b"my notes", job.output.read_text().encode("utf-16-le")):
        job.output.write_bytes(contents)
        assert_refused(job, capsys, "not a result", LINES[0])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named(job, capsys):
    assert job(LINES[0], "--output=/dev/full") is None
    assert "/dev/full: No space left on device. Make room" in capsys.readouterr().err
