"""Thinking blocks, and the rules that the host applies to text, with speculation on and off."""

import dataclasses
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine import fuzzing, tiny
from tpu_spec import Engine, SamplingParams, ThinkingTags
from tpu_spec.cli.main import main
from tpu_spec.runtime.grammar import RequestGrammar, allows
from tpu_spec.text.thinking import ThinkingBlock

START, END, ANSWER = "<<", "x>", "[ab]{4}"
OPTIONS = {"dtype": "float32", "max_num_seqs": 4, "min_batch_bucket": 4, "max_model_len": 96}


class Counting:
    """Takes the ids 0, 1, 0, 1 and then its end token."""

    eos_token_id, text = 3, (0, 1, 0, 1, 3)

    def __init__(self):
        self.taken = []

    def fill_bitmasks(self, draft_token_ids, bitmasks):
        for row, token in enumerate([*draft_token_ids, None]):
            bitmasks[row] = 1 << (wanted := self.text[min(len(self.taken) + row, 4)])
            if token != wanted:
                break

    def accept(self, token_ids):
        self.taken += token_ids


def allowed_after(start, end, prompt, output):
    """The rule, on texts in which a digit stands for an id. Returns the next ids, and the answer so far."""
    opened, closed = (prompt.rfind(tag) + len(tag) if tag in prompt else 0 for tag in (start, end))
    answer, by_tag = output, set()
    if opened > closed or (not closed and output.startswith(start)):
        text, first = (prompt + output, opened) if opened else (output, len(start))
        _, has_closed, answer = text[max(first - len(end), 0) :].partition(end)
        if not has_closed:
            return {0, 1, 2}, ""
    elif not closed and start.startswith(output):
        by_tag = {int(start[len(output)])}
    by_grammar = {Counting.text[len(answer)]} if "0101".startswith(answer) else set()
    return by_grammar | by_tag, "" if by_tag else answer


@fuzzing.seeded(600)
@given(
    st.lists(st.text("012", min_size=1, max_size=3), min_size=2, max_size=2, unique=True),
    st.text("012", max_size=4),
    st.randoms(use_true_random=True),
)
def test_each_row_of_drafts_has_the_mask_of_its_place(tags, prompt, rng):
    start, end, prompt_ids = ([*map(int, text)] for text in (*tags, prompt))
    inner, output = Counting(), ""
    grammar = RequestGrammar(
        inner, {3}, [3], 4, ThinkingBlock(ThinkingTags(start=start, end=end), prompt_ids)
    )
    for _ in range(6):
        drafts, expected = "", [allowed_after(*tags, prompt, output)[0]]
        while len(drafts) < 4 and expected[-1] != {3}:
            drafts += str(rng.choice(sorted(expected[-1])))
            expected.append(allowed_after(*tags, prompt, output + drafts)[0])
        bitmasks = np.full((len(expected), 1), -1, np.int32)
        grammar.fill_bitmasks([*map(int, drafts)], bitmasks)
        assert [{token for token in range(4) if allows(row, token)} for row in bitmasks] == expected
        output += (accepted := drafts[: rng.randint(1, 4)])
        grammar.accept([*map(int, accepted)])
        assert "".join(map(str, inner.taken)) == allowed_after(*tags, prompt, output)[1]


@pytest.fixture(scope="module")
def plain(target):
    return Engine.from_pretrained(target, thinking_tags=(START, END), **OPTIONS)


@pytest.fixture(scope="module")
def speculating(target):
    """It drafts with the target itself, so only a mask rejects a draft."""
    return Engine.from_pretrained(target, draft=target, thinking_tags=(START, END), **OPTIONS)


@pytest.fixture(scope="module")
def grammar(plain):
    return pytest.importorskip("tpu_spec.integrations.llguidance").RegexGrammar(plain, ANSWER)


@pytest.fixture
def run(plain, speculating):
    """Returns the samples under speculation, once they are known to be those without it."""

    def generate(prompt, letters="ab<x>", grammar=None, **fields):
        allowed = [*plain.tokenizer.encode(letters), *([tiny.EOS] if grammar else [])]
        params = SamplingParams(
            **{"seed": 0, "n": 12, "temperature": 5, "allowed_token_ids": allowed} | fields
        )
        without, with_drafts = (
            x.generate([prompt], params, grammars=[grammar])[0].outputs for x in (plain, speculating)
        )
        names = ("token_ids", "text", "finish_reason", "stop_reason")
        for name in names:
            assert [getattr(x, name) for x in with_drafts] == [getattr(x, name) for x in without]
        assert sum(x.num_target_steps for x in with_drafts) < sum(x.num_target_steps for x in without)
        return with_drafts

    return generate


@pytest.mark.slow
def test_a_grammar_binds_where_the_block_closes_inside_accepted_drafts(run, grammar):
    free, bound = run(f"a{START}", "abx>"), run(f"a{START}", "abx>", grammar)
    places = set()
    for unbound, sample in zip(free, bound, strict=True):
        thoughts, has_closed, answer = sample.text.partition(END)
        assert unbound.text.startswith(thoughts + has_closed)
        assert bool(re.fullmatch(ANSWER, answer)) == bool(has_closed) == (sample.finish_reason == "stop")
        if unbound.num_target_steps == 1 + -(-(len(unbound.token_ids) - 1) // 5):  # it accepted every draft
            places.add(len(thoughts) % 5)
    assert len(places) >= 4  # the tag has ended at nearly every place of a step


@pytest.mark.slow
@pytest.mark.parametrize("budget", range(7))
def test_a_grammar_binds_after_a_forced_end_tag(run, grammar, budget):
    for sample in run(f"a{START}", "abc", grammar, thinking_token_budget=budget, n=4):
        assert re.fullmatch(f"[abc]{{{budget}}}{END}{ANSWER}", sample.text)


@pytest.mark.slow
def test_a_model_may_open_a_block_or_answer_at_once_unless_the_prompt_has_closed_one(run, grammar):
    found = [
        re.fullmatch(f"({START}.*{END})?{ANSWER}", x.text)
        for x in run("a", grammar=grammar, thinking_token_budget=3)
    ]
    assert {bool(match[1]) for match in found} == {True, False}
    assert all(re.fullmatch(ANSWER, x.text) for x in run(f"{START}a{END}\n", grammar=grammar))


@pytest.mark.slow
def test_a_repetition_ends_the_output_at_its_first_token_also_inside_drafts(run):
    detection = {"min_pattern_size": 2, "max_pattern_size": 3, "min_count": 3}
    for free, sample in zip(run("a", "ab"), run("a", "ab", repetition_detection=detection), strict=True):
        end = next(n for n in range(96) if re.search(r"(.{2,3})\1\1$", free.text[:n]))
        assert (sample.text, sample.finish_reason, sample.stop_reason) == (
            free.text[:end],
            "repetition",
            "repetition_detected",
        )
    looping = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}, "n": 1}
    endings = [run("a", "a", **looping, **fields)[0] for fields in ({"min_tokens": 7}, {"max_tokens": 3})]
    assert [(x.text, x.finish_reason) for x in endings] == [("a" * 7, "repetition"), ("aaa", "length")]


@pytest.mark.slow
def test_stop_strings_stop_tokens_and_special_tokens_are_kept_on_request(run, plain):
    (b,), letters = plain.tokenizer.encode("b"), "aacc<s>b"
    for fields, kept, reason in [({"stop": "ca"}, "ca", "ca"), ({"stop_token_ids": [b]}, "b", b)]:
        cut, whole = (run("a", letters, include_stop_str_in_output=x, **fields) for x in (False, True))
        assert [(x.text + kept, reason) for x in cut] == [(x.text, x.stop_reason) for x in whole]
    fields = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    for sample in run("a", "a<s></s>", **fields):
        assert (sample.text, sample.stop_reason) == (
            plain.tokenizer.backend.decode(sample.token_ids, False),
            None,
        )
        assert sample.text.endswith("</s>")


@pytest.mark.slow
def test_bad_words_as_text_are_banned_beside_those_as_ids(run, plain):
    def pairs(**fields):
        return {x.text[i : i + 2] for x in run("c", "abc", max_tokens=30, **fields) for i in range(29)}

    banned = pairs() - pairs(bad_words=["ab", " cc"], bad_words_token_ids=[plain.tokenizer.encode("ba")])
    assert banned == {"ab", "cc", "ba"}


@pytest.mark.slow
def test_a_truncated_prompt_gives_the_output_of_its_end(plain):
    text, params = "abcdefghij" * 99, SamplingParams(seed=1, max_tokens=4, repetition_penalty=9)
    embeds = np.random.default_rng(0).normal(size=(990, tiny.WIDTH))
    for limit, length in [(7, 7), (-1, 95)]:
        truncating = dataclasses.replace(params, truncate_prompt_tokens=limit)
        prompts, inputs = [text, plain.tokenizer.encode(text)], [None, {"prompt_embeds": embeds}]
        outputs = plain.generate(prompts, truncating, extra_inputs=inputs)
        inputs[1] = {"prompt_embeds": embeds[-length:]}
        expected = plain.generate([text[-length:]] * 2, params, extra_inputs=inputs)
        assert [(x.prompt_token_ids, x.token_ids) for x in outputs] == [
            (x.prompt_token_ids, x.token_ids) for x in expected
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"truncate_prompt_tokens": 97}, "truncate_prompt_tokens=97"),
        ({"bad_words": [" "]}, "bad_words holds ' '"),
        ({"bad_words": ["\ud800"]}, "bad_words is not valid Unicode"),
        ({"bad_words": ["a" * 33]}, "bad_words needs 33 tokens.*max_bad_word_length"),
        ({"bad_words": [f"word{i}" for i in range(999)]}, "bad_words needs.*max_bad_words_tokens"),
        ({"trace_decode_token_ids": [5]}, "grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(plain, fields, named):
    with pytest.raises(ValueError, match=named):
        plain.add_request(0, "a", SamplingParams(**fields), grammar=Counting())


@pytest.mark.slow
@pytest.mark.usefixtures("grammar")
def test_a_batch_chat_keeps_the_thoughts_apart_from_the_answer(plain, target, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "from_pretrained", lambda *_, **__: plain)
    monkeypatch.setattr(plain, "precompile", lambda **_: None)
    (opening,), (c,) = plain.tokenizer.encode("<"), plain.tokenizer.encode("c")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["a"]}}
    thinking = chat | {"logit_bias": {opening: 50, c: 99}, "thinking_token_budget": 3}
    opened = {"messages": [{"role": "assistant", "content": START}], "continue_final_message": True}
    bodies = [
        thinking,
        thinking | opened,
        thinking | {"max_tokens": 4},
        chat | {"logit_bias": {opening: -99}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(json.dumps({"body": body}) for body in bodies))
    assert main(["generate", f"--model={target}", f"--input={source}", f"--output={output}"]) == 0
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda x: x["index"])
    messages = [result["response"]["body"]["choices"][0]["message"] for result in results]
    assert [x["text"] for x in results] == [f"{START}ccc{END}a", f"ccc{END}a", f"{START}cc", "a"]
    assert [(x.get("reasoning"), x["content"]) for x in messages] == [
        ("ccc", "a"),
        ("ccc", "a"),
        ("cc", None),
        (None, "a"),
    ]
