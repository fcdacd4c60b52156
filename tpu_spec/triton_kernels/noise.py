"""`tpu_spec.noise` in Triton. A key is a pair of uint32 scalars."""

import triton
import triton.language as tl

from tpu_spec import noise

LANES = tl.constexpr(noise.LANES)
GROUP_SIZE = tl.constexpr(noise.GROUP_SIZE)
SPAN = tl.constexpr(noise.SPAN)
_MINIMUM_TAG = tl.constexpr(noise.MINIMUM_TAG)
_HOLDER_TAG = tl.constexpr(noise.HOLDER_TAG)
_SERIES_LIMIT = tl.constexpr(noise.SERIES_LIMIT)
_LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _random_bits(key: tl.tuple, counters: tl.tensor) -> tl.tensor:
    return _mix(_mix(counters ^ key[0]) + key[1])


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < _SERIES_LIMIT, series, -tl.log(1 - u))


@triton.jit
def group_minimum(key: tl.tuple, groups: tl.tensor) -> tl.tensor:
    return _exponential(_random_bits(key, groups.to(tl.uint32) | _MINIMUM_TAG)) * (1 / GROUP_SIZE)


@triton.jit
def gumbel(key: tl.tuple, token_ids: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """`groups` holds the lowest id of each token's group, and may broadcast."""
    place = _random_bits(key, groups.to(tl.uint32) | _HOLDER_TAG) & (SPAN - LANES)
    own = _exponential(_random_bits(key, token_ids.to(tl.uint32)))
    return -tl.log(group_minimum(key, groups) + tl.where(token_ids == groups + place.to(tl.int32), 0.0, own))
