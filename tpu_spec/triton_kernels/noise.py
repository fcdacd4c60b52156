"""`tpu_spec.core.noise` in Triton. A key is a pair of uint32 scalars."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tpu_spec.core import noise

LANES = tl.constexpr(noise.LANES)
GROUP_SIZE = tl.constexpr(noise.GROUP_SIZE)
SPAN = tl.constexpr(noise.SPAN)
_MINIMUM_TAG = tl.constexpr(noise.MINIMUM_TAG)
_HOLDER_TAG = tl.constexpr(noise.HOLDER_TAG)
_GOLDEN = tl.constexpr(noise.GOLDEN)
_PRIVATE_LOW = tl.constexpr(noise.PRIVATE_LOW)
_PRIVATE_HIGH = tl.constexpr(noise.PRIVATE_HIGH)
_SERIES_LIMIT = tl.constexpr(noise.SERIES_LIMIT)
_LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fast_log(values: tl.tensor) -> tl.tensor:
    """The chip's own logarithm, which is good to 2^-21 near 1 and to three units in the last place beyond."""
    return tl.log(values) if IS_INTERPRETED else libdevice.fast_logf(values)


@triton.jit
def mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _scramble(left: tl.tensor, right: tl.tensor) -> tl.tuple:
    for round_number in tl.static_range(1, 5):
        left, right = right, left ^ mix(right + tl.full([], _GOLDEN, tl.uint32) * round_number)
    return left, right


@triton.jit
def row_key(seed: tl.tuple, stream: tl.tensor, position: tl.tensor) -> tl.tuple:
    left, right = _scramble(seed[0].to(tl.uint32), seed[1].to(tl.uint32))
    return _scramble(left ^ position.to(tl.uint32), right ^ stream.to(tl.uint32))


@triton.jit
def private_key(seed: tl.tuple, stream: tl.tensor, position: tl.tensor) -> tl.tuple:
    return row_key(
        (seed[0].to(tl.uint32) ^ _PRIVATE_LOW, seed[1].to(tl.uint32) ^ _PRIVATE_HIGH), stream, position
    )


@triton.jit
def _random_bits(key: tl.tuple, counters: tl.tensor) -> tl.tensor:
    return mix(mix(counters ^ key[0]) + key[1])


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)


@triton.jit
def row_uniform(key: tl.tuple) -> tl.tensor:
    return _uniform(_random_bits(key, tl.full([], _MINIMUM_TAG | _HOLDER_TAG, tl.uint32)))


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    u = _uniform(bits)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < _SERIES_LIMIT, series, -fast_log(1 - u))


@triton.jit
def group_of(token_ids: tl.tensor) -> tl.tensor:
    return token_ids - (token_ids & (SPAN - LANES))


@triton.jit
def group_minimum(key: tl.tuple, groups: tl.tensor) -> tl.tensor:
    return _exponential(_random_bits(key, groups.to(tl.uint32) | _MINIMUM_TAG)) * (1 / GROUP_SIZE)


@triton.jit
def gumbel(key: tl.tuple, token_ids: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """`groups` holds the lowest id of each token's group, and may broadcast."""
    place = _random_bits(key, groups.to(tl.uint32) | _HOLDER_TAG) & (SPAN - LANES)
    own = _exponential(_random_bits(key, token_ids.to(tl.uint32)))
    return -fast_log(
        group_minimum(key, groups) + tl.where(token_ids == groups + place.to(tl.int32), 0.0, own)
    )
