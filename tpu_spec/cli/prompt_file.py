"""Reads a file of prompts: JSON Lines, each an object with a "prompt"."""

import codecs
import json
from pathlib import Path


def read_prompts(path: Path) -> list[str]:
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    prompts = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}, is not JSON: {error}") from None
        if not isinstance(record, dict) or not isinstance(record.get("prompt"), str):
            raise ValueError(f'{path}, line {number}, must be an object with a text under "prompt".')
        prompts.append(record["prompt"])
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return prompts
