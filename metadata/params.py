"""One request's sampling parameters, checked and put in one canonical form.

A field of `SamplingParams` is a parameter's only declaration. Its column, its command-line flag, its field in
a job's line and its field in vLLM all follow from `PARAMETERS`.
"""

import dataclasses
import functools
import itertools
import math
import numbers
import reprlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, get_args

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_TINY = float(np.finfo(np.float32).tiny)
MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 4096  # characters
MAX_LOGPROB_TOKEN_IDS = 128
MAX_PATTERN_SIZE = 4096
MAX_ALLOWED_IDS = 1 << 23  # the largest vocabulary
# For the other lists of ids. `Capacities` sets a batch's own, lower limits.
MAX_LISTED_IDS = 1 << 18


def parse_integer(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    """Returns `value` as an int in [low, high]. JSON writers turn 50 into 50.0, so that counts."""
    value = _unwrap(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {bounds}, not {reprlib.repr(value)}.")
    return int(value)


def parse_token_ids(name: str, value: Any, vocab_size: int) -> np.ndarray:  # i32[N]
    """Returns a list of token ids as an array. Prompts are long, so the usual case has no Python loop."""
    items = parse_list(name, value)
    if not set(map(type, items)) <= {int}:
        items = [parse_integer(f"each id in {name}", item) for item in items]
    if items and not 0 <= min(items) <= max(items) < vocab_size:
        outside = next(item for item in items if not 0 <= item < vocab_size)
        raise ValueError(f"{name} holds the id {outside}, outside the vocabulary of {vocab_size}.")
    return np.array(items, np.int32)


def _unwrap(value: Any) -> Any:
    """Turns NumPy, JAX and torch scalars and arrays into Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def parse_list(name: str, value: Any, limit: int = sys.maxsize - 1) -> list[Any]:
    """Reads no more than it takes to see that a list is past its limit."""
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 and not isinstance(value, str):
        _check_length(name, len(value), limit)
    value = _unwrap(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list, not {reprlib.repr(value)}.")
    items = list(itertools.islice(value, limit + 1))
    _check_length(name, len(items), limit)
    return items


def _check_length(name: str, length: int, limit: int, unit: str = "entries") -> None:
    if length > limit:
        raise ValueError(f"{name} may have at most {limit:,} {unit}.")


def _number(rule: str, holds: Callable[[Any], bool]) -> Callable[[str, Any], float]:
    def parse(name: str, value: Any) -> float:
        value = _unwrap(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not holds(value):
            raise ValueError(f"{name} must be a number {rule}, not {reprlib.repr(value)}.")
        return float(value)

    return parse


def _integer(low: float = 0, high: float = math.inf) -> Callable[[str, Any], int]:
    return lambda name, value: parse_integer(name, value, low, high)


def _ids(name: str, value: Any, limit: int = MAX_LISTED_IDS) -> tuple[int, ...]:
    items = parse_list(name, value, limit)
    if set(map(type, items)) <= {int} and min(items, default=0) >= 0:  # the usual case has no Python loop
        return tuple(items)
    return tuple(parse_integer(f"each id in {name}", item) for item in items)


def parse_non_empty_ids(name: str, value: Any, limit: int = MAX_LISTED_IDS) -> tuple[int, ...]:
    if not (ids := _ids(name, value, limit)):
        raise ValueError(f"{name} must hold at least one token id.")
    return ids


def _bad_words(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    words, num_ids = [], 0
    for index, word in enumerate(parse_list(name, value, MAX_LISTED_IDS)):
        words.append(parse_non_empty_ids(f"{name}[{index}]", word))
        num_ids += len(words[-1])
        _check_length(name, num_ids, MAX_LISTED_IDS, "ids in all")
    return tuple(words)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not {reprlib.repr(value)}.")
    _check_length(name, len(value), MAX_LISTED_IDS)
    parse_bias = _number("that fits float32, or -inf", lambda x: abs(x) <= FLOAT32_MAX or x == -math.inf)
    biases: dict[int, float] = {}
    for key, bias in value.items():
        is_numeral = isinstance(key, str) and key.strip().isdecimal()
        token = parse_integer(f"each key of {name}", int(key) if is_numeral else key)
        if token in biases:
            raise ValueError(f"{name} names the id {token} twice.")
        biases[token] = parse_bias(f"{name}[{token}]", bias)
    return biases


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else parse_list(name, value, MAX_STOP_STRINGS)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} must be a non-empty string or a list of them, not {reprlib.repr(value)}.")
    longest = max(map(len, strings), default=0)
    _check_length(f"each string in {name}", longest, MAX_STOP_LENGTH, "characters")
    return tuple(map(str, strings))


def _truncation(name: str, value: Any) -> int:
    if (length := parse_integer(name, value, low=-1)) == 0:
        raise ValueError(f"{name} must be at least 1, or -1 for as many tokens as fit.")
    return length


def _repetition_detection(name: str, value: Any) -> dict[str, int] | None:
    keys = ("max_pattern_size", "min_pattern_size", "min_count")
    given = vars(value) if dataclasses.is_dataclass(value) else value  # as vLLM's class is
    if not isinstance(given, Mapping) or not given.keys() <= set(keys):
        raise ValueError(f"{name} must map some of {', '.join(keys)} to integers, not {reprlib.repr(value)}.")

    def read(key: str, low: int, high: float) -> int:
        return parse_integer(f"{name}.{key}", given.get(key, 0), low, high)

    longest = read("max_pattern_size", 0, MAX_PATTERN_SIZE)
    sizes = longest, read("min_pattern_size", 0, longest), read("min_count", 2 if longest else 0, math.inf)
    return dict(zip(keys, sizes, strict=True)) if longest else None


def _none_for(off: Any, parse: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if (parsed := parse(name, value)) == off else parsed


def _flag(name: str, value: Any) -> bool:
    if not isinstance(_unwrap(value), int) or value not in (0, 1):
        raise ValueError(f"{name} must be true or false, not {reprlib.repr(value)}.")
    return bool(value)


class Parameter(NamedTuple):
    """What the rest of the package knows of a field of `SamplingParams`."""

    name: str
    default: Any
    value_type: Any  # its annotation, or the first member of a union
    parse: Callable[[str, Any], Any]  # checks a value that is not None, and returns its canonical form
    help: str  # for its command-line flag
    has_column: bool = False  # a plain number, which `layout.Settings` holds under its name, with -1 for None
    reads_output: bool = False  # its effect depends on the tokens that the request has generated
    needs_engine: bool = False  # it needs text or the model, so no back end knows it


def _parameter(
    default: Any, parse: Callable[[str, Any], Any], help: str, hash: bool = True, **traits: bool
) -> Any:
    return dataclasses.field(default=default, hash=hash, metadata={"parse": parse, "help": help, **traits})


def _penalty(default: float, parse: Callable[[str, Any], float], help: str) -> Any:
    return _parameter(default, parse, help, has_column=True, reads_output=True)


def _for_engine(default: Any, parse: Callable[[str, Any], Any], help: str, hash: bool = True) -> Any:
    return _parameter(default, parse, help, hash, needs_engine=True)


_budget = _none_for(-1, _integer(low=-1))
_logprob_ids = _none_for((), functools.partial(_ids, limit=MAX_LOGPROB_TOKEN_IDS))
_allowed_ids = functools.partial(parse_non_empty_ids, limit=MAX_ALLOWED_IDS)
_temperature = _number("that is finite and at least 0", lambda x: 0 <= x <= sys.float_info.max)
_mass = _number("above 0 and at most 1", lambda x: 0 < x <= 1)
_fraction = _number("from 0 to 1", lambda x: 0 <= x <= 1)
_factor = _number("above 0 that fits float32", lambda x: FLOAT32_TINY <= x <= FLOAT32_MAX)
_within_two = _number("from -2 to 2", lambda x: -2 <= x <= 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request picks its tokens. docs/sampling.md defines each field.

    Values are taken as people write them: `None` means the default, NumPy scalars and arrays count as
    numbers and lists, and `logit_bias` may have the string keys of a JSON object. The fields that need text
    or the model are for `Engine` alone: see docs/engine.md.

    `logprob_token_ids` also sets `logprobs` to its length. `trace_decode_token_ids` sets `ignore_eos`, and
    cuts `max_tokens` to its length.

    Raises:
        ValueError: for a value that cannot be honoured, or a list past its limit. It names the field.
    """

    temperature: float = _parameter(
        1.0, _temperature, "0 is greedy (default: the model's, or 1)", has_column=True
    )
    top_k: int = _parameter(0, _integer(low=-1), "keep the N best tokens", has_column=True)
    top_p: float = _parameter(1.0, _mass, "keep the best tokens up to this mass", has_column=True)
    min_p: float = _parameter(
        0.0, _fraction, "keep tokens at least X times as likely as the best", has_column=True
    )
    seed: int | None = _parameter(
        None,
        _integer(-(2**63), 2**64 - 1),
        "makes the output repeatable; a job's lines each get their own from it",
    )
    repetition_penalty: float = _penalty(1.0, _factor, "for tokens in prompt or output (1 is off)")
    frequency_penalty: float = _penalty(0.0, _within_two, "subtracted per use in the output")
    presence_penalty: float = _penalty(0.0, _within_two, "subtracted once for a token in the output")
    logit_bias: Mapping[int, float] | None = _parameter(
        None, _logit_bias, "as in '{\"504\": -5}'", hash=False
    )
    allowed_token_ids: Sequence[int] | None = _parameter(None, _allowed_ids, "as in 1,2,3")
    bad_words_token_ids: Sequence[Sequence[int]] | None = _parameter(
        None, _bad_words, "as in '[[5], [6, 7]]'", reads_output=True
    )
    min_tokens: int = _parameter(0, _integer(), "tokens before the output may stop", reads_output=True)
    max_tokens: int | None = _parameter(
        None, _integer(low=1), "default: the model's, or until --max-model-len"
    )
    stop_token_ids: Sequence[int] | None = _parameter(None, _ids, "as in 1,2,3")
    stop: str | Sequence[str] | None = _for_engine(None, _stop_strings, "a stop string; may be repeated")
    ignore_eos: bool = _parameter(False, _flag, "go on past the model's end token")
    logprobs: int | None = _parameter(None, _integer(), "with --json: each token's logprob and the N best")
    n: int = _for_engine(1, _integer(1, MAX_SAMPLES), "with --json: samples for each prompt (default 1)")
    prompt_logprobs: int | None = _for_engine(
        None, _integer(), "with --json: --logprobs for the prompt's tokens"
    )
    logprob_token_ids: Sequence[int] | None = _parameter(
        None, _logprob_ids, "with --json: the logprobs of these ids in place of the best, as in 1,2,3"
    )
    thinking_token_budget: int | None = _parameter(
        None, _budget, "close a thinking block after N tokens", has_column=True, reads_output=True
    )
    trace_decode_token_ids: Sequence[int] | None = _parameter(
        None, parse_non_empty_ids, "write exactly these ids, as in 1,2,3", reads_output=True
    )
    skip_special_tokens: bool = _for_engine(
        True, _flag, "leave special tokens out of the text (on by default)"
    )
    include_stop_str_in_output: bool = _for_engine(
        False, _flag, "keep the stop string or stop token in the text"
    )
    bad_words: str | Sequence[str] | None = _for_engine(
        None, _none_for((), _stop_strings), "a text never to write; may be repeated"
    )
    truncate_prompt_tokens: int | None = _for_engine(
        None, _truncation, "keep the prompt's last N tokens; -1 keeps what fits"
    )
    repetition_detection: Mapping[str, int] | None = _for_engine(
        None, _repetition_detection, 'as in \'{"max_pattern_size": 8, "min_count": 4}\'', hash=False
    )

    def __post_init__(self) -> None:
        for name, parameter in PARAMETERS.items():
            if (value := getattr(self, name)) is not parameter.default:
                parsed = parameter.default if value is None else parameter.parse(name, value)
                object.__setattr__(self, name, parsed)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} must not exceed max_tokens={self.max_tokens}.")
        if ids := self.logprob_token_ids:
            if self.logprobs not in (None, len(ids)):
                raise ValueError(
                    f"logprobs={self.logprobs} must be the number of logprob_token_ids, or None."
                )
            object.__setattr__(self, "logprobs", len(ids))
        if trace := self.trace_decode_token_ids:
            if others := in_use(self, _NOT_WITH_A_TRACE):
                raise ValueError(
                    f"trace_decode_token_ids sets every token, so it cannot go with {others[0]}."
                )
            object.__setattr__(self, "max_tokens", min(self.max_tokens or len(trace), len(trace)))
            object.__setattr__(self, "ignore_eos", True)


def _declaration(field: dataclasses.Field[Any]) -> Parameter:
    value_type = get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type
    return Parameter(field.name, field.default, value_type, **field.metadata)


PARAMETERS = {field.name: _declaration(field) for field in dataclasses.fields(SamplingParams)}
ENGINE_PARAMETERS = tuple(name for name, parameter in PARAMETERS.items() if parameter.needs_engine)
_OUTPUT_READERS = [name for name, parameter in PARAMETERS.items() if parameter.reads_output]
_NOT_WITH_A_TRACE = (
    "n", "prompt_logprobs", "min_tokens", "stop", "stop_token_ids", "bad_words", "thinking_token_budget",
    "repetition_detection",
)  # fmt: skip


def in_use(params: SamplingParams, names: Iterable[str]) -> list[str]:
    """Returns those of the named parameters that are neither at their default nor empty."""
    return [name for name in names if getattr(params, name) not in (PARAMETERS[name].default, (), [])]


def has_penalties(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


def output_readers(params: SamplingParams) -> set[str]:
    """Names the parameters in use that depend on the request's output. It takes vLLM's class too."""
    return set(in_use(params, _OUTPUT_READERS))
