"""`tpu-spec precompile`."""

import argparse
import dataclasses
import math
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tpu_spec.cli import flags
from tpu_spec.metadata.layout import Capacities
from tpu_spec.models.parallel import num_chips
from tpu_spec.runtime import compile_cache, topology
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.devices import tensor_parallel_mesh
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.loading import load_pretrained, resolve_dtype
from tpu_spec.runtime.precompile import CompiledProgram, compile_each
from tpu_spec.runtime.programs import Program, Programs, mesh_sharding
from tpu_spec.runtime.sampler_programs import compile_by_calling, sampler_programs

_SAMPLER_OPTIONS = {
    *("num_speculative_tokens", "method", "max_num_seqs", "min_batch_bucket"),
    *("dtype", "implementation", "logprobs_mode", "capacities", "cache_dir"),
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "precompile",
        help="fill the compilation cache, or check a deployment without a TPU",
        description="Compiles every program into the cache. Give it the flags that you will serve with.",
    )
    parser.add_argument(
        "--topology",
        metavar="SLICE",
        help="only check, without weights or a TPU, that it compiles and fits there; as in v6e:2x2",
    )
    subject = parser.add_mutually_exclusive_group(required=True).add_argument
    subject("--model", help=flags.MODEL_HELP)
    subject("--vocab-size", type=int, metavar="V", help="compile the sampler alone; with -k, verify too")
    flags.add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = flags.engine_options(arguments, needs_draft=arguments.model is not None)
    if arguments.topology and (arguments.cache_dir or arguments.coordinator):
        raise ValueError("--topology only checks, on this host. Leave out --cache-dir and --coordinator.")
    if arguments.model is None and (unused := options.keys() - _SAMPLER_OPTIONS):
        raise ValueError(f"--{min(unused).replace('_', '-')} is for a model, not for --vocab-size.")
    if arguments.topology:
        return _check_deployment(arguments, options)

    flags.join_hosts(arguments)
    warnings.simplefilter("ignore", compile_cache.StaleCacheWarning)  # adding to the cache is the purpose
    if arguments.model:
        _compile_engines(arguments.model, options)
    else:
        programs = _sampler_programs(arguments.vocab_size, options, jax.default_backend())
        with compile_cache.using(options["cache_dir"]):
            _print_table(
                compile_each([*programs], lambda name: compile_by_calling(programs[name]), progress=True)
            )
    print(f"The cache is in {options['cache_dir']}.")
    return 0


def _config(options: Mapping[str, Any]) -> EngineConfig:
    names = {field.name for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in options.items() if name in names})


def _load(model: str, options: Mapping[str, Any], **where: Any) -> Any:
    return load_pretrained(model, *map(options.get, ("draft", "draft_config", "dtype")), **where)


def _compile_engines(model: str, options: Mapping[str, Any]) -> None:
    config = _config(options)
    mesh = tensor_parallel_mesh(options.get("tensor_parallel_size", 1), config.implementation)
    print(f"Loading {model}", file=sys.stderr)
    with compile_cache.using(config.cache_dir):
        target, proposer, *_ = _load(model, options, mesh=mesh)
    # `generate` has one slot for a single prompt, unless it is told otherwise.
    for slots in [config.max_num_seqs] if "max_num_seqs" in options else [config.max_num_seqs, 1]:
        engine = Engine(target, proposer=proposer, **vars(dataclasses.replace(config, max_num_seqs=slots)))
        programs = engine.precompile(progress=True)
        print(f"max_num_seqs={slots}, max_model_len={engine.max_model_len}")
        _print_table(programs)


def _sampler_programs(vocab_size: int, options: Mapping[str, Any], platform: str) -> dict[str, Program]:
    defaults = {"num_speculative_tokens": 0, "min_batch_bucket": 8, "capacities": Capacities()}
    return sampler_programs(
        vocab_size, resolve_dtype(options.get("dtype"), platform), _config({**defaults, **options})
    )


def _check_deployment(arguments: argparse.Namespace, options: Mapping[str, Any]) -> int:
    chips, config = topology.describe_chips(arguments.topology), _config(options)
    mesh = tensor_parallel_mesh(options.get("tensor_parallel_size", 1), config.implementation, chips)
    capacity, where = (
        topology.hbm_bytes(chips[0]),
        f"{num_chips(mesh)} of the {len(chips)} devices of {arguments.topology}",
    )

    def does_not_fit(need: str) -> int:
        print(
            f"It does not fit {where}: each needs {need}, and has {_size(capacity)}."
            " Raise --tensor-parallel-size, or lower --num-blocks, --max-num-seqs or --max-model-len."
        )
        return 1

    with topology.compiling_for(chips[0], mesh) as sharding:
        programs: Any
        if arguments.model is None:
            programs = _sampler_programs(arguments.vocab_size, options, "tpu")
            names = [*programs]
        else:
            target, proposer, *_ = _load(arguments.model, options, mesh=mesh, shapes_for="tpu")
            programs = Programs(FusedStep(target, proposer, config.for_context(target.context_length)))
            names, weights, state = (
                programs.names,
                _bytes_per_chip(programs.weights),
                _bytes_per_chip(programs.state),
            )
            print(
                f"Each device holds {_size(weights)} of weights, and {_size(state)} of KV cache and requests."
            )
            if weights + state > capacity:
                return does_not_fit(f"at least {_size(weights + state)}")
        try:
            compiled = compile_each(names, lambda name: programs[name].compile(sharding), progress=True)
        except jax.errors.JaxRuntimeError as error:
            reason = " ".join(str(error).split()[:60])
            if used := re.search(r"RESOURCE_EXHAUSTED.*hbm", reason, re.IGNORECASE):
                return does_not_fit(f"more ({used.string})")
            raise ValueError(f"It does not compile for {arguments.topology}: {reason}") from None
    _print_table(compiled)
    need = max(program.total_bytes for program in compiled)
    if need > capacity:
        return does_not_fit(_size(need))
    print(f"It compiles and fits {where}: each needs {_size(need)}, and has {_size(capacity)}.")
    return 0


def _bytes_per_chip(arrays: Any) -> int:
    def part(array: Any) -> Sequence[int]:
        return sharding.shard_shape(array.shape) if (sharding := mesh_sharding(array)) else array.shape

    return sum(math.prod(part(array)) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _print_table(programs: Sequence[CompiledProgram]) -> None:
    print(f"{'program':<24}{'seconds':>9}{'temporaries':>13}{'memory':>11}")
    for name, seconds, temporary, total in programs:
        print(f"{name:<24}{seconds:>9.1f}{_size(temporary):>13}{_size(total):>11}")
    print()


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
