"""The definition of a draw, in float64 NumPy. It sorts, and is not meant for serving."""

import functools

import jax
import numpy as np

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams, Status


@functools.partial(jax.jit, static_argnames="vocab_size")
def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:  # [R, >=V] -> i32[R]
    def on_host(logits: jax.Array, params: DrawParams) -> np.ndarray:
        rows = np.asarray(logits)[:, :vocab_size]
        per_row = zip(rows, *map(np.asarray, params), strict=True)
        return np.array([draw_row(row.astype(np.float64), *fields) for row, *fields in per_row], np.int32)

    return jax.pure_callback(on_host, jax.ShapeDtypeStruct(logits.shape[:1], np.int32), logits, params)


def gumbel(key: tuple[np.ndarray, np.ndarray], token_ids: np.ndarray) -> np.ndarray:  # u32 -> f64
    groups = noise.group_of(token_ids)
    minimum = _exponential(noise.minimum_bits(key, groups)) / noise.GROUP_SIZE
    own = _exponential(noise.random_bits(key, token_ids))
    return -np.log(minimum + np.where(token_ids == noise.holder_of(key, groups), 0.0, own))


def _exponential(bits: np.ndarray) -> np.ndarray:
    return -np.log1p(-np.minimum((bits + 0.5) / 2**32, noise.LARGEST_UNIFORM))


def draw_row(
    logits: np.ndarray,  # f64[V]
    scale: float,
    min_score: float,
    top_p: float,
    top_k: int,
    key_left: np.ndarray,
    key_right: np.ndarray,
) -> int:
    best = logits.max()
    if np.isnan(best):
        return -Status.NAN_LOGITS
    if best == -np.inf:
        return -Status.NO_TOKEN_LEFT
    if scale == 0 or best == np.inf:
        return int(logits.argmax())

    ranked = np.argsort(-logits, kind="stable")
    scores = (logits[ranked] - best) * scale
    num_kept = int(np.count_nonzero((scores > -np.inf) & (scores >= min_score)))
    if top_k:
        num_kept = min(num_kept, top_k)
    if top_p < 1:
        running_mass = np.cumsum(np.exp(scores[:num_kept]))
        num_kept = 1 + int(np.count_nonzero(running_mass[:-1] < top_p * running_mass[-1]))
    kept = ranked[:num_kept]
    return int(kept[np.argmax(scores[:num_kept] + gumbel((key_left, key_right), kept.astype(np.uint32)))])
