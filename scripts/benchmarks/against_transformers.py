"""Times plain greedy decoding against `transformers.generate`, on the CPU in float32."""

import argparse
import time

import torch
import transformers

from tpu_spec import Engine, SamplingParams

NUM_TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    engine = Engine.from_pretrained(model, dtype="float32", max_num_seqs=1)
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompt = engine.tokenizer.encode_chat("Explain why the sky is blue.")
    params = SamplingParams(temperature=0, min_tokens=NUM_TOKENS, max_tokens=NUM_TOKENS)
    lengths = {"min_new_tokens": NUM_TOKENS, "max_new_tokens": NUM_TOKENS}
    runs = {
        "tpu-spec": lambda: engine.generate([prompt], params),
        "transformers": lambda: peer.generate(torch.tensor([prompt]), do_sample=False, **lengths),
    }
    for name, run in runs.items():
        times = []
        for _ in range(3):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        print(f"{name}: {NUM_TOKENS / min(times):.1f} tokens/s")


if __name__ == "__main__":
    main()
