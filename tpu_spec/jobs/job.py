"""`tpu-spec generate --input --output`: a file of requests, of which a rerun does only what is missing."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tqdm

from tpu_spec.jobs.files import naming
from tpu_spec.jobs.identity import JobIdentity
from tpu_spec.jobs.json_lines import Line, read_lines
from tpu_spec.jobs.openai_request import from_openai, is_batch_line
from tpu_spec.jobs.openai_response import Responder, error_response
from tpu_spec.jobs.request import read_request
from tpu_spec.jobs.results import Results
from tpu_spec.models.identity import spellings
from tpu_spec.models.settings import Settings
from tpu_spec.runtime.devices import check_same_on_every_host, from_first_host, is_first_host
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.intake import derived_seed
from tpu_spec.runtime.outputs import RequestOutput

_MAX_ERROR_CHARS = 1000  # an error may quote a value of any size
_IF_ASKED_FOR = ("outputs", "prompt_logprobs", "sampling_mask")
_NO_OUTPUT = RequestOutput(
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


def run_job(job: JobIdentity, source: Path, output: Path | None, load_engine: Callable[[], Engine]) -> None:
    """Everything about the files is checked before the model is loaded."""
    if output and output.exists() and source.exists() and output.is_file() and output.samefile(source):
        raise ValueError(f"--input and --output are both {output}. Choose another --output.")
    if not is_first_host():  # every host runs every request, and the first keeps the results
        output = Path(os.devnull)
    with _as_file(source) as path, contextlib.closing(Results(output)) as results:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        check_same_on_every_host("The input or a sampling flag", repr((digest, job.defaults)))
        num_requests = _compare(job, path, source, output, results)
        done = set(from_first_host(np.array([*results.earlier], np.int32)).tolist())
        errors = {index: result.error for index, result in results.earlier.items() if result.error}
        speed = ""
        if len(done) < num_requests:
            engine, settings = load_engine(), job.settings
            check_same_on_every_host("The model", repr((settings.checkpoint, settings.generation_config)))
            engine.precompile(progress=True)
            started = time.perf_counter()
            missing = (entry for entry in enumerate(read_lines(path)) if entry[0] not in done)
            with tqdm.tqdm(total=num_requests, initial=len(done), unit="request", disable=None) as bar:
                for index, line, fields in _answer(engine, missing, job):
                    results.write(index, job.fingerprint(line, bool(fields["error"])), settings, fields)
                    if fields["error"]:
                        errors[index] = fields["error"]
                    bar.update()
            stats = engine.stats()
            speed = (
                f"; {stats.num_output_tokens / (time.perf_counter() - started):.1f} tokens/s,"
                f" {stats.tokens_per_step:.2f} tokens per target step,"
                f" {stats.num_preemptions} preemptions"
            )
    summary = f"{num_requests} requests: {len(done)} from an earlier run, {len(errors)} failed{speed}"
    if 0 < len(errors) < num_requests:
        print(f"The first failure: {errors[min(errors)]}", file=sys.stderr)
    print(summary, file=sys.stderr)
    if len(errors) == num_requests:
        raise ValueError(f"Every request failed. {errors[0]}")


def seed_of_line(seed: int, index: int) -> int:
    return derived_seed(seed, index, b"line")


def _compare(job: JobIdentity, path: Path, source: Path, output: Path | None, results: Results) -> int:
    """Counts the requests, and forgets the errors that are to be tried again."""
    if conflict := job.conflict(results.runs, read_lines(path)):
        raise ValueError(f"{output} {conflict}, or choose another --output.")
    # The runs that recorded a name had this very checkpoint, wherever it was then.
    models = [job.model, *(run.model for run in results.runs if run.model)]
    model_names = [*dict.fromkeys([*models, *(name for model in set(models) for name in spellings(model))])]
    unmatched, count = dict(results.earlier), 0
    for count, line in enumerate(read_lines(path), start=1):
        if (result := unmatched.get(count - 1)) and job.answers(result, line, model_names):
            del unmatched[count - 1]
    if count == 0:
        raise ValueError(f"{source} holds no requests.")
    if others := [index for index, result in unmatched.items() if not result.error]:
        raise ValueError(
            f"{output} answers request {min(others)} of another input, model or sampling flags."
            " Delete it, or choose another --output."
        )
    results.forget(unmatched.keys())
    return count


def _answer(
    engine: Engine, lines: Iterator[tuple[int, Line]], job: JobIdentity
) -> Iterator[tuple[int, Line, dict[str, Any]]]:
    """Yields results as they finish. It reads only far enough ahead to keep every slot busy."""
    pending: dict[int, tuple[Line, dict[str, Any], Responder | None]] = {}
    defaults = job.defaults
    while True:
        while len(pending) < 2 * engine.max_num_seqs and (entry := next(lines, None)):
            (index, line), record = entry, {}
            try:
                record = line.parse()
                own = from_openai(record)
                seeding = {"seed": seed_of_line(defaults["seed"], index)} if "seed" in defaults else {}
                prompt, params, grammar = read_request(own, {**defaults, **seeding}, engine)
                responder = Responder.of(record, params, engine) if is_batch_line(record) else None
                engine.add_request(index, prompt, params, grammar=grammar, cache_salt=_cache_salt(own))
                pending[index] = line, _labels(record), responder
            except Exception as error:  # whatever one line raises, the others go on
                message = str(error) if isinstance(error, ValueError) else ""
                failure = dataclasses.replace(_NO_OUTPUT, error=message or f"{type(error).__name__}: {error}")
                fields = _labels(record) | _fields(line, failure)
                if is_batch_line(record):
                    fields["response"] = error_response(fields["error"], was_refused=bool(message))
                yield index, line, fields
        if not pending:
            return
        for update in engine.step():
            if update.output:
                line, labels, responder = pending.pop(update.request_id)
                fields = labels | _fields(line, update.output)
                if responder and fields["error"]:
                    fields["response"] = error_response(fields["error"], was_refused=False)
                elif responder:
                    fields["response"] = responder.response(update.output, job.model)
                yield update.request_id, line, fields


def _cache_salt(request: Mapping[str, Any]) -> str:
    """Lines without a salt share cached work with each other, and with no line that has one."""
    salt = Settings(request, "It").checked("cache_salt", "", "a text", lambda x: x and isinstance(x, str))
    return hashlib.sha256(ascii(salt).encode()).hexdigest()


def _labels(record: Mapping[str, Any]) -> dict[str, Any]:
    custom_id = record.get("custom_id")
    return {"id": record.get("id")} | ({} if custom_id is None else {"custom_id": custom_id})


def _fields(line: Line, output: RequestOutput) -> dict[str, Any]:
    samples = output.outputs if len(output.outputs) > 1 else []
    fields = dataclasses.asdict(dataclasses.replace(output, outputs=samples), dict_factory=_worth_writing)
    for sample in fields.get("outputs", ()):
        del sample["prompt_token_ids"]
    if error := next((sample.error for sample in (output, *samples) if sample.error), None):
        fields["error"] = f"Line {line.number}: {' '.join(error[:_MAX_ERROR_CHARS].splitlines())}"
    return fields


def _worth_writing(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A job's weights never change, so they have no versions."""
    return {name: x for name, x in fields if name != "weights_versions" and (x or name not in _IF_ASKED_FOR)}


@contextlib.contextmanager
def _as_file(source: Path) -> Iterator[Path]:
    """The input is read twice, which a pipe does not allow."""
    if source.is_file():
        yield source
        return
    opened: Any = contextlib.nullcontext(sys.stdin.buffer) if str(source) == "-" else source.open("rb")
    with opened as pipe, tempfile.NamedTemporaryFile(buffering=0) as copy:
        with naming(path := Path(copy.name)), path.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield path
