"""Writes files safely, and says which file a failure was in."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def naming(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Puts the path into a failed write's `OSError`, which has none. None stands for standard output."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path or "Standard output")
        raise


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A killed run leaves the file whole or absent."""
    partial = path.with_name(f"{path.name}.partial")
    with naming(partial), partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
