"""A head's embedding and LM head: its own or its target's, over all token ids or over a part of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.models import parallel
from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.linear import Linear
from tpu_spec.models.target_copies import TargetCopy, copy_rows
from tpu_spec.models.weights import LlamaWeights, WeightReader


class HeadTarget(NamedTuple):
    """What a head needs to know of its target, or may share with it."""

    embedding: jax.Array  # [>=V, Ht]
    lm_head: Linear | None  # None when it is the embedding
    vocab_size: int
    num_layers: int

    @classmethod
    def of(cls, config: LlamaConfig, weights: LlamaWeights) -> Self:
        return cls(weights.embedding, weights.lm_head, config.vocab_size, len(config.windows))


def read_vocabulary(
    reader: WeightReader,
    target: HeadTarget,
    width: int,
    target_ids: np.ndarray | None,  # from `draft_vocabulary`
    modules: tuple[str, str] = ("embed_tokens", "lm_head"),
) -> tuple[dict[str, Any], tuple[TargetCopy, ...]]:
    """Returns the weights `embedding`, `lm_head` and `draft_index`, and those copied from the target's."""
    vocab_size, target_width = target.vocab_size, target.embedding.shape[1]
    has_embedding, has_lm_head = (f"{module}.weight" in (reader.tensors or ()) for module in modules)
    if width != target_width and not (has_embedding and has_lm_head):
        missing = modules[1] if has_embedding else modules[0]
        raise ValueError(
            f"The head has no {missing}, and at width {width} cannot share the target's, of {target_width}."
        )
    embedding = reader.embedding(modules[0], vocab_size, width) if has_embedding else target.embedding
    columns = reader.split(vocab_size if target_ids is None else len(target_ids))
    lm_head, copies = (
        (reader.linear({modules[1]: columns}, width), ())
        if has_lm_head
        else _target_rows(reader, target, target_ids, embedding)
    )
    index = None
    if target_ids is not None:
        index = reader.integers(draft_index(target_ids, vocab_size, columns.width * len(columns.parts)))
    return {"embedding": embedding, "lm_head": lm_head, "draft_index": index}, copies


def in_target_ids(logits: jax.Array, index: jax.Array | None, vocab_size: int) -> jax.Array:
    """Takes f32[B, draft vocabulary] to f32[B, V], with -inf outside the draft vocabulary."""
    if index is None:
        return logits[:, :vocab_size]
    return jnp.take(logits, index, axis=1, mode="fill", fill_value=-jnp.inf)


def _target_rows(
    reader: WeightReader, target: HeadTarget, target_ids: np.ndarray | None, embedding: jax.Array
) -> tuple[Linear | None, tuple[TargetCopy, ...]]:
    """Returns the target's LM head for these ids, and how it was copied if it had to be.

    None means that the head's `embedding` is just that.
    """
    if target_ids is None:
        if target.lm_head.weight.dtype == reader.dtype if target.lm_head else embedding is target.embedding:
            return target.lm_head, ()
        target_ids = np.arange(target.vocab_size)
    part = jax.ShapeDtypeStruct(
        (target.embedding.shape[1], reader.split(len(target_ids)).width), reader.dtype
    )
    like: Any = parallel.joined(part, reader.mesh, 1)
    if not reader.has_values:
        return Linear(like), ()
    ids = reader.integers(np.resize(target_ids, like.shape[1]).astype(np.int32))
    source = target.lm_head.weight if target.lm_head else target.embedding
    copy = copy_rows(source, ids, like, is_embedding=target.lm_head is None)
    return Linear(copy.array), (copy,)


def draft_index(target_ids: np.ndarray, vocab_size: int, outside: int) -> np.ndarray:  # i32[V]
    index = np.full(vocab_size, outside, np.int32)
    index[target_ids] = np.arange(len(target_ids))
    return index


def draft_vocabulary(tensors: Tensors, settings: Mapping[str, Any], vocab_size: int) -> np.ndarray | None:
    """Returns the target id of each draft id, or None if they are the same."""
    is_reduced = "speculators_model_type" in settings and ("d2t" in tensors or "t2d" in tensors)
    size = settings.get("draft_vocab_size") or (min(32_000, vocab_size) if is_reduced else vocab_size)
    if "d2t" not in tensors and size == vocab_size:
        return None
    if "d2t" not in tensors and "t2d" in tensors:
        name, target_ids = "t2d", np.flatnonzero(tensors.read("t2d", (vocab_size,), is_weight=False))
    else:  # d2t holds offsets
        offsets = tensors.read("d2t", (size,), is_weight=False).astype(np.int64)
        name, target_ids = "d2t", np.arange(size) + offsets
    if len(np.unique(target_ids)) != size or not 0 <= target_ids.min() <= target_ids.max() < vocab_size:
        raise ValueError(
            f"{name} must map {size} draft ids to different ids in the target's vocabulary of {vocab_size}."
        )
    return None if np.array_equal(target_ids, np.arange(vocab_size)) else target_ids


def check_fit(name: str, value: int, target_value: int) -> None:
    if value != target_value:
        raise ValueError(
            f"The head has {name}={value}, but its target has {target_value}. It was made for another model."
        )
