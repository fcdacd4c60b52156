"""The text that a drafter learns from: the target's answers, to given prompts or to ones that it writes."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import tqdm

from tpu_spec.jobs.files import write_atomically
from tpu_spec.metadata.params import SamplingParams, parse_integer, parse_token_ids
from tpu_spec.runtime.engine import Engine
from tpu_spec.text.tokenizer import Tokenizer
from tpu_spec.training.rows import Conversation

MAX_PROMPT_TOKENS = 80
# The model completes these into user messages. They are model-written, and span the usual kinds of request.
_OPENINGS = (
    *(
        "What",
        "What is the",
        "What are some",
        "Who",
        "Who was the",
        "When did",
        "Where",
        "Which",
        "Why do",
        "Is it",
    ),
    *(
        "How do I",
        "How does",
        "How many",
        "Can you",
        "Could you help me",
        "I need",
        "I am",
        "My friend",
        "Please",
    ),
    *(
        "Explain",
        "Describe",
        "Compare",
        "List",
        "Give me",
        "Suggest",
        "Tell me about",
        "Discuss the",
        "Create a",
    ),
    *(
        "Write a",
        "Write a short story about",
        "Write an email",
        "Write an article about",
        "Imagine",
        "You are a",
    ),
    *("Write a Python function", "Implement", "Fix this code:\n", "Solve", "Calculate", "Find the", "If a"),
    *("A shop sells", "There are", "A farmer has", "Maria buys", "In a class of", "Tom is twice"),
    *(
        "Translate this into English:",
        "Translate this sentence",
        "Rewrite this:",
        "Classify",
        "Correct this:",
    ),
    *("Summarize this news story:\n", "Summarize this text:\n", "Give the main points of this report:\n"),
    *("Read the passage and answer the question.\nPassage:", "Here is some background. The", "In 19"),
)


def prompt_lengths(tokenizer: Tokenizer, prompts: Sequence[str] | int) -> list[int]:
    """For prompts that the model has yet to write, returns the most tokens that one may need."""
    if isinstance(prompts, int):  # a stray byte is decoded as U+FFFD, which may be encoded as three bytes
        return [max(prompt_lengths(tokenizer, _OPENINGS)) + 3 * MAX_PROMPT_TOKENS]
    return [len(tokenizer.encode_chat(prompt)) for prompt in prompts]


def write_corpus(
    engine: Engine,
    tokenizer: Tokenizer,
    folder: Path,
    prompts: Sequence[str] | int,
    max_tokens: int,
    seed: int,
) -> list[Conversation]:
    """`prompts` may be a number, for the model to write that many."""
    if isinstance(prompts, int):
        openings = [_OPENINGS[index % len(_OPENINGS)] for index in range(prompts)]
        starts = [tokenizer.encode_unfinished_message(opening) for opening in openings]
        writing = {"temperature": 1.1, "min_p": 0.02, "min_tokens": 4, "max_tokens": MAX_PROMPT_TOKENS}
        endings = _generate(engine, starts, writing, seed, folder / "prompts.jsonl")
        pairs = zip(openings, endings, strict=True)
        chats = [_written_chat(tokenizer, *pair, engine.max_model_len) for pair in pairs]
    else:
        chats = [tokenizer.encode_chat(prompt) for prompt in prompts]
    answering = {"temperature": 0.7, "min_p": 0.1, "max_tokens": max_tokens}
    answers = _generate(engine, chats, answering, seed, folder / "answers.jsonl")
    return [Conversation(chat + answer, len(chat)) for chat, answer in zip(chats, answers, strict=True)]


def _written_chat(tokenizer: Tokenizer, opening: str, ending: list[int], max_model_len: int) -> list[int]:
    """Text can take any number of tokens when it is encoded again, so it is cut until an answer has room."""
    while len(chat := tokenizer.encode_chat(opening + tokenizer.decode(ending))) >= max_model_len and ending:
        ending = ending[:-1]
    return chat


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
    engine: Engine, prompts: list[list[int]], fields: dict, seed: int, log: Path
) -> list[list[int]]:
    """Generates what the log does not hold yet, and adds each output to it as it finishes."""
    outputs = _read_log(log, len(prompts), engine.vocab_size)
    missing = [index for index in range(len(prompts)) if index not in outputs]
    params = [SamplingParams(**fields, seed=(seed << 32) + index) for index in missing]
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
