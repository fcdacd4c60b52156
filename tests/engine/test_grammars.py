"""A grammar beside every rule that ends or prolongs an output, with speculation on."""

import copy
import json
import re

import numpy as np
import pytest

from tests.engine import tiny
from tpu_spec import Engine, SamplingParams
from tpu_spec.text.tokenizer import Tokenizer

llguidance = pytest.importorskip("tpu_spec.integrations.llguidance")
JsonSchemaGrammar = llguidance.JsonSchemaGrammar
pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "minLength": 3, "maxLength": 3}},
    "required": ["a"],
    "additionalProperties": False,
}
X, Y, SECOND_END = 90, 91, 92  # "x", "y" and "z"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), eos_token_id=[tiny.EOS, SECOND_END])
    options = {"max_num_seqs": 2, "min_batch_bucket": 2, "max_model_len": 64, "num_speculative_tokens": 3}
    return Engine.from_pretrained(folder, draft="ngram", dtype="float32", **options)


def run(engine, grammar=None, **fields):
    params = SamplingParams(**{"seed": 0, "max_tokens": 30, "logit_bias": {Y: 50}} | fields)
    grammar = JsonSchemaGrammar(engine, SCHEMA) if grammar is None else grammar
    return engine.generate(['yyyy"}'], params, grammars=[grammar])[0]


@pytest.mark.parametrize(
    ("fields", "last_tokens"),
    [
        ({}, [tiny.EOS, SECOND_END]),
        ({"stop_token_ids": [X], "logit_bias": {X: 100, Y: 50}}, [X]),
        ({"logit_bias": {SECOND_END: 100, Y: 50}}, [SECOND_END]),
        ({"stop_token_ids": [X], "logit_bias": {X: 100, Y: 50}, "ignore_eos": True}, [X]),
        ({"stop": ["y", "}"]}, [tiny.EOS, SECOND_END]),
        ({"min_tokens": 25}, [tiny.EOS, SECOND_END]),  # it bans nothing where only these are left
        ({"logit_bias": {Y: 50, tiny.EOS: -np.inf, SECOND_END: -np.inf}}, [95]),  # "}"
    ],
)
def test_an_output_stops_only_as_whole_json(engine, fields, last_tokens):
    output = run(engine, **fields)
    assert (output.text, output.finish_reason) == ('{"a": "yyy"}', "stop")
    assert output.token_ids[-1] in last_tokens


def test_min_tokens_prolongs_json_that_can_go_on(engine):
    integer, bias = JsonSchemaGrammar(engine, {"type": "integer"}), {tiny.EOS: 100, 19: 50}
    assert [run(engine, integer, min_tokens=n, logit_bias=bias).text for n in (0, 4)] == ["1", "1111"]


def test_ignore_eos_pads_whole_json_with_end_tokens(engine):
    output = run(engine, ignore_eos=True)
    assert (output.text, output.finish_reason, len(output.token_ids)) == ('{"a": "yyy"}', "length", 30)
    assert output.num_target_steps < 25


def test_a_grammar_that_the_other_rules_leave_no_way_through_is_an_error(engine):
    assert "left no token" in run(engine, stop_token_ids=engine.tokenizer.encode(":")).error


@pytest.mark.parametrize(
    ("kind", "source", "pattern", "num_texts"),
    [
        ("ChoiceGrammar", ["", "a", "ab", '🍵\n"'], '|a|ab|🍵\n"', 4),
        ("ChoiceGrammar", [f"{i}." for i in range(20_000)], r"[0-9]{1,5}\.", 20),
        ("RegexGrammar", "[a-c]{2}/[0-9]", "[a-c]{2}/[0-9]", 15),
        ("EbnfGrammar", 'root ::= "(" root ")" | "a"', r"a|\(a\)|\({2,}a\){2,}", 3),
        ("EbnfGrammar", 'start: ("a" | "b") /[0-9]/', "[ab][0-9]", 8),
    ],
    ids=["choice", "many choices", "regex", "gbnf", "lark"],
)
def test_choices_regexes_and_grammars_give_whole_texts_of_theirs(engine, kind, source, pattern, num_texts):
    samples = run(
        engine, getattr(llguidance, kind)(engine, source), n=32, temperature=9, logit_bias=None
    ).outputs
    assert all(re.fullmatch(pattern, x.text) and x.finish_reason == "stop" for x in samples)
    assert len({x.text for x in samples}) >= num_texts


@pytest.mark.parametrize(
    ("kind", "source", "named"),
    [
        ("ChoiceGrammar", [], "at least one"),
        ("ChoiceGrammar", "yes", "choice must be a list"),
        ("ChoiceGrammar", ["a", 1], "Each choice"),
        ("RegexGrammar", "(", "unclosed group"),
        ("RegexGrammar", "\ud800", "Unicode"),
        ("EbnfGrammar", "root ::= x", "'x' not found"),
        ("EbnfGrammar", "start: x", 'unknown name: "x"'),
    ],
    ids=ascii,
)
def test_a_faulty_choice_regex_or_grammar_is_refused_with_its_cause(engine, kind, source, named):
    with pytest.raises(ValueError, match=named):
        getattr(llguidance, kind)(engine, source)


def test_one_grammar_serves_many_requests(engine):
    grammar = JsonSchemaGrammar(engine, SCHEMA)
    params = [SamplingParams(seed=0), SamplingParams(seed=1, n=3)]
    outputs = [run(engine, grammar), *engine.generate(["a", "b"], params, grammars=[grammar] * 2)]
    assert [len(json.loads(x.text)["a"]) for output in outputs for x in output.outputs] == [3] * 5


def test_tokens_past_the_models_vocabulary_are_left_out(engine, tmp_path):
    tiny.write_tokenizer(tmp_path)
    layout = json.loads((tmp_path / "tokenizer.json").read_text())
    layout["model"]["vocab"] |= {f"<{i}>": i for i in range(259, tiny.VOCAB)} | {'":': tiny.VOCAB}
    layout["model"]["merges"] = [['"', ":"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(layout))
    larger = copy.copy(engine)
    larger.tokenizer = Tokenizer(tmp_path)
    larger.tokenizer.backend.add_tokens(['{"', *(f"<added {i}>" for i in range(40))])
    larger.tokenizer.backend.add_special_tokens(["<image>"])
    assert larger.tokenizer.encode('{"a":')[::2] == [tiny.VOCAB + 1, tiny.VOCAB]
    assert run(engine, JsonSchemaGrammar(larger, SCHEMA)).text == '{"a": "yyy"}'


def test_an_empty_container_is_a_grammar_too(engine):
    class OnlyX(list):
        def fill_bitmasks(self, draft_token_ids, bitmasks):
            bitmasks[:] = 0
            bitmasks[:, X // 32] = 1 << X % 32

        def accept(self, token_ids):
            self.extend(token_ids)

    grammar = OnlyX()
    assert (run(engine, grammar, max_tokens=6).text, grammar[:1]) == ("xxxxxx", [X])
    assert run(engine, OnlyX(), stop="xx").finish_reason == "stop"  # it does not say where it is complete


@pytest.mark.parametrize("grammar", [SCHEMA, {}, "root ::= 'a'", JsonSchemaGrammar])
def test_what_is_no_grammar_is_refused_at_once(engine, grammar):
    with pytest.raises(ValueError, match="fill_bitmasks"):
        engine.add_request(0, "a", grammar=grammar)
    assert not engine.has_unfinished_requests()


def test_a_wrapped_schema_holds_and_one_that_would_constrain_nothing_is_refused(engine):
    wrapped = {"name": "answer", "strict": True, "schema": SCHEMA}
    assert run(engine, JsonSchemaGrammar(engine, wrapped)).text == '{"a": "yyy"}'
    JsonSchemaGrammar(engine, {"title": "Any JSON"})
    for schema, named in [
        ({"city": "string"}, "city"),
        ({"name": "f", "parameters": SCHEMA}, "name"),
        ([], "list"),
    ]:
        with pytest.raises(ValueError, match=named):
            JsonSchemaGrammar(engine, schema)
