"""Finds a checkpoint's files, on the Hugging Face Hub or in a folder, and reads them."""

import collections
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import numpy as np
import safetensors

from tpu_spec.models.settings import Settings
from tpu_spec.models.torch_file import TorchFile

Name = str | os.PathLike[str]  # on the Hugging Face Hub, or of a folder

# ModelOpt, GPTQ and AWQ describe their weights in a file beside the config.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "mask_embedding.pt",
    *_QUANTIZATION_FILES,
)
# In order of preference. Each may instead be in shards, which NAME.index.json lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# As NumPy and safetensors name them.
_FLOAT_TYPES = {"float64", "float32", "float16", "bfloat16", "F64", "F32", "F16", "BF16"}
_INTEGER_TYPES = {"int64", "int32", "int16", "uint8", "bool", "I64", "I32", "I16", "U32", "U8", "BOOL"}


class _LateBar(huggingface_hub.utils.tqdm):
    """Shows only once a download has lasted a while, so never for cached files, and only on a terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"disable": None} | options | {"delay": 2, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> Any:
        is_late = self.format_dict["elapsed"] >= self.delay
        return is_late and super().display(*arguments, **options)


def find_folder(name: Name, *, with_weights: bool) -> Path:
    """Returns the folder of a checkpoint, downloading it if `name` is not one.

    Without weights this is quick, so that an unsupported model is refused before gigabytes arrive.
    """
    is_local = (folder := Path(name).expanduser()).is_dir()
    if not is_local:
        folder = _download(name, _SMALL_FILES)
    _refuse_quantized(folder)
    if with_weights and not is_local:
        for file in _WEIGHT_FILES:
            if weight_files(folder := _download(name, [*_SMALL_FILES, file.replace(".", "*.") + "*"])):
                break
    return folder


def read_config(name: Name) -> dict[str, Any]:
    return read_json(find_folder(name, with_weights=False) / "config.json")


def open_tensors(name: Name) -> "Tensors":
    return Tensors(find_folder(name, with_weights=True))


def _refuse_quantized(folder: Path) -> None:
    for path in (folder / file for file in _QUANTIZATION_FILES):
        settings = Settings(read_json(path, required=False), str(path))
        # ModelOpt also writes its file for plain weights, with no algorithm in it.
        algorithms = settings.nested("quantization").values
        is_plain = "quant_algo" in algorithms and not any(
            algorithms.get(name) for name in ("quant_algo", "kv_cache_quant_algo")
        )
        if path.is_file() and not is_plain:
            raise ValueError(f"{path} describes quantized weights, which are not supported.")


def _download(name: Name, patterns: Sequence[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                os.fspath(name), allow_patterns=list(patterns), tqdm_class=_LateBar
            )
        )
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and OSError
        reason = " ".join(str(error).partition("\n")[0].split()[:30])
        raise ValueError(
            f"{os.fspath(name)!r} is no folder and could not be downloaded. Check the name and the network,"
            f" and log in if the model is gated. ({type(error).__name__}: {reason})"
        ) from error


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise ValueError(f"{path} is missing.")
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return contents


class Tensors:
    """A checkpoint's tensors, read one at a time and checked against the expected shape."""

    def __init__(self, folder: Path) -> None:
        if not (paths := weight_files(folder)):
            raise ValueError(f"{folder} has neither {' nor '.join(_WEIGHT_FILES)}.")
        self._source = f"The checkpoint in {folder}"
        self._files: dict[str, Any] = {}
        for path, listed in paths.items():
            file = _open(path)
            # Of a tensor that is in two shards, the one that the index lists counts.
            names = {*file.keys()}
            self._files |= dict.fromkeys(names - self._files.keys() | names & listed, file)
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(
        self, name: str, shape: Sequence[int], part: Sequence[range] = (), *, is_weight: bool = True
    ) -> np.ndarray:
        """Returns a tensor, or reads only `part` of it: a range for each axis."""
        if name not in self._files:
            raise ValueError(f"{self._source} has no tensor {name}.")
        stored = self._stored(name)
        if isinstance(stored, np.ndarray):
            dtype, stored_shape = stored.dtype.name, stored.shape
        else:
            dtype, stored_shape = stored.get_dtype(), tuple(stored.get_shape())
        if dtype not in _FLOAT_TYPES and (is_weight or dtype not in _INTEGER_TYPES):
            kind = f"{dtype} (float8)" if dtype.startswith("F8") else dtype
            raise ValueError(f"{self._source} holds {name} as {kind}. Quantized weights are not supported.")
        if stored_shape != tuple(shape):
            raise ValueError(
                f"{name} has shape {stored_shape}, but must be {tuple(shape)} to fit config.json."
            )
        self.unread.discard(name)
        if not all(part):
            return np.zeros([len(span) for span in part], np.float32)
        return stored[tuple(slice(span.start, span.stop) for span in part or map(range, shape))]

    def _stored(self, name: str) -> Any:
        return self._files[name].get_slice(name)


class TensorsInMemory(Tensors):
    """Arrays under a checkpoint's names."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._source, self._files = "weights", dict(arrays)
        self.unread = set(self._files)

    def _stored(self, name: str) -> np.ndarray:
        return self._files[name]


class TensorNames(Tensors):
    """The names of a checkpoint's tensors, without their values."""

    def __init__(self, names: Iterable[str]) -> None:
        self._files = dict.fromkeys(names)
        self.unread = set(self._files)

    def read(self, name: str, shape: Sequence[int], part: Sequence[range] = (), **_: Any) -> np.ndarray:
        return np.zeros(shape, np.int8)


def has_weights(folder: Path) -> bool:
    return bool(paths := weight_files(folder)) and all(map(os.path.isfile, paths))


def weight_files(folder: Path) -> dict[Path, set[str]]:
    """Returns the files, each with the tensors that an index lists for it."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return {folder / name: set()}
        if (path := folder / f"{name}.index.json").is_file():
            index, shards = Settings(read_json(path), str(path)), collections.defaultdict(set)
            weight_map = index.nested("weight_map")
            for tensor, shard in weight_map.values.items():
                if not (isinstance(shard, str) and shard and shard.isprintable()):
                    weight_map.refuse(tensor, "must be the name of a file")
                shards[folder / shard].add(tensor)
            if not shards:
                index.refuse("weight_map", "must give each tensor's file")
            return dict(sorted(shards.items()))
    return {}


def _open(path: Path) -> Any:
    if not os.path.isfile(path):
        raise ValueError(f"{path} is missing, though the weight_map of the index.json beside it lists it.")
    if path.suffix == ".bin":
        return TorchFile(path)
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or cut short ({error}). Delete it and download it again."
        ) from None
