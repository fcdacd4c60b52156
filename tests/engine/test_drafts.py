"""The drafts themselves. A cache bug only lowers acceptance, so equal text would prove nothing here."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.tiny import CONFIG, VOCAB, WIDTH, eagle3_head, in_speculators_format, without
from tpu_spec import EagleSpeculator, Engine, SamplingParams, TPUSupportedSamplingMetadata
from tpu_spec.models import PagedBatch
from tpu_spec.proposers import (
    DraftModelProposer,
    DraftSampler,
    HybridProposer,
    NgramProposer,
    TargetStep,
    load_proposer,
)
from tpu_spec.runtime.loading import load_pretrained

OPTIONS = {
    "dtype": "float32",
    "max_num_seqs": 1,
    "max_model_len": 64,
    "prefill_chunk_size": 4,
    "block_size": 4,
}
PROMPT = [50, 60, 70, 80, 90, 100, 110, 120, 130]


def eagle1_head(**overrides):
    config = CONFIG | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]} | overrides
    shapes = tiny.block_shapes("layers.0", config, qkv_bias=config.get("qkv_bias"))
    shapes |= {"fc.weight": (WIDTH, 2 * WIDTH), "fc.bias": (WIDTH,), "embed_tokens.weight": (VOCAB, WIDTH)}
    return config, without(tiny.random_tensors(shapes, 2), "layers.0.input_layernorm.weight")


def mtp_model(kind, **overrides):
    config = (
        CONFIG
        | {"model_type": "mimo" if kind == "mimo" else "qwen2", "num_nextn_predict_layers": 1}
        | overrides
    )
    prefix, fc, *norms = {
        "mimo": (
            "model.mtp_layers.0",
            "input_proj",
            "token_layernorm",
            "hidden_layernorm",
            "final_layernorm",
        ),
        "deepseek": ("model.layers.2", "eh_proj", "enorm", "hnorm", "shared_head.norm"),
    }[kind]
    shapes = tiny.block_shapes(prefix, config, qkv_bias=True) | {f"{prefix}.{fc}.weight": (WIDTH, 2 * WIDTH)}
    shapes |= {f"{prefix}.{norm}.weight": (WIDTH,) for norm in norms}
    return config, tiny.random_tensors(shapes, 3) | tiny.model_tensors(config, 0)


def transformers_model(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_head(kind, config, tensors, target):
    reference = transformers_model(target)
    from tests.engine.plain_heads import PlainHead

    return PlainHead(kind, config, tensors, reference)


def propose_once(target, draft, *, draft_config=None, num_drafts=3, max_model_len=64, mesh=None):
    """Calls `propose` as a caller with their own step function would: a prompt in two chunks."""
    model, speculator, *_ = load_pretrained(target, draft, draft_config, "float32", mesh=mesh)
    meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(seed=0)], 1, model.vocab_size)
    caches = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), [part.cache_shape(4, 4) for part in (model, speculator)]
    )

    @jax.jit
    def run_chunk(caches, start, is_last):
        batch = PagedBatch.of(start[None], jnp.array([4]), jnp.array([[2, 0, 3, 1]]), width=4, block_size=4)
        input_ids = jnp.asarray(PROMPT)[batch.positions] % model.vocab_size
        output, target_cache = model.forward(model.params, caches[0], input_ids, batch)
        following = jnp.asarray(PROMPT)[start + 4][None] % model.vocab_size
        step = TargetStep(
            batch=batch,
            input_ids=input_ids,
            last_hidden=output.hidden,
            aux_hidden=output.aux,
            num_sampled=is_last[None],
            num_rejected=jnp.array([0]),
            # Whichever of the two does not apply holds a wrong token.
            last_sampled=jnp.where(is_last, following, 3),
            next_prefill_tokens=jnp.where(is_last, 3, following),
            is_prefill=True,
            block_size=4,
            max_model_len=max_model_len,
        )
        sampler = DraftSampler(
            meta=meta,
            positions=step.next_position + 1,
            num_speculative_tokens=num_drafts,
            method="rejection",
            mesh=mesh,
        )
        drafts, cache = speculator.propose(speculator.params, caches[1], step, sampler)
        return drafts, [target_cache, cache]

    early, caches = run_chunk(caches, jnp.int32(0), jnp.int32(0))
    assert (early.token_ids == -1).all()
    drafts, _ = run_chunk(caches, jnp.int32(4), jnp.int32(1))
    return drafts.token_ids[0].tolist(), np.asarray(drafts.logits[0])


def speculators_layout(*shared, **flags):
    config, tensors = eagle3_head("layers.0", **flags)
    return "eagle3", config, in_speculators_format(config), without(tensors, *shared)


def original_layout(kind, head):
    return kind, head[0], head[0], head[1]


def deepspec_layout():
    settings, tensors = eagle3_head(
        "layers.0", qk_norm=True, draft_vocab=VOCAB, model_type="qwen3", num_hidden_layers=2
    )
    shapes = tiny.block_shapes("layers.1", settings, input_width=2 * WIDTH, qk_norm=True)
    tensors |= tiny.random_tensors(shapes | {"layers.1.hidden_norm.weight": (WIDTH,)}, 4)
    config = without(settings, "draft_vocab_size", "eagle_aux_hidden_state_layer_ids") | {
        "architectures": ["Qwen3Eagle3Model"],
        "num_target_layers": 2,
        "target_layer_ids": [-1, 0, 1],
        "ttt_length": 7,
        "step_loss_decay": 0.8,
        "draft_num_hidden_layers": 2,
    }
    return "eagle3", settings, config, without(tensors, "d2t", "t2d")


LAYOUTS = {
    "eagle": original_layout("eagle", eagle1_head(qkv_bias=True)),
    "eagle3, narrower than its target": original_layout(
        "eagle3",
        eagle3_head(hidden_size=8, target_hidden_size=WIDTH, logit_scale=0.5, tie_word_embeddings=True),
    ),
    "speculators, sharing": speculators_layout(
        "lm_head.weight", "embed_tokens.weight", norm_before_residual=True, norm_before_fc=True
    ),
    "speculators, qwen3": speculators_layout(
        model_type="qwen3", qk_norm=True, fc_norm=True, norm_output=True
    ),
    "speculators, two layers": speculators_layout(num_hidden_layers=2),
    "DeepSpec, two layers": deepspec_layout(),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_plain_implementations_logits(tmp_path, target, layout):
    kind, settings, config, tensors = LAYOUTS[layout]
    expected = plain_head(kind, settings, tensors, target)
    drafts, logits = propose_once(target, tiny.save(tmp_path, config, tensors))
    np.testing.assert_allclose(logits, expected.draft_logits(PROMPT, drafts), atol=3e-4)


def test_deepspecs_head_has_the_same_shapes_without_its_weights(tmp_path, target):
    folder = tiny.save(tmp_path, *LAYOUTS["DeepSpec, two layers"][2:])
    real = load_pretrained(target, folder, None, "float32").proposer
    (folder / "model.safetensors").unlink()
    outline = load_pretrained(target, folder, None, "float32", shapes_for="cpu").proposer
    assert jax.tree.map(np.shape, outline.params) == jax.tree.map(np.shape, real.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides"), [("mimo", {}), ("deepseek", {"mtp_reads_normed_state": True})]
)
def test_mtp_layers_give_the_plain_implementations_logits(tmp_path, kind, overrides):
    config, tensors = mtp_model(kind)
    twin = tiny.write_model(tmp_path / "twin", model_type="qwen2")
    expected = plain_head(kind, config | overrides, tensors, twin)
    drafts, logits = propose_once(
        tiny.save(tmp_path / "model", config, tensors), "mtp", draft_config=overrides
    )
    np.testing.assert_allclose(logits, expected.draft_logits(PROMPT, drafts), atol=3e-4)


@pytest.mark.slow
def test_drafts_end_at_max_model_len(target, head):
    drafts, _ = propose_once(target, head, max_model_len=len(PROMPT) + 2)
    assert [draft >= 0 for draft in drafts] == [True, True, False]


class Spy:
    """Poses as a grammar, which is shown every step's drafts."""

    def __init__(self, engine):
        self.engine, self.sequence, self.steps, self.num_emitted = engine, list(PROMPT), [], []

    def accept(self, token_ids):
        self.sequence += token_ids
        self.num_emitted.append(len(token_ids))

    def fill_bitmasks(self, drafts, bitmasks):
        if drafts:
            logits = np.array(self.engine._runner._state.table.drafts.logits)[0, : len(drafts)]
            self.steps.append((list(self.sequence), list(drafts), logits))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draft", "loops_as_on_a_gpu"), [("head", False), ("head", True), ("drafter", False)]
)
def test_drafts_after_rejections_and_bonus_tokens_equal_drafts_from_scratch(
    request, monkeypatch, target, draft, loops_as_on_a_gpu
):
    monkeypatch.setattr("tpu_spec.proposers.drafts._peels_first_draw", lambda: loops_as_on_a_gpu)
    folder, torch = request.getfixturevalue(draft), pytest.importorskip("torch")
    if draft == "head":
        recompute = plain_head("eagle3", *eagle3_head(), target).draft_logits
    else:
        model = transformers_model(folder)

        def recompute(sequence, drafts):
            return model(torch.tensor([sequence + drafts[:-1]])).logits[0, -len(drafts) :].detach().numpy()

    engine = Engine.from_pretrained(
        target, draft=folder, num_speculative_tokens=3, method="rejection", **OPTIONS
    )
    bias, num_emitted = np.isin(np.arange(VOCAB), [3, 6]) * 9.0, set()
    for seed in range(3):
        spy = Spy(engine)
        engine.generate(
            [PROMPT], SamplingParams(seed=seed, logit_bias={3: 9, 6: 9}, ignore_eos=True), grammars=[spy]
        )
        for sequence, drafts, logits in spy.steps:
            np.testing.assert_allclose(logits - bias, recompute(sequence, drafts), atol=5e-4)
        num_emitted |= set(spy.num_emitted[1:])
    assert num_emitted == {1, 2, 3, 4}


@pytest.mark.slow
@pytest.mark.parametrize("num_drafts", [1, 4])
def test_a_head_built_to_equal_its_target_has_every_draft_accepted(tmp_path, num_drafts):
    # Without attention the target's next token depends on the last alone. The head ignores the target's
    # states, and hands that token's embedding to the same MLP through an attention window of one.
    config = CONFIG | {"num_hidden_layers": 1}
    weights = tiny.model_tensors(config, 0)
    weights["model.layers.0.self_attn.o_proj.weight"] *= 0
    weights["model.embed_tokens.weight"] /= np.sqrt(
        np.mean(weights["model.embed_tokens.weight"] ** 2, axis=1, keepdims=True)
    )
    settings = {
        "model_type": "mistral",
        "sliding_window": 1,
        "num_key_value_heads": 4,
        "eagle_aux_hidden_state_layer_ids": [0, 0, 1],
    }
    head_config, tensors = eagle3_head(**settings)
    tensors = without(tensors, "lm_head.weight", "embed_tokens.weight")
    tensors |= {
        name.replace("model.layers.0", "midlayer"): x
        for name, x in weights.items()
        if "mlp" in name or "post" in name
    }
    tensors |= {
        "fc.weight": tensors["fc.weight"] * 0,
        "midlayer.input_layernorm.weight": np.ones(WIDTH, np.float32),
        "midlayer.self_attn.v_proj.weight": np.eye(WIDTH, 2 * WIDTH, dtype=np.float32),
        "midlayer.self_attn.o_proj.weight": np.eye(WIDTH, dtype=np.float32),
        "norm.weight": weights["model.norm.weight"],
    }
    # Fed back, the head's own state would join the residual. A hidden norm of 0 keeps it out.
    head_config["norm_before_residual"], tensors["midlayer.hidden_norm.weight"] = (
        True,
        np.zeros(WIDTH, np.float32),
    )
    engine = Engine.from_pretrained(
        tiny.save(tmp_path / "target", config, weights),
        draft=tiny.save(tmp_path / "head", head_config, tensors),
        num_speculative_tokens=num_drafts,
        **OPTIONS,
    )
    # The draft vocabulary is every third id, so this also shows that the noise goes by the target's ids.
    params = SamplingParams(seed=1, max_tokens=41, ignore_eos=True, allowed_token_ids=range(0, VOCAB, 3))
    (output,) = engine.generate([PROMPT], params)
    assert output.num_target_steps == 1 + 40 // (num_drafts + 1)
    assert len(set(output.token_ids)) > 15


def load_head(folder, vocab_size=VOCAB, **options):
    table = jnp.zeros((vocab_size, WIDTH))
    return EagleSpeculator.from_pretrained(
        folder, embedding=table, lm_head=None, num_target_layers=8, **options
    )


def test_d2t_holds_offsets_that_must_stay_in_the_vocabulary(tmp_path):
    def load(vocab_size, d2t):
        config, tensors = eagle3_head(vocab_size=vocab_size, draft_vocab=4)
        return load_head(
            tiny.save(tmp_path, config, tensors | {"d2t": np.array(d2t)}), vocab_size
        ).params.draft_index

    assert load(9, [0, 2, 2, 5]).tolist() == [0, 4, 4, 1, 2, 4, 4, 4, 3]
    assert load(5, [0, 0, 0, 0]).tolist() == [0, 1, 2, 3, 4]
    for vocab_size, d2t in ((8, [0, 2, 2, 5]), (9, [1, 0, 0, 0]), (9, [-1, 0, 0, 0])):
        with pytest.raises(ValueError, match="d2t"):
            load(vocab_size, d2t)


def test_the_tapped_layers_follow_each_formats_way_of_counting(tmp_path):
    config, tensors = eagle3_head(eagle_aux_hidden_state_layer_ids=None)
    assert load_head(tiny.save(tmp_path, config, tensors)).aux_layers == (2, 4, 5)
    tiny.save(tmp_path, config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 7]}}, tensors)
    assert load_head(tmp_path).aux_layers == (1, 4, 8)
    assert load_head(tmp_path, config={"eagle_aux_hidden_state_layer_ids": [0, 3, 7]}).aux_layers == (0, 3, 7)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["norm_before_fc", "norm_before_residual"])
def test_one_set_of_weights_follows_its_flag_either_way(tmp_path, target, flag):
    config, tensors = eagle3_head(**{flag: True})
    results = []
    for value in (True, False):
        settings, used = config | {flag: value}, tensors if value else without(tensors, "input_norm.weight")
        expected = plain_head("eagle3", settings, used, target)
        drafts, logits = propose_once(target, tiny.save(tmp_path, settings, tensors), num_drafts=1)
        np.testing.assert_allclose(logits, expected.draft_logits(PROMPT, drafts), atol=3e-4)
        results.append(logits[0, ::3])
    assert np.abs(results[0] - results[1]).max() > 0.01


@pytest.mark.parametrize(
    ("changes", "removed", "named"),
    [
        ({"parallel_drafting": True}, [], "parallel_drafting"),
        ({"eagle_config": {"use_last_layernorm": False}}, [], "use_last_layernorm"),
        ({"speculators_model_type": "medusa"}, [], "medusa"),
        ({"vocab_size": 301}, [], "vocab_size"),
        ({"target_hidden_size": 64}, [], "target_hidden_size"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, [], "eagle_aux_hidden_state_layer_ids"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, [], "fc.weight"),
        ({"norm_before_fc": True}, [], "input_norm"),
        ({}, ["norm.weight"], "norm.weight"),
        ({}, ["fc.weight"], "fc.weight"),
        ({}, ["d2t", "t2d"], "d2t"),
        ({}, ["embed_tokens.weight"], "embed_tokens"),
        ({}, ["lm_head.weight"], "lm_head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, changes, removed, named):
    config, tensors = eagle3_head(hidden_size=8)
    with pytest.raises(ValueError, match=named):
        load_head(tiny.save(tmp_path, config | changes, without(tensors, *removed)))


def test_a_model_without_mtp_layers_says_so(target):
    with pytest.raises(ValueError, match="num_nextn_predict_layers"):
        Engine.from_pretrained(target, draft="mtp")


def test_a_torch_file_loads_like_safetensors_and_runs_no_code(tmp_path, head):
    torch = pytest.importorskip("torch")
    config, tensors = eagle3_head()
    (tmp_path / "config.json").write_text(json.dumps(config))
    saved = {name: torch.tensor(x) for name, x in tensors.items()}
    saved["fc.weight"] = torch.nn.Parameter(
        torch.cat([saved["fc.weight"].T] * 2)[3 * WIDTH :].T
    )  # a strided view
    torch.save(saved, tmp_path / "pytorch_model.bin")
    jax.tree.map(np.testing.assert_array_equal, load_head(tmp_path).params, load_head(head).params)

    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save(saved | {"extra": MakesAFile()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only tensors"):
        load_head(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFile()))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin"):
        load_head(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_llama_head_keeps_its_sliding_window(tmp_path):
    config, tensors = eagle3_head(sliding_window=5, layer_types=["sliding_attention"])
    assert load_head(tiny.save(tmp_path, config, tensors))._config.block.windows == (5,)


def test_load_proposer_asks_only_for_what_the_draft_needs(target, head):
    assert load_proposer(None) is None
    assert isinstance(load_proposer("ngram"), NgramProposer)
    assert isinstance(load_proposer(target), DraftModelProposer)
    tables = {"embedding": jnp.zeros((VOCAB, WIDTH)), "num_target_layers": 2}
    assert isinstance(load_proposer(["suffix", head], **tables), HybridProposer)
    with pytest.raises(ValueError, match="needs the target's embedding"):
        load_proposer(head)
    with pytest.raises(ValueError, match="needs model="):
        load_proposer("mtp", **tables)
