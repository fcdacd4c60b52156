"""Maps a checkpoint's tensor names to the model's parameters."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.models import parallel
from tpu_spec.models.checkpoint import TensorNames, Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block, indexed_dtype
from tpu_spec.models.linear import Linear
from tpu_spec.models.parallel import Split

DTYPES = ("float32", "bfloat16", "float16")
_EMBEDDING, _LM_HEAD = "model.embed_tokens", "lm_head"
# The logits do not depend on these: MTP layers, and the value heads that RL trainers keep beside a model.
_OTHER_MODULES = ("model.mtp_layers.", "mtp.", "v_head.", "value_head.", "score.")


class LlamaWeights(NamedTuple):
    embedding: jax.Array  # [>=V, H]
    blocks: tuple[Block, ...]
    final_norm: jax.Array
    lm_head: Linear | None  # None when it is the embedding


@dataclasses.dataclass(frozen=True)
class WeightReader:
    """Puts tensors on the devices one part at a time. Without their values it gives only their shapes.

    A size that is a `Split` is spread over the mesh, and each chip's part is read on its own.
    """

    tensors: Tensors | None
    dtype: Any
    platform: str
    mesh: jax.sharding.Mesh | None = None

    @property
    def has_values(self) -> bool:
        return not isinstance(self.tensors, TensorNames | None)

    @property
    def unread(self) -> set[str]:
        return self.tensors.unread if self.tensors and self.has_values else set()

    def split(self, size: int) -> Split:
        return Split.evenly(size, self.mesh)

    def weight(self, module: str, size: int) -> Any:
        return self._joined({f"{module}.weight": size})

    def embedding(self, module: str, vocab_size: int, width: int) -> Any:
        reader = dataclasses.replace(self, dtype=indexed_dtype(self.dtype, self.platform))
        return reader._joined({f"{module}.weight": self.split(vocab_size)}, width, transpose=False)

    def linear(
        self, out_sizes: Mapping[str, int | Split], in_size: int | Split, has_bias: bool = False
    ) -> Linear:
        """Returns the named layers, which read the same input, as one."""
        weight = self._joined({f"{module}.weight": size for module, size in out_sizes.items()}, in_size)
        biases = {f"{module}.bias": size for module, size in out_sizes.items()}
        return Linear(weight, self._joined(biases) if has_bias else None)

    def integers(self, values: np.ndarray) -> Any:
        like = jax.ShapeDtypeStruct(values.shape, values.dtype)
        return parallel.put_copies(values, self.mesh) if self.has_values else like

    def _joined(self, lengths: Mapping[str, int | Split], *rest: int | Split, transpose: bool = True) -> Any:
        """Joins each chip's parts of the named tensors along their first axis."""
        splits = {
            name: [self._as_split(size) for size in (length, *rest)] for name, length in lengths.items()
        }
        order = slice(None, None, -1 if transpose else 1)
        shape = [sum(axes[0].width for axes in splits.values()), *(self._as_split(x).width for x in rest)]
        is_split = [isinstance(size, Split) for size in (next(iter(lengths.values())), *rest)][order]
        like = parallel.joined(
            jax.ShapeDtypeStruct(shape[order], self.dtype),
            self.mesh,
            is_split.index(True) if any(is_split) else None,
        )

        def read(name: str, chip: int) -> np.ndarray:
            assert self.tensors is not None
            axes = splits[name]
            part = self.tensors.read(name, [axis.size for axis in axes], [axis.parts[chip] for axis in axes])
            part = part.astype(self.dtype, copy=False)
            padding = [axis.width - len(axis.parts[chip]) for axis in axes]
            return np.pad(part, [(0, size) for size in padding]) if any(padding) else part

        def part_for(chip: int) -> np.ndarray:
            part = np.concatenate([read(name, chip) for name in splits])
            return np.ascontiguousarray(part.T if transpose else part)

        return parallel.put_parts(like, self.mesh, part_for) if self.has_values else like

    def _as_split(self, size: int | Split) -> Split:
        return size if isinstance(size, Split) else Split.whole(size, self.mesh)


@dataclasses.dataclass(frozen=True)
class ArrayReader(WeightReader):
    """Arranges JAX arrays that have a checkpoint's names and shapes. Under `jax.jit` none visits the host."""

    arrays: Mapping[str, jax.Array] = dataclasses.field(kw_only=True)

    def _joined(self, lengths: Mapping[str, int | Split], *rest: int | Split, transpose: bool = True) -> Any:
        def by_chip(array: jax.Array, sizes: tuple[int | Split, ...]) -> jax.Array:
            """Puts an axis of chips before the one that is split, or for a whole array a first axis of 1."""
            for axis, split in enumerate(sizes):
                if isinstance(split, Split):
                    places = np.array([[*x, *[split.size] * (split.width - len(x))] for x in split.parts])
                    if np.array_equal(places.ravel(), np.arange(split.size)):
                        return array.reshape(*array.shape[:axis], *places.shape, *array.shape[axis + 1 :])
                    return jnp.take(array, places, axis, mode="fill", fill_value=0)
            return array[None]

        parts = [by_chip(self.arrays[name], (length, *rest)) for name, length in lengths.items()]
        like = super()._joined(lengths, *rest, transpose=transpose)
        joined = jnp.concatenate(parts, axis=1).astype(self.dtype)
        return joined.reshape(like.shape[::-1]).T if transpose else joined.reshape(like.shape)


def read_block(
    reader: WeightReader,
    config: LlamaConfig,
    prefix: str,
    *,
    input_width: int | None = None,
    has_input_norm: bool = True,
) -> Block:
    hidden, inner = config.hidden_size, reader.split(config.intermediate_size)
    queries, keys = parallel.split_heads(config, reader.mesh)
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return Block(
        input_norm=reader.weight(f"{prefix}.input_layernorm", hidden) if has_input_norm else None,
        qkv=reader.linear(qkv, input_width or hidden, config.has_qkv_bias),
        query_norm=reader.weight(f"{attention}.q_norm", config.head_dim) if config.has_qk_norm else None,
        key_norm=reader.weight(f"{attention}.k_norm", config.head_dim) if config.has_qk_norm else None,
        output=reader.linear({f"{attention}.o_proj": hidden}, queries, config.has_output_bias),
        mlp_norm=reader.weight(f"{prefix}.post_attention_layernorm", hidden),
        gate_and_up=reader.linear(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, config.has_mlp_bias
        ),
        down=reader.linear({f"{mlp}.down_proj": hidden}, inner, config.has_mlp_bias),
    )


def read_llama(reader: WeightReader, config: LlamaConfig) -> LlamaWeights:
    embedding, output = _vocabulary_modules(reader, config)
    lm_head = None
    if output != embedding or reader.platform == "cpu":  # there a transposed copy is worth its memory
        lm_head = reader.linear({output: reader.split(config.vocab_size)}, config.hidden_size)
    weights = LlamaWeights(
        embedding=reader.embedding(embedding, config.vocab_size, config.hidden_size),
        blocks=tuple(read_block(reader, config, f"model.layers.{i}") for i in range(len(config.windows))),
        final_norm=reader.weight("model.norm", config.hidden_size),
        lm_head=lm_head,
    )
    mtp_layers = tuple(f"model.layers.{len(config.windows) + i}." for i in range(config.num_mtp_layers))
    refuse_unread(name for name in reader.unread if not name.startswith(_OTHER_MODULES + mtp_layers))
    return weights


def refuse_unread(names: Iterable[str], holder: str = "The checkpoint") -> None:
    """Older files keep RoPE's tables, which are computed here."""
    if unused := sorted(name for name in names if "rotary_emb." not in name):
        raise ValueError(f"{holder} holds {unused[0]}, which its config.json does not account for.")


def _vocabulary_modules(reader: WeightReader, config: LlamaConfig) -> tuple[str, str]:
    """Returns where the embedding and the LM head are stored. A tied model may store either, or both."""
    if not config.ties_embeddings:
        return _EMBEDDING, _LM_HEAD
    tensors, shape = reader.tensors, (config.vocab_size, config.hidden_size)
    if tensors is None or not reader.has_values or f"{_LM_HEAD}.weight" not in tensors:
        return _EMBEDDING, _EMBEDDING
    if f"{_EMBEDDING}.weight" not in tensors:
        return _LM_HEAD, _LM_HEAD
    embedding, lm_head = (tensors.read(f"{module}.weight", shape) for module in (_EMBEDDING, _LM_HEAD))
    is_copy = np.array_equal(embedding, lm_head)
    return _EMBEDDING, _EMBEDDING if is_copy else _LM_HEAD


def resolve_dtype(dtype: Any, platform: str) -> Any:
    if dtype is None:
        return jnp.dtype("float32" if platform == "cpu" else "bfloat16")
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype).removeprefix("torch.")
    if name not in DTYPES or (platform, name) == ("tpu", "float16"):
        raise ValueError(f"{dtype=} must be float32, bfloat16 or, off a TPU, float16.")
    return jnp.dtype(name)
