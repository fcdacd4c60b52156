"""The arrays that hold a batch of requests. Their shapes follow from the capacities alone."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.metadata.params import PARAMETERS, parse_integer

NO_LIMIT = int(np.iinfo(np.int32).max)
# A bad word's entry keeps its token id below this bit, and its place in the word above it.
WORD_PLACE_SHIFT = 23
MAX_VOCAB_SIZE = 1 << WORD_PLACE_SHIFT
# Bitmasks are this wide when the vocabulary's size is not known.
ASSUMED_VOCAB_SIZE = 1 << 18
MAX_TAG_LENGTH = 32  # a word has a bit for each token of a thinking tag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacities:
    """How much one request may bring. A request past one of these is refused by name.

    Prompts, outputs and `allowed_token_ids` are kept as sets or counts, so their length takes no room.
    """

    max_logit_bias: int = 512
    max_logprobs: int = 32  # also for `logprob_token_ids`
    max_stop_token_ids: int = 64
    max_bad_words_tokens: int = 1024  # summed over a request's bad words
    max_bad_word_length: int = 32
    max_distinct_output_tokens: int = 4096  # binds only a request with a penalty
    max_trace_tokens: int = 1024
    max_sampling_mask: int = 1024  # binds only a call with `return_sampling_mask`

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            high = 255 if name == "max_bad_word_length" else MAX_VOCAB_SIZE
            object.__setattr__(self, name, parse_integer(name, size, low=1, high=high))


@functools.cache
def capacities_of(sizes: tuple[int, ...]) -> Capacities:
    """Takes the sizes in the order of the fields."""
    return Capacities(**dict(zip(vars(Capacities()), sizes, strict=True)))


# The parameters that are plain numbers. A temperature of 0 or less is greedy.
FLOAT_PARAMETERS, INTEGER_PARAMETERS = (
    [name for name, parameter in PARAMETERS.items() if parameter.has_column and parameter.value_type is kind]
    for kind in (float, int)
)
# The integers that are worked out from a request and its history.
_DERIVED_COLUMNS = (
    "seed_low",
    "seed_high",
    "is_request",  # 0 for padding
    "num_logprobs",  # -1 for none
    "num_biases",
    "has_allowed_ids",
    "num_bad_word_tokens",
    "has_penalties",
    "min_tokens_left",
    "max_tokens_left",  # NO_LIMIT without `max_tokens`
    "num_distinct_outputs",  # past the capacity once the history has overflowed
    "position",  # the next token's index in its sequence: the length of the prompt and the output
    "has_logprob_token_ids",  # there are `num_logprobs` of them
    "has_trace",
    "has_thinking_tags",
    "num_thinking_tokens",  # since the start tag, or -1 outside a thinking block
    "start_matches",  # see `thinking.py` for these three
    "end_matches",
    "forced_end_matches",
)
COLUMN = {name: i for i, name in enumerate((*FLOAT_PARAMETERS, *INTEGER_PARAMETERS, *_DERIVED_COLUMNS))}
NUM_FLOAT_COLUMNS = len(FLOAT_PARAMETERS)
# The stop token ids, padded with -1, fill the table from this column on.
FIRST_STOP_COLUMN = len(COLUMN)
_Columns: Any = cast(Any, collections.namedtuple("_Columns", COLUMN))


class Settings(_Columns):
    """Each request's scalars, f32[B] or i32[B]. They travel as the columns of one int32 table."""

    __slots__ = ()


class Tables(NamedTuple):
    """Each request's lists. A row of zeros is empty, so batches that use none share one set of arrays."""

    disallowed: jax.Array  # i32[B, V / 32]: a bit for each id outside `allowed_token_ids`
    in_prompt: jax.Array  # i32[B, V / 32]: a bit for each id in the prompt
    bias_ids: jax.Array  # i32[B, max_logit_bias]
    bias_values: jax.Array  # f32[B, max_logit_bias]
    # The words end to end. An entry's place counts from its word's end: 1 is the last token.
    bad_words: jax.Array  # i32[B, max_bad_words_tokens]
    output_ids: jax.Array  # i32[B, max_distinct_output_tokens]
    output_counts: jax.Array  # i32[B, max_distinct_output_tokens]
    recent_outputs: jax.Array  # i32[B, max_bad_word_length]: id + 1, newest first
    logprob_token_ids: jax.Array  # i32[B, max_logprobs]
    trace: jax.Array  # i32[B, max_trace_tokens]: last token first, so the next is at `max_tokens_left` - 1
    thinking_tags: jax.Array  # i32[B, 3 * MAX_TAG_LENGTH]: id + 1 of the start, end and forced end tags


@functools.lru_cache(maxsize=256)
def table_shapes(num_rows: int, vocab_size: int, capacities: Capacities) -> Mapping[str, Any]:
    """Returns the `jax.ShapeDtypeStruct` of each field of `Tables`."""
    biases = min(capacities.max_logit_bias, vocab_size)
    outputs = min(capacities.max_distinct_output_tokens, vocab_size)
    words = bitmask_words(vocab_size)
    if words > 128:  # whole TPU tiles, or a large batch is stored transposed and copied to be read
        words += -words % 128
    widths = {
        "disallowed": words,
        "in_prompt": words,
        "bias_ids": biases,
        "bias_values": biases,
        "bad_words": capacities.max_bad_words_tokens,
        "output_ids": outputs,
        "output_counts": outputs,
        "recent_outputs": capacities.max_bad_word_length,
        "logprob_token_ids": capacities.max_logprobs,
        "trace": capacities.max_trace_tokens,
        "thinking_tags": 3 * MAX_TAG_LENGTH,
    }
    return {
        name: jax.ShapeDtypeStruct((num_rows, width), np.float32 if name == "bias_values" else np.int32)
        for name, width in widths.items()
    }


def bitmask_words(vocab_size: int) -> int:
    """Returns how many int32 words hold one bit per token."""
    return -(-vocab_size // 32)


def unpack_settings(packed: jax.Array) -> Settings:  # i32[B, columns]
    floats = lax.bitcast_convert_type(packed, jnp.float32)
    sources = (floats if index < NUM_FLOAT_COLUMNS else packed for index in COLUMN.values())
    return Settings._make(lax.index_in_dim(x, i, axis=1, keepdims=False) for i, x in enumerate(sources))


def with_settings(packed: jax.Array, **columns: jax.Array) -> jax.Array:  # i32[B, columns]
    """Returns the table with the named columns replaced."""
    column_ids = lax.broadcasted_iota(jnp.int32, packed.shape, 1)
    for name, values in columns.items():
        bits = lax.bitcast_convert_type(values, jnp.int32)
        packed = jnp.where(column_ids == COLUMN[name], bits[:, None], packed)
    return packed
