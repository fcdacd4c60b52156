"""Turns on JAX's persistent compilation cache for a while, and keeps its entries sound.

JAX never replaces an entry that it cannot read, and with Zstandard it does not notice a changed bit. So each
entry gets a checksum beside it here, and one that no longer matches is removed before JAX can load it.
"""

import contextlib
import hashlib
import math
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tpu_spec.runtime.compile_counter import record_compiles
from tpu_spec.runtime.programs import NAME_PREFIX


def default_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return jax.config.values["jax_compilation_cache_dir"] or os.path.expanduser(f"{home}/tpu-spec")


@contextlib.contextmanager
def using(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """For None, the folder is the one that JAX has been given, if any."""
    name = os.path.expanduser(folder or jax.config.values["jax_compilation_cache_dir"] or "")
    if not name or not jax.config.values["jax_enable_compilation_cache"]:
        yield
    elif "://" in name:  # a bucket keeps checksums of its own, and shows only whole files
        with _settings(name, is_writable=True):
            yield
    else:
        with _using_local(Path(name)):
            yield


@contextlib.contextmanager
def _using_local(folder: Path) -> Iterator[None]:
    is_writable = _check_writable(folder)
    try:
        _remove_damaged(folder, is_writable)
        before = _entries(folder)
    except OSError as error:
        warnings.warn(f"The compilation cache in {folder} is not used: {error}", stacklevel=2)
        with _settings(None, is_writable=False):
            yield
        return
    sealed: set[Path] = set()

    def seal(*_: Any) -> None:
        """After each compile, so that a run that is killed keeps what it has done."""
        for entry in _entries(folder) - before - sealed:
            with contextlib.suppress(OSError):  # a full disk: JAX has warned, and the entry goes next time
                _checksum_file(entry).write_bytes(_checksum(entry))
                sealed.add(entry)

    with (
        _settings(str(folder) if os.path.isdir(folder) else None, is_writable=is_writable),
        record_compiles(seal),
    ):
        yield
    if {*map(_program_of, sealed)} & {*map(_program_of, before)}:
        warnings.warn(
            f"The compilation cache in {folder} was filled for another model, options or version,"
            " so this one was compiled and added.",
            StaleCacheWarning,
            stacklevel=2,
        )


class StaleCacheWarning(UserWarning):
    pass


@contextlib.contextmanager
def _settings(folder: str | None, *, is_writable: bool) -> Iterator[None]:
    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    # By default JAX leaves out what compiles in under a second, which would be a miss at every start.
    wanted = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0.0 if is_writable else math.inf,
    }
    earlier = {name: getattr(jax.config, name) for name in wanted}
    apply(wanted)
    try:
        yield
    finally:
        apply(earlier)


def _check_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"The compilation cache in {folder} cannot be written ({error.strerror}),"
            " so what it lacks is compiled at every start.",
            stacklevel=2,
        )
        return False
    return True


def _remove_damaged(folder: Path, is_writable: bool) -> None:
    """An entry without a checksum is another program's, or one of the engine's that a kill cut short."""
    entries = _entries(folder)
    checked = {entry for entry in entries if _checksum_file(entry).exists()}
    damaged = {entry for entry in checked if _checksum_file(entry).read_bytes() != _checksum(entry)}
    damaged |= {entry for entry in entries - checked if entry.name.startswith(f"jit_{NAME_PREFIX}")}
    if not damaged:
        return
    if not is_writable:
        raise OSError(f"{min(damaged).name} is damaged.")
    warnings.warn(
        f"The compilation cache in {folder} had {len(damaged)} damaged entries. They will be compiled again.",
        stacklevel=2,
    )
    for entry in damaged:
        entry.unlink(missing_ok=True)
        _checksum_file(entry).unlink(missing_ok=True)


def _entries(folder: Path) -> set[Path]:
    return set(folder.glob("*-cache")) if os.path.isdir(folder) else set()


def _program_of(entry: Path) -> str:
    return entry.name.rsplit("-", 2)[0]


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.sha256")


def _checksum(entry: Path) -> bytes:
    with entry.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
