"""Finds a checkpoint's files, on the Hugging Face Hub or in a folder, and reads them."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import numpy as np
import safetensors

from tpu_spec.models.torch_file import TorchFile

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# In order of preference. Each may instead be in shards, which NAME.index.json lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")


class _LateBar(huggingface_hub.utils.tqdm):
    """Shows only once a download has lasted a while, so never for files that are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> Any:
        is_late = self.format_dict["elapsed"] >= self.delay
        return is_late and super().display(*arguments, **options)


def find_folder(name: str | os.PathLike[str], *, with_weights: bool) -> Path:
    """Returns the folder of a checkpoint, downloading it if `name` is not one.

    Without weights this is quick, so that an unsupported model is refused before gigabytes arrive.
    """
    if (path := Path(name).expanduser()).is_dir():
        return path
    if not with_weights:
        return _download(name, _SMALL_FILES)
    for file in _WEIGHT_FILES:
        if _weight_files(folder := _download(name, [*_SMALL_FILES, file.replace(".", "*.") + "*"])):
            break
    return folder


def _download(name: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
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


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise ValueError(f"{path} is missing.")
        return {}
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return contents


class Tensors:
    """A checkpoint's tensors, read one at a time and checked against the expected shape."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not (paths := _weight_files(folder)):
            raise ValueError(f"{folder} has neither {' nor '.join(_WEIGHT_FILES)}.")
        self._files = {name: file for file in map(_open, paths) for name in file.keys()}  # noqa: SIM118
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(
        self, name: str, shape: Sequence[int], part: Sequence[range] = (), *, is_weight: bool = True
    ) -> np.ndarray:
        """Returns a tensor, or reads only `part` of it: a range for each axis."""
        if name not in self._files:
            raise ValueError(f"The checkpoint in {self._folder} has no tensor {name}.")
        stored = self._files[name].get_slice(name)
        stored_shape = stored.shape if isinstance(stored, np.ndarray) else tuple(stored.get_shape())
        if stored_shape != tuple(shape):
            raise ValueError(
                f"{name} has shape {stored_shape}, but must be {tuple(shape)} to fit config.json."
            )
        self.unread.discard(name)
        if not all(part):
            return np.zeros([len(span) for span in part], np.float32)
        tensor = stored[tuple(slice(span.start, span.stop) for span in part or map(range, shape))]
        if is_weight and tensor.dtype.name not in _FLOAT_TYPES:
            raise ValueError(f"{name} is {tensor.dtype}. Quantized weights are not supported.")
        return tensor


class Outline(Tensors):
    """The names of a checkpoint's tensors, without their values."""

    def __init__(self, names: Iterable[str]) -> None:
        self._files = dict.fromkeys(names)
        self.unread = set(self._files)

    def read(self, name: str, shape: Sequence[int], part: Sequence[range] = (), **_: Any) -> np.ndarray:
        return np.zeros(shape, np.int8)


def has_weights(folder: Path) -> bool:
    return bool(paths := _weight_files(folder)) and all(path.is_file() for path in paths)


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json", required=False).get("weight_map"):
            return [folder / shard for shard in sorted({*shards.values()})]
    return []


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing.")
    if path.suffix == ".bin":
        return TorchFile(path)
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or cut short ({error}). Delete it and download it again."
        ) from None
