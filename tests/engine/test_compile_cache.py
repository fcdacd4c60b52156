"""A compilation cache that is damaged or unwritable costs a compile, and never a wrong result."""

from pathlib import Path

import jax
import numpy as np
import pytest

from tests.engine.test_precompile import count_misses
from tpu_spec.compilation import compile_cache


def misses_of_a_start(folder, factor=2):
    def tpu_spec_example(x):
        return x * factor

    with compile_cache.using(folder), count_misses() as counts:
        assert jax.jit(tpu_spec_example)(np.int32(3)).item() == 3 * factor
    assert jax.config.jax_compilation_cache_dir is None
    return counts["misses"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", ["cut short", "emptied", "another program", "killed while writing"])
def test_a_damaged_entry_costs_one_compile_and_a_warning(tmp_path, damage):
    assert [misses_of_a_start(tmp_path / "cache") for _ in range(2)] == [1, 0]
    (entry,) = tmp_path.glob("cache/*-cache")
    if damage == "another program":  # JAX alone would load this one, and give a wrong result
        misses_of_a_start(tmp_path / "other", factor=5)
        entry.write_bytes(next(tmp_path.glob("other/*-cache")).read_bytes())
    else:
        entry.write_bytes(entry.read_bytes()[: 0 if damage == "emptied" else -9])
    if damage == "killed while writing":
        next(tmp_path.glob("cache/*.sha256")).unlink()
    with pytest.warns(UserWarning, match="damaged"):
        assert misses_of_a_start(tmp_path / "cache") == 1
    assert misses_of_a_start(tmp_path / "cache") == 0


@pytest.mark.filterwarnings("error")
def test_a_second_model_shares_the_folder_without_a_warning(tmp_path):
    assert [misses_of_a_start(tmp_path, factor) for factor in (2, 3, 2, 3)] == [1, 1, 0, 0]


def test_an_unwritable_cache_costs_a_compile_and_a_warning(tmp_path, monkeypatch):
    misses_of_a_start(tmp_path)
    (entry,) = tmp_path.glob("*-cache")
    misses_of_a_start(tmp_path, factor=3)
    with pytest.warns(UserWarning, match="cannot be written"):
        assert misses_of_a_start(entry / "under a file") == 1
    other = next(path for path in tmp_path.glob("*-cache") if path != entry).read_bytes()

    def refuse(*_, **__):  # permissions would not stop root
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr("jax._src.lru_cache.LRUCache.put", refuse)
        with pytest.warns(UserWarning, match="Error writing"):  # JAX's own
            assert [misses_of_a_start(tmp_path, factor) for factor in (2, 7, 7)] == [0, 1, 1]
    entry.write_bytes(other)
    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.warns(UserWarning, match="damaged|is not used") as caught:
        assert misses_of_a_start(tmp_path) == 1
    assert len(caught) == 2
