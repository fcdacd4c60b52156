"""Tells whether the passes that serve a user's model give the logits of its plainest forward.

Rounding alone moves a bfloat16 model's logits as far as a fault moves another's, so there is no fixed
tolerance: each trial also measures what one rounding step in the KV cache does to this model. And a router
of experts may flip on a near tie, so a pass counts as wrong only if it is wrong on every text.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The relative size of a rounding step: bfloat16's, and float32's with room for long sums.
COARSE_ROUNDING, FINE_ROUNDING = 2.0**-7, 2.0**-15
# A plain pass holds every token's attention weights at once, so it takes no more than this.
LONGEST_PLAIN_PASS = 2048

_NUM_TEXTS = 6
_NUM_COLUMNS = 1024
_ALPHABET_SIZE = 32
_MARGIN = 3
_BANNED_BELOW_BEST = 1e4  # a model may ban ids with a huge negative logit


class Trial(NamedTuple):
    """One text's logits, in the columns of `compared_columns`. Every text has the same places."""

    places: list[tuple[int, int]]  # the width of the pass, and the token's position
    plain: np.ndarray  # f32[N, columns]
    served: np.ndarray  # f32[N, columns]
    # Some rows of served logits, and the same after a rounding step in every entry of the cache.
    undisturbed: np.ndarray  # f32[M, columns]
    disturbed: np.ndarray  # f32[M, columns]


def compared_columns(vocab_size: int) -> slice:
    return slice(0, vocab_size, -(-vocab_size // _NUM_COLUMNS))


def random_signs(shape: tuple[int, ...]) -> np.ndarray:  # f32, each 1 or -1
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape)


def find_disagreement(
    run_trial: Callable[[np.ndarray], Trial], *, vocab_size: int, length: int, rounding: float
) -> str | None:
    """Returns a clause that says where the passes go wrong, or None. `run_trial` takes i32[length]."""
    rng, is_suspect, fault = np.random.default_rng(0), np.True_, "its plain forward gives NaN"
    for _ in range(_NUM_TEXTS):
        trial = run_trial(_random_text(rng, vocab_size, length))
        if not np.isfinite(trial.plain.max(axis=1)).all():  # an unused token's embedding may be anything
            continue
        noise = np.quantile(np.nan_to_num(_distances(trial.disturbed, trial.undisturbed), posinf=0), 0.9)
        is_suspect = is_suspect & ~(_distances(trial.served, trial.plain) <= _MARGIN * (noise + rounding))
        if not is_suspect.any():
            return None
        row = np.flatnonzero(is_suspect)[0]
        (width, position), is_live = trial.places[row], _is_live(trial.plain)[row]
        error = np.abs(trial.served[row, is_live] - trial.plain[row, is_live]).max()
        fault = (
            f"in a pass of width {width}, the logits at position {position} differ from those of its plain"
            f" forward by {error:.2g}"
        )
    return fault


def _random_text(rng: np.random.Generator, vocab_size: int, length: int) -> np.ndarray:  # i32[length]
    """Each stretch favours one token. In an even mix, attention to the wrong stretch would average out."""
    alphabet = rng.integers(vocab_size, size=_ALPHABET_SIZE, dtype=np.int32)
    favoured = np.repeat(rng.choice(alphabet, 17), -(-length // 17))[:length]
    return np.where(rng.random(length) < 0.5, favoured, rng.choice(alphabet, length))


def _is_live(logits: np.ndarray) -> np.ndarray:  # f32[N, columns] -> bool[N, columns]
    return ~(logits < logits.max(axis=1, keepdims=True) - _BANNED_BELOW_BEST)


def _distances(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:  # f32[N, columns] each -> [N]
    """Returns each row's error as a share of its spread. A shift of the whole row is no error."""
    is_live, expected = _is_live(expected), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error, spread = (np.std(x, axis=1, where=is_live) for x in (logits - expected, expected))
        return error / np.maximum(spread, np.finfo(np.float32).tiny)
