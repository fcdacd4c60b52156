"""A batch job's results file. It is also the job's only record of progress."""

import codecs
import contextlib
import dataclasses
import fcntl
import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tpu_spec.jobs.files import naming, write_atomically
from tpu_spec.jobs.json_lines import to_json
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.migrations import RESULT_FORMAT, UnknownFormatError, upgrade_result

_START = b'{"index": '
_PADDING = b" \t\r\n\0"  # after a power cut, a file may end in NULs where its last writes were due


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What a result depends on, besides its request. None stands for what its release did not record."""

    dtype: str | None = None
    logprobs_mode: str | None = None
    return_sampling_mask: bool = False
    thinking_tags: str | None = None  # the flag's JSON, where "null" stands for the model's own
    model: str | None = None  # as it was typed
    checkpoint: str | None = None  # its digest
    generation_config: Mapping[str, Any]  # the model's defaults that were in force

    def __post_init__(self) -> None:
        SamplingParams(**self.generation_config)
        if not isinstance(self.model, str | None):
            raise ValueError(f"{self.model=} must be a text.")


class Earlier(NamedTuple):
    """What an earlier run wrote for a request."""

    fingerprint: str | None  # None answers no request
    error: str | None


class Results:
    def __init__(self, path: Path | None) -> None:
        """Opens the file, or for None standard output."""
        self.earlier: dict[int, Earlier] = {}  # by the request's index
        self.runs: list[RunSettings] = []  # of the results without an error, the latest last
        self._path, self._files = path, contextlib.ExitStack()
        if path is None or (path.exists() and not path.is_file()):  # a pipe has no past
            self._file = self._files.enter_context(path.open("wb")) if path else sys.stdout.buffer
            return
        try:
            self._file = self._open_locked(path)
            size = 0
            for index, result, settings, _ in self._read():
                self.earlier[index], size = result, self._file.tell()
                if not result.error and [settings] != self.runs[-1:]:
                    self.runs.append(settings)
            self._file.truncate(size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with naming(self._path):  # it tries again to write what a full disk refused
            self._files.close()

    def write(self, index: int, fingerprint: str, settings: RunSettings, fields: Mapping[str, Any]) -> None:
        origin = {"settings": vars(settings), "fingerprint": fingerprint, "format": RESULT_FORMAT}
        line = to_json({"index": index, **fields, **origin})
        with naming(self._path):
            self._file.write(line.encode() + b"\n")
            self._file.flush()

    def forget(self, indices: Set[int]) -> None:
        """Removes results. A kill leaves the old file or the new one."""
        if not indices or self._path is None:
            return
        path = self._path.resolve()
        with write_atomically(path) as partial:
            partial.writelines(line for index, *_, line in self._read() if index not in indices)
            self._file = self._open_locked(Path(partial.name))  # before another job can find it
            shutil.copymode(path, partial.name)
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

    def _read(self) -> Iterator[tuple[int, Earlier, RunSettings, bytes]]:
        """Yields each result with its request's index, its run's settings and its line."""
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if not (text := line.removeprefix(codecs.BOM_UTF8).rstrip(_PADDING)):
                continue
            if not line.endswith(b"\n") and _START.startswith(text[: len(_START)]):
                return  # it was being written when the job was killed
            try:
                record = upgrade_result(json.loads(text.decode()), self._path)
                result = Earlier(record["fingerprint"], str(record["error"]) if record["error"] else None)
                settings, index = RunSettings(**record["settings"]), int(record["index"])
            except UnknownFormatError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                raise ValueError(
                    f"{self._path}, line {number}, is not a result. Delete it, or use another --output."
                ) from None
            yield index, result, settings, line
