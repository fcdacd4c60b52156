"""`TorchDecoder` and the logits processor, on real `transformers` models."""

import dataclasses
import runpy
from pathlib import Path

import pytest

from tests.engine import tiny
from tests.integrations.drafting import FEW_TOKENS, write_head
from tpu_spec import Engine, SamplingParams, sample
from tpu_spec import TPUSupportedSamplingMetadata as Metadata

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ours = pytest.importorskip("tpu_spec.integrations.transformers")
pytestmark = pytest.mark.slow

SIZES = {"max_num_seqs": 2, "max_model_len": 40, "prefill_chunk_size": 8, "num_speculative_tokens": 3}
# More requests than rows; prompts of one token, one whole chunk and three chunks; one cut by max_model_len.
PROMPTS = [[5], [7, 8, 9, 7, 8, 9, 7, 8], list(range(20, 39)), [3, 4, 3, 4, 3]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24),
    SamplingParams(seed=1, allowed_token_ids=[7, 8, 9], temperature=0.3, max_tokens=16, logprobs=1),
    SamplingParams(seed=2, top_p=0.9, repetition_penalty=1.3, presence_penalty=0.5, ignore_eos=True),
    SamplingParams(seed=3, top_k=20, logit_bias={tiny.EOS: 30}, min_tokens=6),
]
FAMILIES = {
    "llama": {},
    "gemma3_text": {
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 4},
    "gpt2": {},
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "original_max_position_embeddings": 64,
    "factor": 32.0,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0] * 4,
}


def make_model(family="llama", noise=0.0, **overrides):
    settings = tiny.without(tiny.CONFIG, "model_type", "rope_theta") | FAMILIES.get(family, {}) | overrides
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, bos_token_id=1, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.mul_(1 + noise * torch.randn_like(weight))
    return model


def plain_text(model, prompt, params):
    """The definition: no cache and no drafts, but the whole sequence through the model for each token."""
    meta = Metadata.from_params([params], 1, tiny.VOCAB, eos_token_ids=[tiny.EOS], prompt_token_ids=[prompt])
    tokens = list(prompt)
    while len(tokens) < SIZES["max_model_len"]:
        drawn = sample(model(torch.tensor([tokens])).logits[:, -1], meta).token_ids
        tokens, meta = tokens + drawn.tolist(), meta.advance(drawn)
        if meta.finished(drawn):
            break
    return tokens[len(prompt) :]


def texts(outputs):
    return [output.token_ids for output in outputs]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return write_head(tmp_path_factory.mktemp("head"))


@pytest.mark.parametrize(
    "family",
    [
        "gemma3_text",
        "qwen3_moe",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("mistral", "gpt2")),
    ],
)
def test_a_draft_model_gives_the_text_of_plain_sampling_in_fewer_steps(family):
    model = make_model(family)
    expected = [plain_text(model, *request) for request in zip(PROMPTS, PARAMS, strict=True)]
    outputs = ours.TorchDecoder(model, make_model(family, noise=0.02), **SIZES).generate(PROMPTS, PARAMS)
    assert texts(outputs) == expected
    assert [output.finish_reason for output in outputs[1:]] == ["length", "length", "stop"]
    accepted, drafted = (
        sum(sum(getattr(x, f"{n}_by_position")) for x in outputs) for n in ("accepted", "drafted")
    )
    assert drafted / 3 < accepted < drafted


def test_a_perfect_draft_model_is_never_rejected_and_one_that_fails_changes_nothing():
    model, broken = make_model(), make_model(noise=float("nan"))
    perfect, failing = (
        ours.TorchDecoder(model, x, **SIZES).generate(PROMPTS, PARAMS) for x in (model, broken)
    )
    assert texts(perfect) == texts(failing)
    for output in perfect:
        assert output.num_target_steps == 1 + -(-(len(output.token_ids) - 1) // 4)


def test_lookup_and_no_draft_give_the_text_of_plain_sampling():
    model = make_model("gemma3_text")
    plain, drafted = (ours.TorchDecoder(model, x, **SIZES).generate(PROMPTS, PARAMS) for x in (None, "ngram"))
    assert (
        texts(plain) == texts(drafted) == [plain_text(model, *x) for x in zip(PROMPTS, PARAMS, strict=True)]
    )
    assert drafted[1].num_target_steps < plain[1].num_target_steps == 16
    logits = model(torch.tensor([PROMPTS[1] + plain[1].token_ids])).logits[0, len(PROMPTS[1]) - 1 : -1]
    expected = logits.log_softmax(1)[range(16), plain[1].token_ids].tolist()
    assert [entry.logprob for entry in drafted[1].logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_head_drafts_as_it_does_in_the_engine(head, tmp_path):
    folder = tiny.write_model(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = Engine.from_pretrained(folder, draft=head, min_batch_bucket=2, **SIZES).generate(
        PROMPTS, FEW_TOKENS
    )
    outputs = ours.TorchDecoder(model, head, **SIZES).generate(PROMPTS, FEW_TOKENS)
    for name in ("token_ids", "num_target_steps", "accepted_by_position"):
        assert [getattr(x, name) for x in outputs] == [getattr(x, name) for x in expected]
    assert (
        0 < sum(x.accepted_by_position[0] for x in outputs) < sum(x.drafted_by_position[0] for x in outputs)
    )


def test_a_nan_fails_one_request_and_not_the_next_in_its_row_and_training_mode_is_kept():
    model = make_model(attention_dropout=0.5)
    model.get_input_embeddings().weight[250] = float("nan")
    params = SamplingParams(seed=1, max_tokens=5, allowed_token_ids=range(3, 200))
    expected = plain_text(model, [5], params)
    decoder = ours.TorchDecoder(model.train(), model, **SIZES)
    outputs = decoder.generate([[4, 4, 250, 4]] * 2 + [[5]], params)
    assert [(x.finish_reason, x.token_ids) for x in outputs] == [("error", [])] * 2 + [("length", expected)]
    assert model.training


@pytest.mark.parametrize(
    ("prompts", "params", "named"),
    [
        ("text", None, "The prompt must be a list"),
        ([[1], []], None, "Request 1: The prompt is empty"),
        ([[tiny.VOCAB]], None, "outside the vocabulary"),
        ([1] * 40, None, "max_model_len=40"),
        ([1], SamplingParams(stop="a"), "stop="),
        ([1], SamplingParams(n=2), "n=2"),
        ([1], SamplingParams(prompt_logprobs=0), "prompt_logprobs=0"),
        ([1], [SamplingParams()] * 2, "params must be"),
    ],
)
def test_a_bad_request_is_named(prompts, params, named):
    with pytest.raises(ValueError, match=named):
        ours.TorchDecoder(make_model(), **SIZES).generate(prompts, params)


@pytest.mark.parametrize(
    ("model", "options", "named"),
    [
        (lambda: torch.nn.Linear(1, 1), {}, "causal model"),
        (lambda: make_model("bloom"), {}, "position_ids"),
        (lambda: make_model("lfm2", layer_types=["conv", "full_attention"]), {}, "'conv'"),
        (make_model, {"max_model_len": 4096}, "max_model_len"),
        (lambda: make_model(rope_parameters=LONG_ROPE), {"max_model_len": 65}, "max_model_len.*64"),
        (make_model, {"draft": 3}, "draft=3"),
    ],
)
def test_a_model_that_cannot_be_driven_is_refused(model, options, named):
    with pytest.raises(ValueError, match=named):
        ours.TorchDecoder(model(), **options)


NEO = {"attention_types": [[["global", "local"], 1]], "window_size": 6}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "overrides", "options", "named"),
    [
        ("gpt_neo", NEO, SIZES, "GPTNeoForCausalLM .*plain forward"),
        ("gpt_neo", NEO | {"max_position_embeddings": 64}, {}, "GPTNeoForCausalLM .*max_model_len=64"),
        ("roberta", {"is_decoder": True}, SIZES, "RobertaForCausalLM .*plain forward"),
        ("camembert", {"is_decoder": True}, SIZES, "CamembertForCausalLM .*plain forward"),
        ("data2vec-text", {"is_decoder": True}, SIZES, "Data2VecTextForCausalLM .*plain forward"),
        ("moshi", {"sliding_window": 30, "ffn_dim": 48}, SIZES, "MoshiForCausalLM .*position 31"),
    ],
)
def test_a_model_that_disagrees_with_its_plain_forward_is_refused(family, overrides, options, named, dtype):
    with pytest.raises(ValueError, match=named):
        ours.TorchDecoder(make_model(family, **overrides).to(getattr(torch, dtype)), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_and_a_routers_near_ties_refuse_no_model(family, dtype):
    ours.TorchDecoder(make_model(family).to(getattr(torch, dtype)), "ngram", **SIZES)


def test_a_fault_at_the_far_end_of_several_plain_passes_is_found(monkeypatch):
    def clip_positions(_, args, keywords):
        if "position_ids" in keywords:
            keywords["position_ids"] = keywords["position_ids"].clamp(max=38)
        return args, keywords

    monkeypatch.setattr("tpu_spec.models.agreement.LONGEST_PLAIN_PASS", 16)
    model = make_model("gemma3_text")
    model.register_forward_pre_hook(clip_positions, with_kwargs=True)
    ours.TorchDecoder(model, **SIZES | {"max_model_len": 39})
    with pytest.raises(ValueError, match="position 39"):
        ours.TorchDecoder(model, **SIZES)


def generate_with(processor, model, **options):
    inputs = torch.tensor([PROMPTS[1]])
    return model.generate(inputs, logits_processor=[processor], max_new_tokens=12, **options)


def processor_for(**fields):
    return ours.SamplingLogitsProcessor(SamplingParams(**fields), torch.tensor([PROMPTS[1]]))


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [("repetition_penalty", 5.0, 1.0), ("no_repeat_ngram_size", 1, 0), ("suppress_tokens", [7], None)],
)
def test_what_a_generation_config_puts_before_the_processor_is_refused_with_a_remedy(name, value, off):
    model, fields = make_model(), {"seed": 4, "allowed_token_ids": range(5, 30)}
    setattr(model.generation_config, name, value)
    for options in ({}, {"assistant_model": make_model()}, {"prompt_lookup_num_tokens": 2}):
        with pytest.raises(ValueError, match=f"Pass generate {name}={off}"):
            generate_with(processor_for(**fields), model, **options)
    text = generate_with(processor_for(**fields), model, **{name: off})[0, 8:].tolist()
    assert text == plain_text(model, PROMPTS[1], SamplingParams(**fields, max_tokens=12))


def test_a_penalty_that_the_caller_gives_generate_applies_once_or_is_refused():
    model, fields = make_model(), {"seed": 4, "allowed_token_ids": range(5, 12)}
    theirs = generate_with(processor_for(**fields), model, repetition_penalty=3.0)
    assert theirs.equal(generate_with(processor_for(**fields, repetition_penalty=3), model))
    with pytest.raises(ValueError, match=r"Pass generate repetition_penalty=1\.0"):
        generate_with(processor_for(**fields, repetition_penalty=3), model, repetition_penalty=3.0)


def test_scores_and_watermarks_are_refused_and_logits_give_the_tokens_logprobs():
    model = make_model()
    with pytest.raises(ValueError, match="watermarking_config"):
        generate_with(processor_for(), model, watermarking_config=transformers.WatermarkingConfig())
    with pytest.raises(ValueError, match="output_logits=True"):
        generate_with(processor_for(), model, return_dict_in_generate=True, output_scores=True)
    output = generate_with(processor_for(seed=1), model, return_dict_in_generate=True, output_logits=True)
    logprobs = model.compute_transition_scores(output.sequences, output.logits, normalize_logits=True)
    expected = model(output.sequences).logits[:, 7:-1].log_softmax(2).gather(2, output.sequences[:, 8:, None])
    torch.testing.assert_close(logprobs, expected[..., 0], atol=1e-4, rtol=0)


def test_unseeded_requests_repeat_after_manual_seed_and_only_then():
    model, kept = make_model(), processor_for()
    decoder = ours.TorchDecoder(model, **SIZES)
    for write in (
        lambda: generate_with(processor_for(), model).tolist(),
        lambda: generate_with(kept, model).tolist(),
        lambda: texts(decoder.generate(PROMPTS[1], SamplingParams(max_tokens=12))),
    ):
        torch.manual_seed(3)
        first, second = write(), write()
        torch.manual_seed(3)
        assert write() == first != second


def test_generate_writes_the_seeded_text_with_padding_an_assistant_or_lookup():
    model, passes = make_model(), []
    params = [
        SamplingParams(seed=4, top_p=0.9, repetition_penalty=1.2),
        dataclasses.replace(PARAMS[1], logprobs=None, max_tokens=None),
    ]
    prompts = [[3, 4, 5], PROMPTS[1]]
    expected = [plain_text(model, *request)[:16] for request in zip(prompts, params, strict=True)]
    model.register_forward_hook(lambda *_: passes.append(1))

    def generate(input_ids, params, **options):
        inputs = {
            "input_ids": torch.tensor(input_ids),
            "attention_mask": (torch.tensor(input_ids) != 0).long(),
        }
        processor = ours.SamplingLogitsProcessor(params, **inputs)
        passes.clear()
        tokens = model.generate(**inputs, logits_processor=[processor], max_new_tokens=16, **options)
        return tokens[:, len(input_ids[0]) :].tolist()

    assert generate([[0] * 5 + prompts[0], prompts[1]], params) == expected
    for options in ({"do_sample": False}, {"do_sample": True, "temperature": 0.1, "top_p": 0.5}):
        assert (
            generate(prompts[:1], params[0], assistant_model=make_model(noise=0.02), **options)
            == expected[:1]
        )
        assert len(passes) < 10
    assert generate(prompts[1:], params[1], prompt_lookup_num_tokens=3) == expected[1:]
    assert len(passes) < 16
    with pytest.raises(ValueError, match="num_return_sequences"):
        generate(prompts[:1], params[0], do_sample=True, num_return_sequences=2)
    with pytest.raises(ValueError, match="max_new_tokens"):
        generate(prompts[:1], PARAMS[0])


@pytest.mark.hub
def test_smollm2_with_the_example_head_writes_the_engines_text_in_as_many_steps(monkeypatch):
    monkeypatch.setattr("sys.argv", ["torch_decoder.py"])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torch_decoder.py"))
    sizes = {"max_num_seqs": 1, "max_model_len": 128, "prefill_chunk_size": 64}
    engine = Engine.from_pretrained(example["NAME"], draft=example["HEAD"], dtype="float32", **sizes)
    (expected,), output = engine.generate([example["prompt"]], example["params"]), example["output"]
    assert (output.token_ids, output.num_target_steps) == (expected.token_ids, expected.num_target_steps)
    assert output.num_target_steps < len(output.token_ids) == 48


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("llama", "head"),
        pytest.param("gemma3_text", "model", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", "ngram", marks=pytest.mark.exhaustive),
    ],
)
def test_under_torch_xla_a_step_is_one_graph_and_100_more_compile_nothing(family, draft, head):
    torch_xla = pytest.importorskip("torch_xla")
    metrics = pytest.importorskip("torch_xla.debug.metrics")
    model = make_model(family, **({"experts_implementation": "batched_mm"} if "moe" in family else {}))
    expected = [plain_text(model, *request) for request in zip(PROMPTS, FEW_TOKENS, strict=True)]
    drafts = {"head": head, "ngram": "ngram", "model": make_model(family, noise=0.02).to("xla")}
    decoder, passes = ours.TorchDecoder(model.to("xla"), drafts[draft], **SIZES), []
    torch_xla.sync(wait=True)
    metrics.clear_all()
    decoder.generate([1, 2], SamplingParams(max_tokens=3))
    num_compiles = metrics.counter_value("UncachedCompile")
    assert num_compiles <= 4  # the draft's empty cache, admitting, a prompt's chunk, and the step

    metrics.clear_all()
    model.register_forward_hook(lambda *_: passes.append(1))
    outputs = decoder.generate(PROMPTS * 4, FEW_TOKENS * 3 + PARAMS)
    assert texts(outputs)[:12] == expected * 3
    assert sum(output.accepted_by_position[0] for output in outputs) > 0
    assert len(passes) > 100
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.counter_value("CachedCompile") == len(passes) + len(outputs)
    assert [name for name in metrics.counter_names() if name.startswith("aten::")] == []
