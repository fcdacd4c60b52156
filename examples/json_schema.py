"""Generates JSON that follows a schema, with speculation on. It needs the `grammar` extra."""

from pathlib import Path

from tpu_spec import Engine, SamplingParams
from tpu_spec.integrations.llguidance import JsonSchemaGrammar
from tpu_spec.runtime.outputs import RequestOutput

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "country": {"type": "string", "maxLength": 30},
        "is_capital": {"type": "boolean"},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 40}, "maxItems": 3},
    },
    "required": ["city", "country", "is_capital", "sights"],
    "additionalProperties": False,
}


def describe_city(engine: Engine) -> RequestOutput:
    assert engine.tokenizer is not None
    prompt = engine.tokenizer.encode_chat("Describe Paris as JSON: city, country, is_capital and sights.")
    params = SamplingParams(temperature=0.7, seed=0)
    return engine.generate([prompt], params, grammars=[JsonSchemaGrammar(engine, SCHEMA)])[0]


if __name__ == "__main__":
    head = Path(__file__).parent / "smollm2-135m-eagle3"
    output = describe_city(
        Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", draft=head, max_num_seqs=1)
    )
    print(output.text)
    print(f"{len(output.token_ids)} tokens in {output.num_target_steps} target steps")
