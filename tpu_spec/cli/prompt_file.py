"""Reads a file of prompts: JSON Lines, each an object with a "prompt"."""

from pathlib import Path

from tpu_spec.jobs.json_lines import read_lines


def read_prompts(path: Path) -> list[str]:
    prompts = []
    for line in read_lines(path):
        try:
            prompts.append(line.parse().get("prompt"))
            if not isinstance(prompts[-1], str):
                raise ValueError('It must have a text under "prompt".')
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return list(map(str, prompts))
