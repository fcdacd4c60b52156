"""The text that a drafter learns from: the target's answers, to given prompts or to ones that it writes."""

import contextlib
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import tqdm

from tpu_spec.jobs.files import write_atomically
from tpu_spec.metadata.params import SamplingParams, parse_integer, parse_token_ids
from tpu_spec.runtime.engine import Engine
from tpu_spec.text.tokenizer import Tokenizer
from tpu_spec.training.openings import Opening
from tpu_spec.training.rows import Conversation

Prompts = Sequence[str | Opening]


def prompt_lengths(tokenizer: Tokenizer, prompts: Prompts) -> list[int]:
    """For a prompt that the model has yet to write, returns the room that it gets."""

    @functools.cache
    def length_of(message: str) -> int:
        return len(tokenizer.encode_chat(message))

    # A stray byte is decoded as U+FFFD, which may be encoded as three bytes. In a passage that is rare.
    return [
        length_of(x) if isinstance(x, str) else length_of(x.message("")) + x.max_tokens * (1 if x.task else 3)
        for x in prompts
    ]


def write_corpus(
    engine: Engine, tokenizer: Tokenizer, folder: Path, prompts: Prompts, max_tokens: int, seed: int
) -> list[Conversation]:
    chats = [tokenizer.encode_chat(prompt) for prompt in prompts if isinstance(prompt, str)]
    if openings := [prompt for prompt in prompts if isinstance(prompt, Opening)]:
        starts = [opening.token_ids(tokenizer) for opening in openings]
        writing = [
            {"temperature": 1.1, "min_p": 0.02, "min_tokens": x.min_tokens, "max_tokens": x.max_tokens}
            for x in openings
        ]
        endings = _generate(engine, starts, writing, seed, folder / "prompts.jsonl")
        pairs = zip(openings, endings, strict=True)
        chats += [_written_chat(tokenizer, *pair, engine.max_model_len) for pair in pairs]
    answering = [{"temperature": 0.7, "min_p": 0.1, "max_tokens": max_tokens}] * len(chats)
    answers = _generate(engine, chats, answering, seed, folder / "answers.jsonl")
    return [Conversation(chat + answer, len(chat)) for chat, answer in zip(chats, answers, strict=True)]


def _written_chat(tokenizer: Tokenizer, opening: Opening, ending: list[int], max_model_len: int) -> list[int]:
    """Text can take any number of tokens when it is encoded again, so it is cut until an answer has room."""
    while True:
        chat = tokenizer.encode_chat(opening.message(tokenizer.decode(ending)))
        if len(chat) < max_model_len or not ending:
            return chat
        ending = ending[:-1]


def _read_log(log: Path, num_prompts: int, vocab_size: int) -> dict[int, list[int]]:
    """Takes out the lines that a kill cut short or that a power cut filled with NULs."""
    data, outputs, kept = log.read_bytes() if log.exists() else b"", {}, []
    for line in data.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError, TypeError):
            index, token_ids = json.loads(line.decode("utf-8-sig"))
            index = parse_integer("index", index, high=num_prompts - 1)
            outputs[index] = parse_token_ids("ids", token_ids, vocab_size).tolist()
            kept.append(line + b"\n")
    if sum(map(len, kept)) < len(data):
        with write_atomically(log) as file:
            file.writelines(kept)
    return outputs


def _generate(
    engine: Engine, prompts: list[list[int]], fields: list[dict], seed: int, log: Path
) -> list[list[int]]:
    """Generates what the log does not hold yet, and adds each output to it as it finishes."""
    outputs = _read_log(log, len(prompts), engine.vocab_size)
    missing = [index for index in range(len(prompts)) if index not in outputs]
    params = [SamplingParams(**fields[index], seed=(seed << 32) + index) for index in missing]
    progress = tqdm.tqdm(
        desc=f"Writing {log.stem}", total=len(prompts), initial=len(outputs), smoothing=0, disable=None
    )
    with log.open("a") as file, progress:
        for update in engine.stream([prompts[index] for index in missing], params):
            if update.output:
                outputs[missing[update.request_id]] = update.output.token_ids
                print(
                    json.dumps([missing[update.request_id], update.output.token_ids]), file=file, flush=True
                )
                progress.update()
    return [outputs[index] for index in range(len(prompts))]
