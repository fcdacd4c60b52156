"""The flags that describe an engine and a request. One that is not given keeps the library's default."""

import argparse
import dataclasses
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tpu_spec.compilation import compile_cache
from tpu_spec.core.call import LOGPROBS_MODES, METHODS
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import PARAMETERS, SamplingParams, parse_integer
from tpu_spec.models.generation_config import GENERATION_CONFIGS
from tpu_spec.models.weights import DTYPES
from tpu_spec.runtime import devices
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.sampler.backends.choice import IMPLEMENTATIONS

MODEL_HELP = "a Hugging Face Hub name or a folder"
DRAFT_HELP = "a draft head's or a smaller model's name or folder; ngram; suffix; suffix+NAME for both; mtp"
_LOADING_OPTIONS = ("draft_config", "dtype", "tensor_parallel_size", "generation_config")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None


JSON_VALUE: dict[str, Any] = {"type": _json, "metavar": "JSON"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add("--draft", help=f"{DRAFT_HELP}; or none (default)")
    add(
        "--num-speculative-tokens",
        "-k",
        type=parse_k,
        metavar="K",
        help="drafts per step (default 4), or auto",
    )
    add("--method", choices=METHODS, help="how drafts are verified (default coupled)")
    parser.add_argument(
        "--generation-config",
        choices=GENERATION_CONFIGS,
        help="auto (default) takes sampling defaults from generation_config.json; vllm takes none",
    )
    add_other_engine_flags(parser)


def add_other_engine_flags(parser: argparse.ArgumentParser) -> None:
    """All but --draft, -k and --method, of which a benchmark takes several values."""
    add = parser.add_argument_group("engine").add_argument
    add("--draft-config", **JSON_VALUE, help="settings that replace the draft's own")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, bfloat16 elsewhere")
    add("--max-model-len", type=int, metavar="N", help="most tokens in prompt and output (default 2048)")
    add("--max-num-seqs", type=int, metavar="N", help="requests at once (default 8, or 1 for one prompt)")
    add("--min-batch-bucket", type=int, metavar="N", help="the smallest batch that is compiled (default 1)")
    add("--num-blocks", type=int, metavar="N", help="in the KV cache (default: enough for every request)")
    add("--block-size", type=int, metavar="N", help="tokens per KV block (default 16, or what a TPU needs)")
    add("--prefill-chunk-size", type=int, metavar="N", help="tokens per pass (default 512; 64 on a CPU)")
    add("--max-prefill-seqs", type=int, metavar="N", help="prompts that share a pass (default 8; 1 on a CPU)")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="on by default")
    add("--num-steps", type=int, metavar="N", help="steps on the device per host call (default 8)")
    add("--implementation", choices=IMPLEMENTATIONS, help="the sampler (default: the device's fastest)")
    add("--logprobs-mode", choices=LOGPROBS_MODES, help="default raw")
    add("--return-sampling-mask", action="store_const", const=True, help="give each token's kept set")
    add(
        "--thinking-tags",
        **JSON_VALUE,
        help='default \'["<think>", "</think>"]\' if they are tokens; [] for none',
    )
    add("--capacities", **JSON_VALUE, help="room per request, as in '{\"max_logprobs\": 64}'")
    add("--cache-dir", metavar="FOLDER", help="for compiled programs (default ~/.cache/tpu-spec)")
    add("--tensor-parallel-size", type=int, metavar="N", help="chips to spread the model over (default 1)")

    add = parser.add_argument_group("several hosts, each of which runs the same command").add_argument
    add("--coordinator", metavar="HOST:PORT", help="the first host's address")
    add("--num-processes", type=int, metavar="N", help="how many hosts there are")
    add("--process-id", type=int, metavar="I", help="this host's number, from 0")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    by_type: dict[Any, dict[str, Any]] = {
        float: {"type": float, "metavar": "X"},
        int: {"type": int, "metavar": "N"},
        bool: {"action": argparse.BooleanOptionalAction},
        str: {"action": "append", "metavar": "TEXT"},
        Sequence[int]: {"type": _ids, "metavar": "IDS"},
    }
    for name, parameter in PARAMETERS.items():
        form = by_type.get(parameter.value_type, JSON_VALUE)
        add(f"--{name.replace('_', '-')}", help=parameter.help, **form)


def join_hosts(arguments: argparse.Namespace) -> None:
    """Waits for the other hosts, if there are any. It must come before JAX uses a device."""
    names = ("coordinator", "num_processes", "process_id")
    if not (values := given(arguments, names)):
        return
    if len(values) < len(names):
        raise ValueError("--coordinator, --num-processes and --process-id go together. Give all three.")
    if not re.fullmatch(r".+:\d+", arguments.coordinator):
        raise ValueError(f"--coordinator must be HOST:PORT, not {arguments.coordinator!r}.")
    count = parse_integer("--num-processes", arguments.num_processes, low=1)
    own_id = parse_integer("--process-id", arguments.process_id, high=count - 1)
    devices.join_hosts(arguments.coordinator, count, own_id)


def engine_options(arguments: argparse.Namespace, *, needs_draft: bool = True) -> dict[str, Any]:
    """Returns the keyword arguments of `Engine.from_pretrained`."""
    options = given(arguments, [*(x.name for x in dataclasses.fields(EngineConfig)), *_LOADING_OPTIONS])
    if "capacities" in options:
        known = [field.name for field in dataclasses.fields(Capacities)]
        if not isinstance(options["capacities"], dict) or options["capacities"].keys() - known:
            raise ValueError(f"--capacities must be a JSON object with some of: {', '.join(known)}.")
        options["capacities"] = Capacities(**options["capacities"])
    if (draft := parse_draft(arguments.draft)) is not None:
        options["draft"] = draft
    elif needs_draft and (unused := options.keys() & {"method", "num_speculative_tokens"}):
        warnings.warn(f"--{min(unused).replace('_', '-')} has no effect without --draft.", stacklevel=2)
    return {"cache_dir": compile_cache.default_folder()} | options


def parse_draft(text: str | None) -> str | list[str] | None:
    """A folder's name may hold a plus sign, so only one beside "suffix" joins two drafters."""
    if text is None or text == "none":
        return None
    both = re.fullmatch(r"suffix[+,](.+)|(.+)[+,]suffix", text)
    return ["suffix", both[1] or both[2]] if both else text


def parse_k(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither an integer nor auto") from None


def sampling_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `SamplingParams` that were given, once they are known to be valid."""
    fields = given(arguments, PARAMETERS)
    SamplingParams(**fields)
    return fields


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of token ids, such as 1,2,3") from None
