"""Tells whether a model is the one that an earlier run used."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_spec.models import checkpoint

_JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_BOOKKEEPING = ("_name_or_path", "transformers_version")
# Of each tensor, this many evenly spaced pieces are read, from its first bytes to its last.
_NUM_PIECES, _PIECE_BYTES = 16, 16384


def checkpoint_digest(model: str | os.PathLike[str]) -> str:
    """Returns a hash of a model's config, tokenizer, chat templates and samples of every tensor.

    Paths, times and the split into shards do not count. Users' files hold these, so the formula must never
    change.
    """
    folder = checkpoint.find_folder(model, with_weights=True)
    checkpoint.Tensors(folder)  # names a file that is missing or damaged
    settings = [checkpoint.read_json(folder / name, required=False) for name in _JSON_FILES]
    templates = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    tensors = [
        entry
        for path in checkpoint.weight_files(folder)
        for entry in (_zip_checksums if path.suffix == ".bin" else _tensor_samples)(path)
    ]
    contents = [
        [{name: x for name, x in values.items() if name not in _BOOKKEEPING} for values in settings],
        {path.name: checkpoint.read_text(path).splitlines() for path in templates},
        sorted(tensors),
    ]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def spellings(model: str) -> list[str]:
    """Returns the ways in which a user may have typed this model's folder, `model` itself first."""
    path = os.path.expanduser(model or ".")
    absolute = [os.path.abspath(path), os.path.realpath(path)]
    relative = [*map(os.path.relpath, absolute)]
    at_home = [f"~/{os.path.relpath(name, os.path.expanduser('~'))}" for name in absolute]
    names = [os.path.normpath(model), *absolute, *relative, *(f"./{x}" for x in relative), *at_home]
    return list(dict.fromkeys([model, *(name + end for name in names for end in ("", "/"))]))


def _tensor_samples(path: Path) -> Iterator[tuple[Any, ...]]:
    """Reads bytes, not arrays: a row of a matrix may be far longer than a piece."""
    with path.open("rb", buffering=0) as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            size, digest = min(_PIECE_BYTES, end - start), hashlib.sha256()
            places = {start + (end - start - size) * i // (_NUM_PIECES - 1) for i in range(_NUM_PIECES)}
            for place in sorted(places):
                digest.update(os.pread(file.fileno(), size, data_start + place))
            yield name, tensor["dtype"], tensor["shape"], digest.hexdigest()


def _zip_checksums(path: Path) -> Iterator[tuple[Any, ...]]:
    """A zip's directory already has a checksum of each tensor."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if (name := member.filename.partition("/")[2]).startswith("data"):
                yield name, member.file_size, member.CRC
