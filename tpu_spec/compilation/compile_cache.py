"""Turns on JAX's persistent compilation cache for a while, and keeps its entries sound.

JAX never replaces an entry that it cannot read, and with Zstandard it does not notice a changed bit. So each
entry gets a checksum beside it here, and one that no longer matches is removed before JAX can load it.
"""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tpu_spec.compilation.compile_counter import record_compiles

# Profiles, the recompile guard and the files of the compilation cache show a program under this name.
NAME_PREFIX = "tpu_spec_"


def default_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return jax.config.values["jax_compilation_cache_dir"] or os.path.expanduser(f"{home}/tpu-spec")


@contextlib.contextmanager
def using(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """For None, the folder is the one that JAX has been given, if any."""
    name: str | None = os.path.expanduser(folder or jax.config.values["jax_compilation_cache_dir"] or "")
    if not name or not jax.config.values["jax_enable_compilation_cache"]:
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            if "://" not in name:  # a bucket keeps checksums of its own, and shows only whole files
                stack.enter_context(_with_checksums(Path(name)))
        except OSError as error:
            warnings.warn(
                f"The compilation cache in {name} cannot be written, and is not used: {error}", stacklevel=2
            )
            name = None
        # By default JAX leaves out what compiles in under a second, which would be a miss at every start.
        wanted = {"jax_compilation_cache_dir": name, "jax_persistent_cache_min_compile_time_secs": 0.0}
        stack.callback(_configure, {option: getattr(jax.config, option) for option in wanted})
        _configure(wanted)
        yield


def _configure(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def _with_checksums(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    if damaged := [*filter(_is_damaged, _entries(folder))]:
        warnings.warn(
            f"The compilation cache in {folder} has {len(damaged)} damaged entries, to be compiled again.",
            stacklevel=2,
        )
    for entry in damaged:
        entry.unlink(missing_ok=True)
    before, sealed = _entries(folder), set[Path]()

    def seal(*_: Any) -> None:
        """After each compile, so that a run that is killed keeps what it has done."""
        for entry in _entries(folder) - before - sealed:
            with contextlib.suppress(OSError):  # a full disk: JAX has warned, and the entry goes next time
                _checksum_file(entry).write_bytes(_checksum(entry))
                sealed.add(entry)

    with record_compiles(seal):
        yield


def _is_damaged(entry: Path) -> bool:
    """An entry without a checksum is another program's, or one of the engine's that a kill cut short."""
    if _checksum_file(entry).exists():
        return _checksum_file(entry).read_bytes() != _checksum(entry)
    return entry.name.startswith(f"jit_{NAME_PREFIX}")


def _entries(folder: Path) -> set[Path]:
    return set(folder.glob("*-cache"))


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.sha256")


def _checksum(entry: Path) -> bytes:
    with entry.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
