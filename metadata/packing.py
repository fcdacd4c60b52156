"""Writes requests into the host's copy of the arrays, and refuses those that do not fit."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_spec.metadata import layout
from tpu_spec.metadata.layout import FIRST_STOP_COLUMN, NO_LIMIT, Capacities
from tpu_spec.metadata.params import (
    FLOAT32_MAX,
    FLOAT32_TINY,
    SamplingParams,
    has_penalties,
    parse_integer,
    parse_token_ids,
)
from tpu_spec.metadata.thinking import Progress, ThinkingTags

DEFAULT_SAMPLING_PARAMS = {"temperature": -1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}


def _plain_columns(params: SamplingParams) -> dict[str, float]:
    columns = {}
    for name in (*layout.FLOAT_PARAMETERS, *layout.INTEGER_PARAMETERS):
        value = getattr(params, name)
        columns[name] = -1 if value is None else min(value, NO_LIMIT) if type(value) is int else value
    return columns


_DEFAULT_COLUMNS = _plain_columns(SamplingParams())


class HostBatch:
    """A batch of padding rows, to be filled one request at a time.

    Attributes:
        packed: the settings and stop tokens, i32[B, columns].
        tables: the fields of `layout.Tables` that some request uses.
    """

    def __init__(self, num_rows: int, vocab_size: int | None, capacities: Capacities) -> None:
        if vocab_size is not None:
            vocab_size = parse_integer("vocab_size", vocab_size, low=1, high=layout.MAX_VOCAB_SIZE)
        self.vocab_size = vocab_size
        self.capacities = capacities
        self._id_limit = vocab_size or layout.ASSUMED_VOCAB_SIZE
        self.shapes = layout.table_shapes(num_rows, self._id_limit, capacities)
        self.tables: dict[str, np.ndarray] = {}
        num_stops = min(capacities.max_stop_token_ids, self._id_limit)
        self.packed = np.zeros((num_rows, FIRST_STOP_COLUMN + num_stops), np.int32)
        self.packed[:, FIRST_STOP_COLUMN:] = -1
        self.write(
            slice(None),
            **_DEFAULT_COLUMNS | DEFAULT_SAMPLING_PARAMS,
            num_logprobs=-1,
            max_tokens_left=NO_LIMIT,
            num_thinking_tokens=-1,
        )

    def all_tables(self) -> layout.Tables:
        """Returns `tables`, with zeros for those that no request uses."""
        zeros = {name: np.zeros(x.shape, x.dtype) for name, x in self.shapes.items()}
        return layout.Tables._make((zeros | self.tables)[name] for name in layout.Tables._fields)

    def write(self, rows: int | slice, **settings: Any) -> None:
        floats = self.packed.view(np.float32)
        for name, value in settings.items():
            column = layout.COLUMN[name]
            (floats if column < layout.NUM_FLOAT_COLUMNS else self.packed)[rows, column] = value

    def add(
        self,
        row: int,
        params: SamplingParams,
        *,
        eos_token_ids: Sequence[int] = (),
        prompt_token_ids: Sequence[int] | None = None,
        output_token_ids: Sequence[int] = (),
        thinking_tags: ThinkingTags | None = None,
    ) -> None:
        """Fills a row. An unseeded request gets its seed here."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        if prompt_token_ids is None:
            if params.repetition_penalty != 1:
                raise ValueError(
                    f"repetition_penalty={params.repetition_penalty} needs prompt_token_ids, as the prompt's"
                    " tokens are penalised too. An empty list penalises only the output."
                )
            if params.thinking_token_budget is not None:
                raise ValueError(
                    "thinking_token_budget needs prompt_token_ids, as the prompt may open the thinking block."
                )
            prompt_token_ids = ()
        outputs = parse_token_ids("output_token_ids", output_token_ids, self._id_limit)
        logprobs_field = "logprob_token_ids" if params.logprob_token_ids else "logprobs"
        self._check_capacity(logprobs_field, params.logprobs or 0, "max_logprobs")
        seed = secrets.randbits(64) if params.seed is None else params.seed
        # A greedy row holds no seed, so that greedy batches are equal and share their device arrays.
        seed_low, seed_high = np.array([seed % 2**64 if params.temperature else 0], "<u8").view("<i4")
        positive = {name: _normal_float32(getattr(params, name)) for name in ("temperature", "top_p")}
        self.write(
            row,
            **_plain_columns(params) | positive,
            seed_low=seed_low,
            seed_high=seed_high,
            is_request=1,
            num_logprobs=-1 if params.logprobs is None else params.logprobs,
            position=len(prompt_token_ids) + len(outputs),
        )
        self._add_stop_tokens(row, params.stop_token_ids or (), () if params.ignore_eos else eos_token_ids)
        if has_penalties(params):
            prompt = parse_token_ids("prompt_token_ids", prompt_token_ids, self._id_limit)
            if params.repetition_penalty != 1:
                self._fill("in_prompt", row, self._bitmask(prompt))
            self.write(row, has_penalties=1)
        if params.logprob_token_ids:
            ids = parse_token_ids("logprob_token_ids", params.logprob_token_ids, self._id_limit)
            self._fill("logprob_token_ids", row, ids)
            self.write(row, has_logprob_token_ids=1)
        if params.trace_decode_token_ids:
            self._add_trace(row, params.trace_decode_token_ids[: params.max_tokens])
        forceable = params.trace_decode_token_ids
        if thinking_tags is not None:
            self._add_thinking(row, thinking_tags, prompt_token_ids, outputs)
            forceable = forceable or thinking_tags.forced_end
        elif params.thinking_token_budget is not None:
            raise ValueError("thinking_token_budget needs thinking_tags, which open and close the block.")
        bad_words = [*(params.bad_words_token_ids or ())]
        if params.logit_bias:
            bad_words += self._add_biases(row, params.logit_bias, forceable or ())
        if params.allowed_token_ids:
            allowed = parse_token_ids("allowed_token_ids", params.allowed_token_ids, self._id_limit)
            self._fill("disallowed", row, ~self._bitmask(allowed))
            self.write(row, has_allowed_ids=1)
        if bad_words:
            self._add_bad_words(row, bad_words)
        self._add_outputs(row, params, outputs)

    def _add_outputs(self, row: int, params: SamplingParams, outputs: np.ndarray) -> None:  # i32[N]
        """Gives a row that has no history yet the tokens that its request has generated."""
        max_tokens_left = NO_LIMIT if params.max_tokens is None else params.max_tokens - len(outputs)
        self.write(
            row,
            min_tokens_left=min(max(params.min_tokens - len(outputs), 0), NO_LIMIT),
            max_tokens_left=min(max(max_tokens_left, 0), NO_LIMIT),
        )
        if has_penalties(params):
            ids, counts = np.unique(outputs, return_counts=True)
            self._check_capacity("output_token_ids", len(ids), "max_distinct_output_tokens")
            self._fill("output_ids", row, ids)
            self._fill("output_counts", row, counts)
            self.write(row, num_distinct_outputs=len(ids))
        if self.packed[row, layout.COLUMN["num_bad_word_tokens"]]:
            self._fill("recent_outputs", row, outputs[::-1][: self.capacities.max_bad_word_length] + 1)

    def _add_biases(self, row: int, biases: Mapping[int, float], forceable: Sequence[int]) -> list[list[int]]:
        """A forced token overrides masks and no bias. So a bias that bans one is returned as a bad word."""
        self._check_capacity("logit_bias", len(biases), "max_logit_bias")
        banned = {token for token in forceable if biases.get(token) == -np.inf}
        kept = {token: bias for token, bias in biases.items() if token not in banned}
        self._fill("bias_ids", row, parse_token_ids("logit_bias", [*kept], self._id_limit))
        self._fill("bias_values", row, np.array([*kept.values()], np.float32))
        self.write(row, num_biases=len(kept))
        return [[token] for token in banned]

    def _add_trace(self, row: int, trace: Sequence[int]) -> None:
        self._check_capacity("trace_decode_token_ids", len(trace), "max_trace_tokens")
        self._fill("trace", row, parse_token_ids("trace_decode_token_ids", trace, self._id_limit)[::-1])
        self.write(row, has_trace=1)

    def _add_thinking(self, row: int, tags: ThinkingTags, prompt: Sequence[int], outputs: np.ndarray) -> None:
        if not isinstance(tags, ThinkingTags):
            raise ValueError(f"thinking_tags must be a ThinkingTags, not {tags!r}.")
        table = np.zeros((3, layout.MAX_TAG_LENGTH), np.int32)
        for entries, (name, tag) in zip(table, vars(tags).items(), strict=True):
            entries[: len(tag)] = parse_token_ids(f"thinking_tags.{name}", tag, self._id_limit) + 1
        self._fill("thinking_tags", row, table.ravel())
        tokens = np.concatenate([parse_token_ids("prompt_token_ids", prompt, self._id_limit), outputs])
        self.write(row, has_thinking_tags=1, **Progress.after(tokens, tags)._asdict())

    def _add_stop_tokens(self, row: int, stop_token_ids: Sequence[int], eos_token_ids: Sequence[int]) -> None:
        stops = {*parse_token_ids("stop_token_ids", stop_token_ids, self._id_limit).tolist()}
        stops.update(parse_token_ids("eos_token_ids", eos_token_ids, self._id_limit).tolist())
        self._check_capacity("stop_token_ids, with eos_token_ids,", len(stops), "max_stop_token_ids")
        self.packed[row, FIRST_STOP_COLUMN : FIRST_STOP_COLUMN + len(stops)] = sorted(stops)

    def _add_bad_words(self, row: int, words: Sequence[Sequence[int]]) -> None:
        name = "bad_words_token_ids"
        self._check_capacity(name, sum(map(len, words)), "max_bad_words_tokens")
        self._check_capacity(f"a word in {name}", max(map(len, words)), "max_bad_word_length")
        tokens = parse_token_ids(name, [token for word in words for token in word], self._id_limit)
        places = np.array([place for word in words for place in range(len(word), 0, -1)], np.int32)
        self._fill("bad_words", row, tokens | places << layout.WORD_PLACE_SHIFT)
        self.write(row, num_bad_word_tokens=len(tokens))

    def _check_capacity(self, what: str, size: int, capacity: str) -> None:
        if size > (limit := getattr(self.capacities, capacity)):
            raise ValueError(f"{what} needs room for {size}, but Capacities.{capacity} is {limit}.")

    def _fill(self, name: str, row: int, values: np.ndarray) -> None:
        if not len(values):
            return
        if name not in self.tables:
            self.tables[name] = np.zeros(self.shapes[name].shape, self.shapes[name].dtype)
        self.tables[name][row, : len(values)] = values

    def _bitmask(self, ids: np.ndarray) -> np.ndarray:  # i32[V / 32]
        bits = np.zeros(32 * layout.bitmask_words(self._id_limit), bool)
        bits[ids] = True
        return np.packbits(bits, bitorder="little").view("<i4")


@contextlib.contextmanager
def naming_request(row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Request {row}: {error}") from None


def _normal_float32(value: float) -> float:
    """Keeps a positive value positive and finite on the device, which flushes subnormal floats to 0."""
    return min(max(value, FLOAT32_TINY), FLOAT32_MAX) if value > 0 else value
