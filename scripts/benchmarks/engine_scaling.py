"""Shows what the engine's time follows, on a model so small that any overhead stands out."""

import time

import jax
import numpy as np

from tpu_spec import Engine, SamplingParams
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import WeightReader, read_llama
from tpu_spec.proposers import NgramProposer

TINY = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1 << 17,
}
SLOTS = 8


def tiny_engine(max_model_len: int) -> Engine:
    config, platform, rng = LlamaConfig.from_dict(TINY), jax.default_backend(), np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype),
        read_llama(WeightReader(None, np.float32, platform), config),
    )
    engine = Engine(
        build_llama(config, weights, platform=platform),
        proposer=NgramProposer(),
        max_num_seqs=SLOTS,
        min_batch_bucket=SLOTS,
        max_model_len=max_model_len,
    )
    engine.precompile(progress=True)
    seconds(engine, SLOTS, 2)
    return engine


def seconds(engine: Engine, num_requests: int, max_tokens: int) -> float:
    """The process's CPU time, which other programs on the machine disturb less than the clock's."""
    params = [SamplingParams(seed=seed, top_p=0.95, max_tokens=max_tokens) for seed in range(num_requests)]
    started = time.process_time()
    engine.generate([list(range(16))] * num_requests, params)
    return time.process_time() - started


def main() -> None:
    engines = {length: tiny_engine(length) for length in (512, 32_768)}
    few, many = (seconds(engines[512], count, 8) for count in (200, 2000))
    print(f"200 requests take {few:.2f} s and 2,000 take {many:.2f} s: {many / few:.1f}x")
    times = [[seconds(engine, SLOTS, 128) for engine in engines.values()] for _ in range(5)]
    short, long = np.median(times, axis=0)
    print(f"max_model_len=512 takes {short:.2f} s and 32,768 takes {long:.2f} s: {long / short:.2f}x")


if __name__ == "__main__":
    main()
