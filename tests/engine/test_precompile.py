"""The persistent cache and the recompile guard."""

import contextlib
import logging
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.engine import tiny
from tests.engine.processes import environment
from tests.engine.test_drafts import LAYOUTS
from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify
from tpu_spec.cli.main import main
from tpu_spec.compilation import compile_cache
from tpu_spec.compilation.compile_counter import recompile_guard, record_compiles
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.programs import Programs

COUNT_MISSES = """
import sys
from tests.engine.test_precompile import count_misses
from tpu_spec.cli.main import main
with count_misses() as counts:
    main(sys.argv[1:])
print(counts)
"""


@contextlib.contextmanager
def count_misses():
    """Whatever is compiled and is not a hit is a miss, even if it never asked the cache."""
    events, counts = [], {}

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    with record_compiles() as compiles:
        yield counts
    jax.monitoring.unregister_event_listener(listen)
    hits = events.count("/jax/compilation_cache/cache_hits")
    counts |= {"hits": hits, "misses": len(compiles) - hits}


@pytest.mark.slow
def test_after_precompile_a_new_process_misses_nothing(tmp_path, target):
    head = tiny.save(tmp_path / "head", *LAYOUTS["speculators, sharing"][2:])
    flags = [f"--model={target}", f"--draft={head}", f"--cache-dir={tmp_path}/cache", "--max-num-seqs=1"]

    def run(*command):
        result = subprocess.run([sys.executable, *command], env=environment(), capture_output=True, text=True)
        assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
        return result.stdout

    table = run(Path(__file__).parents[2] / "scripts" / "precompile.py", *flags)
    assert [row.split()[0] for row in table.splitlines()[2:6]] == ["start", "admit", "prefill", "decode"]
    answer = run("-c", COUNT_MISSES, "generate", *flags, "--allowed-token-ids=67", "--max-tokens=3", "Hi")
    assert answer == "aaa\n{'hits': 5, 'misses': 0}\n"


@pytest.mark.slow
def test_the_sampler_alone_is_cached_as_a_server_calls_it(tmp_path, capsys):
    assert main(["precompile", "--vocab-size=77", "-k1", f"--cache-dir={tmp_path}"]) == 0
    assert "verify 8x2x77" in capsys.readouterr().out
    jax.clear_caches()
    logits, zeros = jax.device_put((np.eye(8, 77, dtype=np.float32), np.zeros(8, np.int32)))
    with compile_cache.using(tmp_path), count_misses() as counts:
        meta = TPUSupportedSamplingMetadata.from_params([SamplingParams(temperature=0)] * 8, 8, 77)
        token_ids = sample(logits, meta, zeros).token_ids
        result = verify(
            np.zeros((8, 2, 77), np.float32), np.zeros((8, 1), np.int32), meta.advance(token_ids), zeros
        )
        meta.advance(result.token_ids)
    assert (token_ids.tolist(), counts) == (list(range(8)), {"hits": 4, "misses": 0})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shapes_without_weights_are_those_that_loading_gives_and_shared_ones_count_once(
    tmp_path, target, layout
):
    head = tiny.save(tmp_path, *LAYOUTS[layout][2:])
    real, outline = (load_pretrained(target, head, None, None, shapes_for=where) for where in (None, "cpu"))
    programs = [Programs(FusedStep(x.model, x.proposer, EngineConfig())) for x in (real, outline)]
    assert [(x.shape, x.dtype) for x in programs[0].weights] == [
        (x.shape, x.dtype) for x in programs[1].weights
    ]
    num_arrays = len(jax.tree.leaves([real.model.params, real.proposer.params]))
    assert num_arrays - len(programs[0].weights) == (layout in ("eagle", "speculators, sharing"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--vocab-size=0"], "vocab_size"),
        (["--vocab-size=9", "--draft=ngram"], "--draft"),
        (["--vocab-size=9", "--topology=v6e:2x2", "--cache-dir=x"], "--cache-dir"),
        (["--model=x", "--process-id=0"], "--coordinator"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(capsys, flags, named):
    assert main(["precompile", *flags]) == 1
    assert named in capsys.readouterr().err


def test_the_guard_names_what_was_compiled_after_warm_up(caplog):
    @jax.jit
    def double(x):
        return 2 * x

    double(np.zeros(1))
    with recompile_guard():
        double(np.ones(1))
        with pytest.raises(RuntimeError, match=r"double.* was compiled after warm-up"):
            double(np.zeros(2))
    with recompile_guard("log") as names:
        thread = threading.Thread(target=double, args=[np.zeros(3)])
        thread.start()
        thread.join()
    double(np.zeros(4))
    (record,) = caplog.records
    assert (names, record.levelno, "double" in record.message) == (["jit(double)"], logging.WARNING, True)
    with pytest.raises(ValueError, match="action"), recompile_guard("ignore"):
        pass


def test_the_guard_outlives_a_library_that_clears_jaxs_listeners():
    triple = jax.jit(lambda x: 3 * x)
    with recompile_guard("log") as names:
        for size in (1, 2):
            jax.monitoring.clear_event_listeners()
            triple(np.zeros(size))
    triple(np.zeros(3))
    assert len(names) == 2
