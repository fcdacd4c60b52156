"""Speculative decoding for a `transformers` model, with an EAGLE-3 head.

Run it with the `transformers` extra: python examples/torch_decoder.py [cpu | cuda | xla | tpu]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpu_spec import SamplingParams
from tpu_spec.integrations.transformers import TorchDecoder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).with_name("smollm2-135m-eagle3")  # or a smaller model, or "ngram"
device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
if device == "xla":
    import torch_xla  # noqa: F401  (it tells torch of the device)

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
decoder = TorchDecoder(model, draft=HEAD, max_num_seqs=1, max_model_len=128)

chat = [{"role": "user", "content": "Write a function that reverses a string."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
params = SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.1, seed=7, max_tokens=48)
(output,) = decoder.generate([prompt], params)
print(tokenizer.decode(output.token_ids))
print(f"{len(output.token_ids)} tokens in {output.num_target_steps} target steps")
