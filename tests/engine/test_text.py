"""Streamed text and stop strings, against the whole sequence as `transformers` decodes it."""

import functools
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from tests.engine import fuzzing, tiny_tokenizers
from tpu_spec import SamplingParams
from tpu_spec.text import stop_strings
from tpu_spec.text.detokenizer import token_bytes
from tpu_spec.text.repetition import ends_in_repetition
from tpu_spec.text.text_stream import TextStream, text_streams
from tpu_spec.text.tokenizer import Tokenizer

BAD = "\N{REPLACEMENT CHARACTER}"
TURN = tiny_tokenizers.SPECIAL.index("<|turn|>")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = ("byte_fallback", "byte_level")
    return {kind: getattr(tiny_tokenizers, kind)(tmp_path_factory.mktemp(kind)) for kind in kinds}


@pytest.fixture(scope="module")
def fallback(folders):
    return Tokenizer(folders["byte_fallback"])


@pytest.fixture(scope="module")
def level(folders):
    return Tokenizer(folders["byte_level"])


def ids(tokenizer, *parts):
    """Bytes stand for their byte tokens, and a text for one piece."""
    pieces = [[f"<0x{byte:02X}>" for byte in part] if isinstance(part, bytes) else [part] for part in parts]
    return [tokenizer.backend.token_to_id(piece) for group in pieces for piece in group]


def stream(tokenizer, prompt, token_ids, stops=(), min_tokens=0, **fields):
    """Returns the released pieces, and how many tokens it took to stop, or None."""
    text, pieces, count = text_streams(tokenizer, prompt, SamplingParams(stop=stops, **fields))(), [], None
    for index, token in enumerate(token_ids):
        if text.add(token, may_stop=index >= min_tokens):
            count = index + 1
            break
        pieces.append(text.release(is_final=False))
    pieces.append(text.release(is_final=True))
    assert "".join(pieces) == text.text
    return pieces, count


def random_units(rng, tokenizer, is_fallback):
    """Byte-level tokens come in any order. Byte fallback has whole characters, and strays between pieces."""
    size = tokenizer.backend.get_vocab_size()
    silent = [[TURN], [1], [size + 3]]
    if is_fallback:
        characters = [ids(tokenizer, text.encode()) for text in ("茶", "🍵", "\n", " ", "ñ", BAD)]
        strays = [ids(tokenizer, "a", data, "▁is") for data in (b"\xff", b"\xe8\x8c", b"\x8c\xf0")]
        units = silent + characters * 2 + strays + [[token] for token in range(260, size)]
    else:
        units = silent + [[token] for token in (*tokenizer.encode("ab 茶🍵"), *range(260, size))]
    return [token for unit in rng.choices(units, k=rng.randrange(14)) for token in unit]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["byte_fallback", "byte_level"])
@pytest.mark.parametrize("skips", [True, False])
def test_random_tokens_stream_as_transformers_decodes_them(folders, kind, skips):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folders[kind])
    tokenizer, rng, num_stopped = Tokenizer(folders[kind]), random.Random(0), 0
    run = functools.partial(stream, tokenizer, skip_special_tokens=skips)
    for _ in range(1500):
        prompt, output = (random_units(rng, tokenizer, kind == "byte_fallback") for _ in range(2))
        known = reference.decode(prompt, skip_special_tokens=skips)
        whole = reference.decode(prompt + output, skip_special_tokens=skips)
        # The output's first token may complete the prompt's last character.
        expected = whole[len(known) - (not whole.startswith(known)) :]
        assert "".join(run(prompt, output)[0]) == expected, (prompt, output)
        in_runs = text_streams(tokenizer, prompt, SamplingParams(skip_special_tokens=skips))()
        pieces, by_token = [], run(prompt, output, ["never"], include_stop_str_in_output=True)[0]
        for count, token in enumerate(output, start=1):
            in_runs.add(token, may_stop=True)
            if rng.random() < 0.2:
                pieces.append(in_runs.release(is_final=False))
                assert "".join(pieces) == "".join(by_token[:count])
        assert "".join([*pieces, in_runs.release(is_final=True)]) == in_runs.text == expected

        starts = [rng.randrange(len(expected) + 1) for _ in range(2)]
        stops = [expected[i : i + rng.randint(1, 4)] + rng.choice(["", "", "b"]) for i in starts]
        stops = [stop for stop in stops if stop and BAD not in stop] or ["never"]
        pieces, count = run(prompt, output, stops)
        if count is None:
            assert ("".join(pieces), any(stop in expected for stop in stops)) == (expected, False)
            continue
        before, seen = ("".join(run(prompt, output[:n])[0]) for n in (count - 1, count))
        assert not any(stop in before for stop in stops)
        assert "".join(pieces) == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
        pieces, count_with_stop = run(prompt, output, stops, include_stop_str_in_output=True)
        end = min(seen.index(stop) + len(stop) for stop in stops if stop in seen)
        assert ("".join(pieces), count_with_stop) == (seen[:end], count)
        num_stopped += 1
    assert num_stopped > 400


@pytest.mark.parametrize("prompt", ["a 綠茶", "tea 🍵\n", "a<|turn|><s><s><s><s>"])
def test_the_space_after_a_prompt_that_ends_in_bytes_is_kept(fallback, prompt):
    assert stream(fallback, fallback.encode(prompt), ids(fallback, "▁is", "▁good"))[0] == [" is", " good", ""]


def test_a_stray_byte_spoils_no_whole_character(fallback):
    tea = "茶".encode()
    assert stream(fallback, [1], ids(fallback, tea, b"\xe8"))[0] == ["", "", "茶", "", BAD]
    assert "".join(stream(fallback, [1], ids(fallback, tea, b"\xff", tea, "▁a"))[0]) == f"茶{BAD}茶 a"


@pytest.mark.parametrize(
    ("stops", "min_tokens", "expected"),
    [
        (["€b"], 0, "a€a"),
        (["bc", "€bc"], 0, "a€a"),
        (["a"], 0, ""),
        (["a"], 1, "a€"),
        (["é", "cd"], 0, "a€a€bcc|"),
        (["<|turn|>"], 0, "a€a€bc"),
        (["c<|turn|>c"], 0, "a€a€b"),
        (["<|turn|>"], 11, "a€a€bcc|"),
        (["cc"], 0, "a€a€b"),  # across the special token, which has no text
        (["|", "turn"], 0, "a€a€bcc"),  # but not inside it
    ],
)
def test_text_ends_before_the_first_stop_string(level, stops, min_tokens, expected):
    pieces, _ = stream(level, level.encode("é"), level.encode("a€a€bc<|turn|>c|"), stops, min_tokens)
    assert "".join(pieces) == expected


@pytest.mark.parametrize(
    ("stop", "skips", "expected"),
    [
        ("<|turn|>", True, "ab"),
        ("b<|turn|>c", True, "abc"),
        ("<|turn|>", False, "ab<|turn|>"),
        ("|", False, "ab<|"),
    ],
)
def test_an_included_stop_string_shows_its_special_token_only_if_those_are_kept(level, stop, skips, expected):
    fields = {"include_stop_str_in_output": True, "skip_special_tokens": skips}
    pieces, _ = stream(level, [1], level.encode("ab<|turn|>cd"), [stop], **fields)
    assert ("".join(pieces), pieces[0]) == (expected, "a")


def test_the_bytes_of_tokens_add_up_to_their_text(level, fallback):
    for tokenizer, start in [(level, ""), (fallback, " ")]:
        spelt = b"".join(
            token_bytes(tokenizer.backend, x) for x in tokenizer.encode(f"a 茶🍵 is{BAD}é\n</s>")
        )
        assert spelt.decode() == f"{start}a 茶🍵 is{BAD}é\n</s>"


def test_a_text_loses_its_first_tokens_as_under_transformers(tmp_path):
    backend = Tokenizer(tiny_tokenizers.byte_level(tmp_path)).backend
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    for length in range(2, 9):
        backend.enable_truncation(length, direction="left")
        assert Tokenizer(tmp_path).encode_end("ab<s>cde", length) == backend.encode("ab<s>cde").ids


def test_a_bad_word_is_banned_after_a_space_if_that_takes_as_many_tokens(tmp_path):
    backend = Tokenizer(tiny_tokenizers.byte_level(tmp_path)).backend
    backend.add_tokens([" a"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    for word, spellings in {"ab": ["ab", " ab"], " ab": ["ab", " ab"], "ba": ["ba"]}.items():
        assert tokenizer.encode_bad_word(word) == [*map(tokenizer.encode, spellings)]


@fuzzing.seeded(500)
@given(st.text("ab", min_size=1, max_size=14), st.integers(0, 3), st.integers(3, 5), st.integers(2, 3))
def test_a_repetition_is_an_end_of_equal_patterns(text, shortest, longest, count):
    detection = {"min_pattern_size": shortest, "max_pattern_size": longest, "min_count": count}
    expected = re.search(rf"(.{{{max(shortest, 1)},{longest}}})\1{{{count - 1}}}$", text) and len(text) >= 3
    params = SamplingParams(repetition_detection=detection, min_tokens=3)
    assert ends_in_repetition([*text.encode()], params) == bool(expected)


@fuzzing.seeded(1000)
@given(
    stops=st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=4),
    texts=st.tuples(*[st.text("ab", min_size=10, max_size=30)] * 2),
)
def test_stop_strings_that_overlap_are_found_in_texts_that_share_their_tables(stops, texts):
    shared = stop_strings.StopStrings(stops)
    for text in texts:
        search = stop_strings.StopSearch(shared)
        for end in range(1, len(text) + 1):
            matches = sorted((end - len(stop), end, stop) for stop in stops if text[:end].endswith(stop))
            assert search.feed(text[end - 1]) == matches[:1]
            held = [n for stop in stops for n in range(len(stop)) if text[:end].endswith(stop[:n])]
            assert search.settled_length == end - max(held)


class CountingText(str):
    num_read = 0

    def __getitem__(self, index):
        part = super().__getitem__(index)
        self.num_read += len(part)
        return part


def test_work_does_not_grow_with_a_stop_strings_length(level):
    stop = CountingText("a" * 1_000_000)
    text = TextStream(level, [1], SamplingParams(), *map(stop_strings.StopStrings, ([stop], [])))
    assert not any(
        text.add(token, may_stop=True) or text.release(is_final=False) for token in level.encode("a" * 2000)
    )
    assert (text.add(*level.encode("b"), may_stop=True), text.release(is_final=False)) == (
        False,
        "a" * 2000 + "b",
    )
    assert stop.num_read < 10 * 2000


@pytest.mark.parametrize("piece", ["<|turn|>", "<0xFF>", "\ufffd"])
def test_work_does_not_grow_with_a_run_of_tokens_that_give_no_text(fallback, monkeypatch, piece):
    sizes = []

    class Counting:
        def __getattr__(self, name):
            return getattr(backend, name)

        def decode(self, token_ids, **options):
            sizes.append(len(token_ids))
            return backend.decode(token_ids, **options)

    backend, run = fallback.backend, ids(fallback, piece) * 8000
    monkeypatch.setattr(fallback, "backend", Counting())  # which `DecodeStream` would not take
    assert "".join(stream(fallback, run, run)[0]) == ("" if piece == "<|turn|>" else BAD * 8000)
    assert max(sizes, default=0) <= 2
