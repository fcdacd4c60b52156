"""Streamed text and stop strings, against the whole sequence as `transformers` decodes it."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine import fuzzing, tiny_tokenizers
from tpu_spec.text import stop_strings
from tpu_spec.text.text_stream import text_streams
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


def stream(tokenizer, prompt, token_ids, stops=(), min_tokens=0):
    """Returns the released pieces, and how many tokens it took to stop, or None."""
    text, pieces, count = text_streams(tokenizer, prompt, stops)(), [], None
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
def test_random_tokens_stream_as_transformers_decodes_them(folders, kind):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folders[kind])
    tokenizer, rng, num_stopped = Tokenizer(folders[kind]), random.Random(0), 0
    for _ in range(1500):
        prompt, output = (random_units(rng, tokenizer, kind == "byte_fallback") for _ in range(2))
        known = reference.decode(prompt, skip_special_tokens=True)
        whole = reference.decode(prompt + output, skip_special_tokens=True)
        # The output's first token may complete the prompt's last character.
        expected = whole[len(known) - (not whole.startswith(known)) :]
        assert "".join(stream(tokenizer, prompt, output)[0]) == expected, (prompt, output)

        starts = [rng.randrange(len(expected) + 1) for _ in range(2)]
        stops = [expected[i : i + rng.randint(1, 4)] + rng.choice(["", "", "b"]) for i in starts]
        stops = [stop for stop in stops if stop and BAD not in stop] or ["never"]
        pieces, count = stream(tokenizer, prompt, output, stops)
        if count is None:
            assert ("".join(pieces), any(stop in expected for stop in stops)) == (expected, False)
            continue
        before, seen = ("".join(stream(tokenizer, prompt, output[:n])[0]) for n in (count - 1, count))
        assert not any(stop in before for stop in stops)
        assert "".join(pieces) == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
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
            starts = [end - len(stop) for stop in stops if text[:end].endswith(stop)]
            assert search.feed(text[end - 1]) == min(starts, default=None)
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
    pieces, count = stream(level, [1], level.encode("a" * 2000 + "b"), [stop])
    assert (pieces[-2], count) == ("a" * 2000 + "b", None)
    assert stop.num_read < 10 * 2000


@pytest.mark.parametrize("piece", ["<|turn|>", "<0xFF>", "\ufffd"])
def test_work_does_not_grow_with_a_run_of_tokens_that_give_no_text(fallback, monkeypatch, piece):
    sizes = []

    class Counting:
        def __getattr__(self, name):
            return getattr(backend, name)

        def decode(self, token_ids):
            sizes.append(len(token_ids))
            return backend.decode(token_ids)

    backend, run = fallback.backend, ids(fallback, piece) * 8000
    monkeypatch.setattr(fallback, "backend", Counting())  # which `DecodeStream` would not take
    assert "".join(stream(fallback, run, run)[0]) == ("" if piece == "<|turn|>" else BAD * 8000)
    assert max(sizes, default=0) <= 2
