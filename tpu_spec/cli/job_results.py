"""A batch job's results file. It is also the job's only record of progress."""

import contextlib
import fcntl
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tpu_spec.cli.json_lines import to_json

_START = b'{"index": '


class Earlier(NamedTuple):
    """What an earlier run wrote for a request."""

    fingerprint: str
    has_failed: bool


class Results:
    def __init__(self, path: Path | None) -> None:
        """Opens the file, or for None standard output."""
        self.earlier: dict[int, Earlier] = {}  # by the request's index
        self._path, self._files = path, contextlib.ExitStack()
        if path is None or (path.exists() and not path.is_file()):  # a pipe has no past
            self._file = self._files.enter_context(path.open("wb")) if path else sys.stdout.buffer
            return
        try:
            self._file = self._open_locked(path)
            size = 0
            for index, result, line in self._read():
                self.earlier[index], size = result, size + len(line)
            self._file.truncate(size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._files.close()

    def write(self, index: int, fingerprint: str, fields: Mapping[str, Any]) -> None:
        self._file.write(to_json({"index": index, **fields, "fingerprint": fingerprint}).encode() + b"\n")
        self._file.flush()

    def forget(self, indices: Set[int]) -> None:
        """Removes results. A kill leaves the old file or the new one."""
        if not indices or self._path is None:
            return
        path = self._path.resolve()
        partial = path.with_name(f"{path.name}.partial")
        file = self._open_locked(partial)
        file.truncate(0)
        file.writelines(line for index, _, line in self._read() if index not in indices)
        file.flush()
        os.fsync(file.fileno())
        shutil.copymode(path, partial)
        partial.replace(path)
        self._file = file
        self.earlier = {index: result for index, result in self.earlier.items() if index not in indices}

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"Another job is writing {path}. Wait for it, or choose another --output."
            ) from None
        except OSError:  # a mounted bucket, for one, has no locks
            pass
        return file

    def _read(self) -> Iterator[tuple[int, Earlier, bytes]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                return  # it was being written when the job was killed
            try:
                record = json.loads(line)
                index, result = int(record["index"]), Earlier(record["fingerprint"], bool(record["error"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError(
                    f"{self._path}, line {number}, is not a result. Delete it, or use another --output."
                ) from None
            yield index, result, line
