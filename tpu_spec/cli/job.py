"""`tpu-spec generate --input --output`: a file of requests, of which a rerun does only what is missing."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tqdm

from tpu_spec.cli.job_request import read_request, with_defaults
from tpu_spec.cli.job_results import Results
from tpu_spec.cli.json_lines import Line, read_lines
from tpu_spec.runtime.devices import check_same_on_every_host, from_first_host
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.outputs import RequestOutput

_NO_OUTPUT = dataclasses.asdict(
    RequestOutput(
        prompt_token_ids=[],
        token_ids=[],
        text="",
        finish_reason="error",
        error=None,
        num_target_steps=0,
        drafted_by_position=[],
        accepted_by_position=[],
        logprobs=None,
    )
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    defaults: Mapping[str, Any]  # for the fields that a line leaves out
    model: str
    engine_options: Mapping[str, Any]

    def run(self, source: Path, output: Path | None, load_engine: Callable[[], Engine]) -> None:
        """Everything about the files is checked before the wait for the model."""
        if output and output.exists() and source.exists() and output.is_file() and output.samefile(source):
            raise ValueError(f"--input and --output are both {output}. Choose another --output.")
        if jax.process_index():  # every host runs every request, and the first keeps the results
            output = Path(os.devnull)
        with _as_file(source) as path, contextlib.closing(Results(output)) as results:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            check_same_on_every_host("The input or a sampling flag", repr((digest, self.defaults)))
            num_requests = self._compare(path, source, output, results)
            done = set(from_first_host(np.array([*results.earlier], np.int32)).tolist())
            num_failed = sum(result.has_failed for result in results.earlier.values())
            speed = ""
            if len(done) < num_requests:
                engine = load_engine()
                started = time.perf_counter()
                missing = (entry for entry in enumerate(read_lines(path)) if entry[0] not in done)
                with tqdm.tqdm(total=num_requests, initial=len(done), unit="request", disable=None) as bar:
                    for index, line, fields in self._answer(engine, missing):
                        has_failed = bool(fields["error"])
                        results.write(index, self._fingerprint(line, has_failed), fields)
                        num_failed += has_failed
                        bar.update()
                stats = engine.stats()
                speed = (
                    f"; {stats.num_output_tokens / (time.perf_counter() - started):.1f} tokens/s,"
                    f" {stats.tokens_per_step:.2f} tokens per target step,"
                    f" {stats.num_preemptions} preemptions"
                )
        print(
            f"{num_requests} requests: {len(done)} from an earlier run, {num_failed} failed{speed}",
            file=sys.stderr,
        )

    def _compare(self, path: Path, source: Path, output: Path | None, results: Results) -> int:
        """Counts the requests. An error is forgotten once its line or an option has changed."""
        unmatched, count = dict(results.earlier), 0
        for count, line in enumerate(read_lines(path), start=1):
            result = unmatched.get(count - 1)
            if result and result.fingerprint == self._fingerprint(line, result.has_failed):
                del unmatched[count - 1]
        if count == 0:
            raise ValueError(f"{source} holds no requests.")
        if others := [index for index, result in unmatched.items() if not result.has_failed]:
            raise ValueError(
                f"{output} answers request {min(others)} of another input, model or sampling flags."
                " Delete it, or choose another --output."
            )
        results.forget(unmatched.keys())
        return count

    def _fingerprint(self, line: Line, has_failed: bool) -> str:
        try:
            request: Any = with_defaults(line.parse(), self.defaults)
        except ValueError:
            request = line.text
        # An error names its line, and a higher limit may mend it.
        cause = (line.number, self.engine_options) if has_failed else ()
        text = json.dumps([request, self.model, cause], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _answer(
        self, engine: Engine, lines: Iterator[tuple[int, Line]]
    ) -> Iterator[tuple[int, Line, dict[str, Any]]]:
        """Yields results as they finish. It reads only far enough ahead to keep every slot busy."""
        pending: dict[int, tuple[Line, Any]] = {}
        while True:
            while len(pending) < 2 * engine.max_num_seqs and (entry := next(lines, None)):
                (index, line), own_id = entry, None
                try:
                    record = with_defaults(line.parse(), self.defaults)
                    own_id = record.get("id")
                    prompt, params, grammar = read_request(record, engine)
                    engine.add_request(index, prompt, params, grammar=grammar)
                    pending[index] = line, own_id
                except ValueError as error:
                    yield index, line, _result(line, own_id, _NO_OUTPUT | {"error": str(error)})
            if not pending:
                return
            for update in engine.step():
                if update.output:
                    line, own_id = pending.pop(update.request_id)
                    yield update.request_id, line, _result(line, own_id, dataclasses.asdict(update.output))


def _result(line: Line, own_id: Any, output: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": own_id, **output, "error": output["error"] and f"Line {line.number}: {output['error']}"}


@contextlib.contextmanager
def _as_file(source: Path) -> Iterator[Path]:
    """The input is read twice, which a pipe does not allow."""
    if source.is_file():
        yield source
        return
    opened: Any = contextlib.nullcontext(sys.stdin.buffer) if str(source) == "-" else source.open("rb")
    with opened as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
