"""Request parameters, their arrays, and what they cost in compiles and copies."""

import copy
import dataclasses
import itertools
import json
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.sampler import harness
from tests.sampler.harness import GREEDY, ROWS, VOCAB
from tpu_spec import DEFAULT_SAMPLING_PARAMS, Capacities, SamplingParams, sample, verify
from tpu_spec import TPUSupportedSamplingMetadata as Metadata
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.metadata.buckets import padding_buckets

BAD_VALUES = {
    "temperature": [-0.1, np.nan, np.inf, "1", True, [1], 10**400],
    "top_k": [-2, 1.5, "5", np.nan],
    "top_p": [0, 1.01, np.nan],
    "min_p": [-0.1, 1.1],
    "seed": [2**70, -(2**70), 1.5, 2**64, "7", True],
    "repetition_penalty": [0, -1, np.inf, 1e-50],
    "frequency_penalty": [2.1, np.nan],
    "presence_penalty": [-2.1],
    "logit_bias": [[1, 2], {"a": 1}, {-1: 1}, {1: np.nan}, {1: np.inf}, {1: None}, {1: 1, "1": 2}, {1.5: 1}],
    "allowed_token_ids": [[], 5, "12", [-1], [0.5]],
    "bad_words_token_ids": [[1, 2], [[]], ["word"]],
    "min_tokens": [-1, 0.5],
    "max_tokens": [0, -1, np.inf],
    "stop_token_ids": [3, ["</s>"]],
    "stop": ["", [1], 5],
    "ignore_eos": ["false", 2],
    "logprobs": [-1, True],
    "n": [0, 1.5, True],
    "prompt_logprobs": [-1, True],
    "logprob_token_ids": [3, [-1], ["a"]],
    "thinking_token_budget": [-2, 1.5, True, "3"],
    "trace_decode_token_ids": [[], 3, [-1]],
    "skip_special_tokens": ["false", 2],
    "include_stop_str_in_output": ["false", 2],
    "bad_words": ["", [""], [[1]], 5],
    "truncate_prompt_tokens": [0, -2, 1.5],
    "repetition_detection": [
        3,
        {"count": 2},
        {"max_pattern_size": 3},
        {"max_pattern_size": 3, "min_count": 1},
        {"max_pattern_size": 3, "min_pattern_size": 4, "min_count": 2},
        {"max_pattern_size": 4097, "min_count": 2},
    ],
}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(SamplingParams)])
def test_a_bad_value_is_refused_by_name(field):
    for value in BAD_VALUES[field]:
        with pytest.raises(ValueError, match=field):
            SamplingParams(**{field: value})


@pytest.mark.parametrize(
    ("field", "limit", "of_length"),
    [
        ("stop", 1024, lambda n: ["end"] * n),
        ("stop", 4096, lambda n: "e" * n),
        ("stop_token_ids", 2**18, range),
        ("logit_bias", 2**18, lambda n: dict.fromkeys(range(n), 1.0)),
        ("bad_words_token_ids", 2**18, lambda n: [range(n - 9), range(9)]),
        ("allowed_token_ids", 2**23, lambda n: itertools.repeat(1, n)),
        ("n", 4096, int),
        ("logprob_token_ids", 128, range),
        ("trace_decode_token_ids", 2**18, range),
    ],
)
def test_every_list_has_its_stated_limit(field, limit, of_length):
    SamplingParams(**{field: of_length(limit)})
    with pytest.raises(ValueError, match=f"{field} .*({limit:,}|{limit})"):
        SamplingParams(**{field: of_length(limit + 1)})


def test_a_list_past_its_limit_is_refused_unread_and_a_bad_one_is_not_echoed_whole():
    stops, endless = [str(number) for number in range(20_000)], range(10**12)
    tracemalloc.start()
    for field, value in {
        "stop": stops,
        "allowed_token_ids": endless,
        "bad_words_token_ids": [endless],
    }.items():
        with pytest.raises(ValueError, match=f"{field}.* at most"):
            SamplingParams(n=4096, **{field: value})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    with pytest.raises(ValueError, match="stop may have at most"):
        SamplingParams(stop=itertools.repeat("end"))
    with pytest.raises(ValueError, match=r"^stop must be .{,150}$"):
        SamplingParams(stop=[*stops[:1000], 1])


def test_min_tokens_cannot_exceed_max_tokens():
    with pytest.raises(ValueError, match="min_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_fields_that_set_others_refuse_a_conflict():
    assert SamplingParams(logprob_token_ids=[4, 4]) == SamplingParams(logprob_token_ids=[4, 4], logprobs=2)
    with pytest.raises(ValueError, match=r"logprobs=1 .*logprob_token_ids"):
        SamplingParams(logprob_token_ids=[4, 5], logprobs=1)
    traces = [SamplingParams(trace_decode_token_ids=[1, 2, 3], max_tokens=limit) for limit in (None, 2, 9)]
    assert [(each.max_tokens, each.ignore_eos) for each in traces] == [(3, True), (2, True), (3, True)]
    for name, value in {"n": 2, "stop": "a", "min_tokens": 1, "thinking_token_budget": 0}.items():
        with pytest.raises(ValueError, match=f"trace_decode_token_ids .* {name}"):
            SamplingParams(trace_decode_token_ids=[1], **{name: value})
    off = {"logprob_token_ids": [], "thinking_token_budget": -1, "bad_words": [], "repetition_detection": {}}
    assert SamplingParams(**off) == SamplingParams()


def test_parameters_are_taken_as_people_write_them():
    nulls = dict.fromkeys(BAD_VALUES)
    assert SamplingParams(**nulls) == SamplingParams()
    request = json.loads(
        '{"logit_bias": {"7": -5, " 8": 1.5}, "top_k": 50.0, "stop": "END", "seed": 18446744073709551615}'
    )
    assert SamplingParams(**request) == SamplingParams(
        logit_bias={7: -5, 8: 1.5}, top_k=50, stop=["END"], seed=2**64 - 1
    )
    assert SamplingParams(
        temperature=np.float16(0.5),
        top_k=np.int8(-1),
        seed=np.uint64(2**63),
        ignore_eos=np.True_,
        allowed_token_ids=np.arange(2),
        stop_token_ids={3},
    ) == SamplingParams(
        temperature=0.5, top_k=-1, seed=2**63, ignore_eos=True, allowed_token_ids=[0, 1], stop_token_ids=[3]
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"logit_bias": dict.fromkeys(range(513), 1)}, "logit_bias .*max_logit_bias"),
        ({"logprobs": 33}, "logprobs .*max_logprobs"),
        ({"stop_token_ids": range(65)}, "stop_token_ids.*max_stop_token_ids"),
        ({"bad_words_token_ids": [[1]] * 1025}, "bad_words_token_ids .*max_bad_words_tokens"),
        ({"bad_words_token_ids": [[1] * 33]}, "bad_words_token_ids .*max_bad_word_length"),
        ({"logprob_token_ids": range(33)}, "logprob_token_ids .*max_logprobs"),
        ({"trace_decode_token_ids": [1] * 1025}, "trace_decode_token_ids .*max_trace_tokens"),
        ({"logprob_token_ids": [1000]}, "logprob_token_ids .*1000"),
        ({"trace_decode_token_ids": [1000]}, "trace_decode_token_ids .*1000"),
        ({"thinking_token_budget": 0}, "thinking_token_budget needs prompt_token_ids"),
        ({"skip_special_tokens": False}, "skip_special_tokens=False needs an Engine"),
        ({"include_stop_str_in_output": True}, "include_stop_str_in_output=True needs an Engine"),
        ({"bad_words": "a"}, "bad_words=.* needs an Engine"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens=3 needs an Engine"),
        (
            {"repetition_detection": {"max_pattern_size": 1, "min_count": 2}},
            "repetition_detection=.* an Engine",
        ),
        ({"logit_bias": {1000: 1}}, "logit_bias .*1000"),
        ({"allowed_token_ids": [1000]}, "allowed_token_ids .*1000"),
        ({"stop_token_ids": [2**40]}, "stop_token_ids"),
        ({"bad_words_token_ids": [[1, 1000]]}, "bad_words_token_ids .*1000"),
    ],
)
def test_a_request_that_does_not_fit_is_refused_by_name(fields, named):
    params = [GREEDY, SamplingParams(**fields)]
    with pytest.raises(ValueError, match=f"Request 1: .*{named}"):
        Metadata.from_params(params, 2, 1000)
    if "max_" in named:
        roomy = Capacities(
            max_logit_bias=513,
            max_logprobs=33,
            max_stop_token_ids=65,
            max_bad_words_tokens=1025,
            max_bad_word_length=33,
            max_trace_tokens=1025,
        )
        assert Metadata.from_params(params, 2, 1000, capacities=roomy).capacities == roomy


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"logits": np.zeros((7, VOCAB), np.float32)}, "logits"),
        ({"logits": np.zeros((ROWS, VOCAB - 1), np.float32)}, "logits"),
        ({"logits": np.zeros((ROWS, VOCAB), np.int32)}, "logits"),
        ({"meta": [GREEDY]}, "meta"),
        ({"positions": np.zeros(ROWS)}, "positions"),
        ({"positions": [0]}, "positions"),
        ({"positions": 0.5}, "positions"),
        ({"stream": [1, 2]}, "stream"),
        ({"grammar_bitmask": np.ones((ROWS, VOCAB), bool)}, "grammar_bitmask"),
        ({"grammar_bitmask": np.ones((ROWS, 0), np.int32)}, "grammar_bitmask"),
        ({"logprobs_mode": "logits"}, "logprobs_mode"),
        ({"implementation": "cuda"}, "implementation"),
    ],
)
def test_a_bad_argument_of_sample_is_named(change, named):
    arguments = {
        "logits": np.zeros((ROWS, VOCAB), np.float32),
        "meta": harness.metadata([GREEDY]),
        "positions": [0] * ROWS,
    }
    with pytest.raises(ValueError, match=named):
        sample(**arguments | change)


@pytest.mark.parametrize(
    "change",
    [
        {"target_logits": np.zeros((ROWS, 2, VOCAB), np.float32)},
        {"draft_token_ids": np.zeros(ROWS, int)},
        {"draft_logits": np.zeros((ROWS, 3, VOCAB), np.float32)},
        {"method": "typical"},
        {"in_prefill": [True]},
        {"max_chunk_bytes": 0},
    ],
)
def test_a_bad_argument_of_verify_is_named(change):
    arguments = {
        "target_logits": np.zeros((ROWS, 3, VOCAB), np.float32),
        "draft_token_ids": np.zeros((ROWS, 2), int),
    }
    with pytest.raises(ValueError, match=next(iter(change))):
        verify(meta=harness.metadata([GREEDY]), positions=[0] * ROWS, **arguments | change)


def test_batches_are_padded_to_buckets_with_the_default_parameters():
    assert [padding_buckets(size) for size in (3, 8, 40)] == [[3], [8], [8, 16, 32, 40]]
    assert [Metadata.from_params([GREEDY] * count).padded_num_reqs for count in (0, 8, 9)] == [8, 8, 16]
    meta = Metadata.from_params([SamplingParams(temperature=0.5, top_k=3, top_p=0.25, min_p=0.125)], 2)
    for name, value in {"temperature": 0.5, "top_k": 3, "top_p": 0.25, "min_p": 0.125}.items():
        assert getattr(meta, name).tolist() == [value, DEFAULT_SAMPLING_PARAMS[name]]
    with pytest.raises(ValueError, match="padded_num_reqs"):
        Metadata.from_params([GREEDY] * 3, 2)


def test_any_mix_of_requests_runs_in_one_executable_with_no_implicit_transfer():
    rng = np.random.default_rng(0)
    logits, drafts, positions = jnp.ones((ROWS, 2, VOCAB)), jnp.ones((ROWS, 1), int), jnp.arange(ROWS)
    last_logits = logits[:, 0]
    step = jax.jit(lambda meta: meta.advance(verify(logits, drafts, meta, positions).token_ids))

    def run(params):
        meta = harness.metadata(params, prompt_token_ids=[[2, 3]] * len(params), thinking_tags=harness.TAGS)
        return sample(last_logits, step(meta), positions), sample(last_logits, meta, positions)

    run([GREEDY])
    with record_compiles() as compiles, jax.transfer_guard("disallow"):
        for count in (1, 5, 8, 3, 0, 8):
            run([harness.random_request(rng, VOCAB, may_force=True) for _ in range(count)])
    assert compiles == []


def test_ctrl_c_at_any_point_of_a_compiled_call_stays_a_keyboard_interrupt():
    """It comes at the start of each Python function in turn. JAX makes a ValueError of one in an `__eq__`."""
    first, second = (harness.metadata([GREEDY], capacities=Capacities()) for _ in "12")
    step, logits = jax.jit(lambda meta: meta).lower(first).compile(), jnp.zeros((ROWS, VOCAB))
    step(first), sample(logits, first)

    def is_interrupted(call, at):
        count = itertools.count()

        def interrupt(frame, *_):
            if not frame.f_globals["__name__"].startswith("jax") and next(count) == at:
                raise KeyboardInterrupt

        try:
            sys.settrace(interrupt)
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for call in (lambda: step(second), lambda: sample(logits, second)):
        assert is_interrupted(call, at=0)
        for at in itertools.count(1):
            if not is_interrupted(call, at):
                break


def test_flags_need_no_transfer_and_never_come_back_stale_from_jit(monkeypatch):
    advance = jax.jit(lambda meta: meta.advance(jnp.ones(ROWS, int)))
    cases = [
        (GREEDY, (True, False, True)),
        (SamplingParams(logprobs=0, presence_penalty=1), (False, True, False)),
    ]
    for params, flags in cases:
        meta = advance(harness.metadata([params]))
        assert (meta.all_greedy, meta.logprobs, meta.no_penalties) == flags
    monkeypatch.setattr(jax, "device_get", None)
    for params, flags in cases:
        meta = harness.metadata([params]).advance([1] * ROWS)
        assert (meta.all_greedy, meta.logprobs, meta.no_penalties, meta.generators) == (*flags, {})


def input_batch(num_reqs=2, as_tensor=np.array, **fields):
    columns = {
        "temperature": [0.5, -1.0, np.nan],
        "min_p": [0.25, 0.0, 9.0],
        "top_k": [3, VOCAB, -9],
        "top_p": [0.75, 1.0, 9.0],
    }
    defaults = {"num_reqs": num_reqs, "all_greedy": False, "max_num_logprobs": None}
    return SimpleNamespace(
        **defaults | {f"{name}_cpu_tensor": as_tensor(x) for name, x in columns.items()} | fields
    )


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_input_batch_is_read_and_left_as_it_was(library):
    module = pytest.importorskip(library)
    batch = input_batch(as_tensor=module.asarray, max_num_logprobs=2)
    before = copy.deepcopy(batch)
    meta = Metadata.from_input_batch(
        batch, 4, module.device("cpu") if library == "torch" else jax.devices()[0]
    )
    assert meta.temperature.tolist() == [0.5, -1, -1, -1]
    assert (meta.min_p.tolist(), meta.top_k.tolist(), meta.top_p.tolist()) == (
        [0.25, 0, 0, 0],
        [3, VOCAB, 0, 0],
        [0.75, 1, 1, 1],
    )
    assert (meta.all_greedy, meta.logprobs, meta.vocab_size) == (False, True, None)
    assert repr(batch) == repr(before)
    with pytest.raises(ValueError, match="Request 2: temperature"):
        Metadata.from_input_batch(input_batch(3), 4, None)


def test_a_changed_batch_costs_one_small_copy_and_an_unchanged_one_none(monkeypatch):
    copies, device_put = [], jax.device_put

    def counting_device_put(arrays, *arguments):
        copies.append([array.nbytes for array in jax.tree.leaves(arrays)])
        return device_put(arrays, *arguments)

    def read(**fields):
        return Metadata.from_input_batch(input_batch(vocab_size=151_936, **fields), 16, None)

    greedy, _ = read(all_greedy=True), read(req_ids=["a", "b"])
    monkeypatch.setattr(jax, "device_put", counting_device_put)
    read(req_ids=["a", "b"])
    assert read(all_greedy=True, req_ids=["c", "d"]).temperature is greedy.temperature
    assert copies == []
    read(req_ids=["c", "b"])
    assert copies == [[16 * 364]]
    assert Metadata.from_input_batch(input_batch(all_greedy=True), 2, None, True).top_k.tolist() == [3, VOCAB]


def test_donating_metadata_does_not_spoil_the_next_batch():
    jax.jit(lambda meta: meta.advance(jnp.ones(3, int)), donate_argnums=0)(
        Metadata.from_params([GREEDY], 3, 7)
    )
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(Metadata.from_params([GREEDY], 3, 7)))


def test_seeds_follow_request_ids_or_are_fresh():
    def draws(**fields):
        flat = {
            "temperature_cpu_tensor": np.ones(2),
            "top_k_cpu_tensor": np.zeros(2, int),
            "top_p_cpu_tensor": np.ones(2),
        }
        meta = Metadata.from_input_batch(input_batch(vocab_size=VOCAB, **flat, **fields), ROWS, None)
        logits = np.zeros((ROWS, VOCAB), np.float32)
        return np.stack(
            [sample(logits, meta, np.full(ROWS, p)).token_ids[:2] for p in range(12)], axis=1
        ).tolist()

    assert draws(req_ids=["a", "b"]) == draws(req_ids=["b", "a"])[::-1]
    assert draws()[0] != draws()[0]
    assert draws(req_ids=["a", "b"])[0] != draws(req_ids=["a", "b"])[1]


def test_an_input_batchs_positions_are_its_lengths_and_a_greedy_one_stays_unchanged():
    def read(outputs, **fields):
        lengths = {"num_prompt_tokens": np.array([7, 2]), "req_output_token_ids": [outputs, outputs]}
        return Metadata.from_input_batch(input_batch(**lengths, **fields), 2, None)

    assert [read(outputs).positions[0] for outputs in ([], [4, 4])] == [7, 9]
    assert read([], all_greedy=True).positions is read([4, 4], all_greedy=True).positions


def test_a_repetition_penalty_needs_the_prompt_and_an_empty_list_is_one():
    params, meta = SamplingParams(repetition_penalty=1.2), harness.metadata([])
    for without_prompt in (
        lambda: Metadata.from_params([params]),
        lambda: Metadata.from_params([GREEDY, params], prompt_token_ids=[[1], None]),
        lambda: meta.replace_row(0, params, output_token_ids=[1]),
    ):
        with pytest.raises(ValueError, match=r"repetition_penalty=1\.2 needs prompt_token_ids"):
            without_prompt()
    assert not Metadata.from_params([params], prompt_token_ids=[[]]).no_penalties
    assert not meta.replace_row(0, params, prompt_token_ids=[]).no_penalties
    with pytest.raises(ValueError, match="prompt_token_ids must be a list"):
        Metadata.from_params([GREEDY, GREEDY], prompt_token_ids=[1, 2])


def test_an_input_batchs_further_fields_mean_what_sampling_params_mean():
    batch = input_batch(
        vocab_size=VOCAB,
        req_ids=["a", "b"],
        generators={0: SimpleNamespace(initial_seed=lambda: 2**63 + 5)},
        repetition_penalties_cpu_tensor=np.array([1.5, 1.0]),
        frequency_penalties_cpu_tensor=np.array([0.0, 0.5]),
        presence_penalties_cpu_tensor=np.array([0.25, 0.0]),
        logit_bias=[None, {4: 2.0}],
        has_allowed_token_ids={"a"},
        allowed_token_ids_mask_cpu_tensor=np.tile(np.arange(VOCAB) > 5, (2, 1)),
        bad_words_token_ids={1: [[3, 4]]},
        min_tokens={0: (4, {2})},
        num_logprobs={"b": 0},
        logprob_token_ids={"a": [9, 1]},
        token_ids_cpu=np.array([[7, 8, 1], [9, 3, 0]]),
        num_prompt_tokens=np.array([2, 1]),
        req_output_token_ids=[[1], [3]],
    )
    params = [
        SamplingParams(
            temperature=0.5,
            min_p=0.25,
            top_k=3,
            top_p=0.75,
            seed=2**63 + 5,
            repetition_penalty=1.5,
            presence_penalty=0.25,
            allowed_token_ids=range(6),
            min_tokens=4,
            stop_token_ids=[2],
            logprob_token_ids=[9, 1],
        ),
        SamplingParams(
            temperature=0,
            top_k=VOCAB,
            frequency_penalty=0.5,
            logit_bias={4: 2},
            bad_words_token_ids=[[3, 4]],
            logprobs=0,
        ),
    ]
    batch.temperature_cpu_tensor[1] = 0
    expected = harness.metadata(params, prompt_token_ids=[[7, 8], [9]], output_token_ids=[[1], [3]])
    jax.tree.map(np.testing.assert_array_equal, Metadata.from_input_batch(batch, ROWS, None), expected)
    with pytest.raises(ValueError, match="Request 1: thinking_token_budget"):
        Metadata.from_input_batch(
            SimpleNamespace(**vars(batch), thinking_token_budget_reqs={"b"}), ROWS, None
        )
    del batch.req_output_token_ids
    with pytest.raises(ValueError, match="req_output_token_ids"):
        Metadata.from_input_batch(batch, ROWS, None)


def test_the_command_line_starts_without_jax_so_that_ctrl_c_is_clean_at_once():
    script = "import sys, tpu_spec.cli.main; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_the_package_loads_no_model_code_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); from tpu_spec import sample, verify;"
        "assert before == jax.config.values;"
        "assert not {'torch', 'triton', 'tokenizers', 'tpu_spec.models', 'metadata'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
