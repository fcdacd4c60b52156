"""Reads a `pytorch_model.bin` without torch, and without running anything that the file names.

The file is a zip of raw arrays and a pickle that describes them. Only the few names that describe a
dictionary of tensors are resolved, each to a plain function here. Any other is refused.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}


class _Tensor(NamedTuple):
    storage: tuple[str, Any, str]  # "storage", its dtype, its file's name
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):  # for the dtypes without a storage class
            raise pickle.UnpicklingError(
                "it holds float8 or other quantized tensors, which are not supported"
            )
        if module == "torch" and name in _STORAGE_DTYPES:
            return np.dtype(_STORAGE_DTYPES[name])
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are loaded")

    def persistent_load(self, pid: Any) -> Any:
        return pid[:3]


class TorchFile:
    """Has the two methods of a safetensors file that `checkpoint.Tensors` uses."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with zipfile.ZipFile(path) as archive:
                description = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                with archive.open(description) as file:
                    contents = _TensorUnpickler(file).load()
                self._tensors = {name: x for name, x in contents.items() if isinstance(x, _Tensor)}
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path} could not be read: {error}.") from None
        self._data_folder = description.removesuffix(".pkl")

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> np.ndarray:
        try:
            (_, dtype, key), offset, shape, strides = self._tensors[name]
            with zipfile.ZipFile(self._path) as archive:
                data = archive.read(f"{self._data_folder}/{key}")
            # The constructor checks that the view stays inside the data.
            return np.ndarray(
                shape, dtype, data, offset * dtype.itemsize, [s * dtype.itemsize for s in strides]
            )
        except Exception as error:  # as above, and the zip's own errors
            raise ValueError(f"{name} in {self._path} is damaged: {error}") from None
