"""A `dense_cache_model` is compared with its plain forward before it serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_spec import Engine, SamplingParams, recompile_guard
from tpu_spec.models import agreement, dense_cache_model
from tpu_spec.models.dense_check import checked
from tpu_spec.proposers import NgramProposer

pytestmark = pytest.mark.slow
VOCAB, WIDTH = 64, 32


def small_model(dtype="float32", *, window=6, fault=None, **options):
    """One layer of sliding attention and two experts. Returns it, and its logits for a text with no cache."""
    shapes = {"embedding": (VOCAB, WIDTH), "qkv": (3, WIDTH, WIDTH), "experts": (2, WIDTH, VOCAB)}
    rng = np.random.default_rng(0)
    params = {name: rng.normal(0, 1 if len(x) == 2 else 0.2, x).astype(dtype) for name, x in shapes.items()}

    def forward(params, token_ids, positions, cache, mask):
        states = jnp.asarray(params["embedding"])[token_ids]
        q, k, v = jnp.einsum("bqd,cde->cbqe", states, params["qkv"])
        if cache is not None:
            k, v = (old.at[:, positions[0]].set(new) for old, new in zip(cache, (k, v), strict=True))
        (num_tokens, length), places = mask.shape[1:], positions[0]
        if fault == "from_zero" and num_tokens > 1:  # as Tunix's Gemma 3 does
            places = jnp.arange(num_tokens)
        if fault == "from_the_end":  # as if the pass ended the cache
            places = jnp.arange(length - num_tokens, length)
        mask &= abs(places[:, None] - jnp.arange(length)) < window
        states += jax.nn.softmax(jnp.einsum("bqe,ble->bql", q, k) / 8, where=mask) @ v
        first, second = jnp.einsum("bqd,edv->ebqv", states, params["experts"])
        return jnp.where(states[..., :1] > 0, first, second), (k, v)

    def init_cache(batch_size, length):
        return (jnp.zeros((batch_size, length, WIDTH), dtype),) * 2

    model = dense_cache_model(params, forward, init_cache, vocab_size=VOCAB, context_length=10**6, **options)
    return model, jax.jit(lambda text: forward(params, text[None], *plain_inputs(len(text)))[0][0])


def plain_inputs(length):
    return np.arange(length)[None], None, np.tri(length, dtype=bool)[None]


def runs_token_by_token(model, max_model_len=40):
    return checked(model, max_model_len=max_model_len, block_size=4, widths=[8]).forward.token_by_token


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_a_model_whose_wide_passes_are_wrong_runs_token_by_token(dtype, caplog):
    assert not runs_token_by_token(small_model(dtype)[0])
    assert not caplog.text
    assert runs_token_by_token(small_model(dtype, fault="from_zero")[0])
    assert "runs token by token" in caplog.text


def test_a_window_matters_once_max_model_len_passes_it_even_beyond_the_plain_pass(monkeypatch):
    monkeypatch.setattr(agreement, "LONGEST_PLAIN_PASS", 16)
    model, _ = small_model(window=38, fault="from_zero")
    assert [runs_token_by_token(model, length) for length in (32, 40)] == [False, True]


@pytest.mark.parametrize("token_by_token", [False, True])
def test_a_model_with_no_form_that_agrees_is_refused(token_by_token):
    model, _ = small_model(fault="from_the_end", token_by_token=token_by_token)
    with pytest.raises(ValueError, match=r"dense_cache_model cannot be served.* at position \d+ differ"):
        runs_token_by_token(model)


def assert_serves_the_plain_logprobs(model, plain_logits, prompt_length, atol=1e-3, **options):
    engine = Engine(model, max_num_seqs=1, max_model_len=prompt_length + 16, **options)
    engine.precompile()
    prompt = np.random.default_rng(0).integers(VOCAB, size=prompt_length).tolist()
    with recompile_guard():
        (output,) = engine.generate([prompt], SamplingParams(seed=0, allowed_token_ids=[7, 8], logprobs=0))
    logits = plain_logits(np.array(prompt + output.token_ids))[prompt_length - 1 : -1].astype(np.float32)
    expected = jax.nn.log_softmax(logits)[np.arange(16), np.array(output.token_ids)]
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=atol)
    assert (sum(output.drafted_by_position) > 0) == ("proposer" in options)


def test_the_engine_serves_the_form_that_agrees_and_then_compiles_nothing():
    model, plain_logits = small_model(fault="from_zero")
    assert_serves_the_plain_logprobs(model, plain_logits, 20, proposer=NgramProposer(), prefill_chunk_size=8)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize(
    ("window", "prompt_length", "options"), [(512, 600, {}), (6, 20, {"proposer": NgramProposer()})]
)
def test_tunixs_gemma_3_gives_the_logprobs_of_its_full_forward(window, prompt_length, options, dtype, atol):
    gemma = pytest.importorskip("tunix.models.gemma3.model")
    nnx, sampler = pytest.importorskip("flax.nnx"), pytest.importorskip("tunix.generate.sampler")
    sizes = {"num_embed": VOCAB, "embed_dim": WIDTH, "hidden_dim": 48, "num_heads": 4, "num_kv_heads": 2}
    config = gemma.ModelConfig(
        num_layers=2, head_dim=8, sliding_window_size=window, param_dtype=jnp.dtype(dtype), **sizes
    )
    graph, params = nnx.split(gemma.Gemma3(config, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.2, x.shape), x.dtype), params)

    def forward(params, *inputs):
        return nnx.merge(graph, params)(*inputs)

    def init_cache(batch_size, length):
        return sampler._init_cache(2, length, batch_size, 2, 8, jnp.dtype(dtype))

    model = dense_cache_model(params, forward, init_cache, vocab_size=VOCAB, context_length=32_768)
    plain_logits = jax.jit(lambda text: forward(params, text[None], *plain_inputs(len(text)))[0][0])
    assert_serves_the_plain_logprobs(model, plain_logits, prompt_length, atol, **options)
    assert not runs_token_by_token(model, max_model_len=window)


def test_a_flip_on_some_texts_is_no_fault_and_a_nan_proves_nothing():
    rng = np.random.default_rng(0)

    def find(spoil):
        def run_trial(_):
            plain = rng.normal(size=(100, VOCAB))
            plain, served = spoil(plain, plain.copy())
            return agreement.Trial([(4, x) for x in range(100)], plain, served, plain, plain)

        return agreement.find_disagreement(run_trial, vocab_size=VOCAB, length=100, rounding=1e-4)

    rows = np.arange(100)[:, None]
    assert find(lambda a, b: (a, np.where(rng.random((100, 1)) < 0.1, -b, b))) is None
    assert "position 70" in find(lambda a, b: (a, np.where(rows == 70, 1.01 * b, b)))
    assert "position 3" in find(lambda a, b: (a, np.where(rows == 3, np.nan, b)))
    assert "NaN" in find(lambda a, b: (a * np.nan, b))
    for ban in (-np.inf, -1e30):
        banned = np.where(np.arange(VOCAB) < 50, ban, 0)
        assert find(lambda a, b, banned=banned: (a + banned, b + banned)) is None
        assert "position 0" in find(lambda a, b, banned=banned: (a + banned, 2 * b + banned))
