"""Finds a checkpoint's files, on the Hugging Face Hub or in a folder, and reads them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16, which safetensors then finds by name)
import numpy as np
import safetensors

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WEIGHT_FILES = ("model*.safetensors", _INDEX)
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def find_folder(name: str | os.PathLike[str], *, with_weights: bool) -> Path:
    """Returns the folder of a checkpoint, downloading it if `name` is not one.

    Without weights this is quick, so that an unsupported model is refused before gigabytes arrive.
    """
    if (path := Path(name).expanduser()).is_dir():
        return path
    patterns = [*_SMALL_FILES, *(_WEIGHT_FILES if with_weights else ())]
    try:
        return Path(huggingface_hub.snapshot_download(os.fspath(name), allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and OSError
        reason = " ".join(str(error).split()[:40])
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
        index = read_json(folder / _INDEX, required=False)
        files = sorted({*index.get("weight_map", {}).values()}) or ["model.safetensors"]
        self._files = {
            name: file for file in (_open(folder / file) for file in files) for name in file.keys()
        }  # noqa: SIM118
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: Sequence[int]) -> np.ndarray:
        if name not in self._files:
            raise ValueError(f"The checkpoint in {self._folder} has no tensor {name}.")
        header = self._files[name].get_slice(name)
        if tuple(header.get_shape()) != tuple(shape):
            raise ValueError(
                f"{name} has shape {tuple(header.get_shape())}, but config.json implies {tuple(shape)}."
            )
        if header.get_dtype() not in _FLOAT_TYPES:
            raise ValueError(f"{name} is {header.get_dtype()}. Quantized weights are not supported.")
        self.unread.discard(name)
        return self._files[name].get_tensor(name)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing. Weights must be in the safetensors format.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or cut short ({error}). Delete it and download it again."
        ) from None
