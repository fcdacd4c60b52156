"""Compiles every program into the cache. Give it the flags that you will serve with."""

import argparse
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax

from tpu_spec.cli import flags
from tpu_spec.cli.compile_report import Deployment, print_table
from tpu_spec.compilation import compile_cache, topology
from tpu_spec.compilation.precompile import compile_each
from tpu_spec.metadata.layout import Capacities
from tpu_spec.models.weights import resolve_dtype
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.devices import tensor_parallel_mesh
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.programs import Program, Programs
from tpu_spec.runtime.sampler_programs import compile_by_calling, sampler_programs

_SAMPLER_OPTIONS = {
    *("num_speculative_tokens", "method", "max_num_seqs", "min_batch_bucket"),
    *("dtype", "implementation", "logprobs_mode", "capacities", "cache_dir"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        metavar="SLICE",
        help="only check, without weights or a TPU, that it compiles and fits there; as in v6e:2x2",
    )
    subject = parser.add_mutually_exclusive_group(required=True).add_argument
    subject("--model", help=flags.MODEL_HELP)
    subject("--vocab-size", type=int, metavar="V", help="compile the sampler alone; with -k, verify too")
    flags.add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = flags.engine_options(arguments, needs_draft=arguments.model is not None)
    if arguments.topology and (arguments.cache_dir or arguments.coordinator):
        raise ValueError("--topology only checks, on this host. Leave out --cache-dir and --coordinator.")
    if arguments.model is None and (unused := options.keys() - _SAMPLER_OPTIONS):
        raise ValueError(f"--{min(unused).replace('_', '-')} is for a model, not for --vocab-size.")
    if arguments.topology:
        return 0 if _check_deployment(arguments, options) else 1

    flags.join_hosts(arguments)
    if arguments.model:
        _compile_engines(arguments.model, options)
    else:
        programs = _sampler_programs(arguments.vocab_size, options, jax.default_backend())
        with compile_cache.using(options["cache_dir"]):
            print_table(compile_each([*programs], lambda name: compile_by_calling(programs[name])))
    print(f"The cache is in {options['cache_dir']}.")
    return 0


def _config(options: Mapping[str, Any]) -> EngineConfig:
    names = {field.name for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in options.items() if name in names})


def _load(model: str, options: Mapping[str, Any], **where: Any) -> Any:
    return load_pretrained(model, *map(options.get, ("draft", "draft_config", "dtype")), **where)


def _compile_engines(model: str, options: Mapping[str, Any]) -> None:
    config = _config(options)
    mesh = tensor_parallel_mesh(options.get("tensor_parallel_size", 1))
    print(f"Loading {model}", file=sys.stderr)
    with compile_cache.using(config.cache_dir):
        target, proposer, *_ = _load(model, options, mesh=mesh)
    # `generate` has one slot for a single prompt, unless it is told otherwise.
    for slots in [config.max_num_seqs] if "max_num_seqs" in options else [config.max_num_seqs, 1]:
        engine = Engine(target, proposer=proposer, **vars(dataclasses.replace(config, max_num_seqs=slots)))
        programs = engine.precompile(progress=True)
        print(f"max_num_seqs={slots}, max_model_len={engine.max_model_len}")
        print_table(programs)


def _sampler_programs(vocab_size: int, options: Mapping[str, Any], platform: str) -> dict[str, Program]:
    defaults = {"num_speculative_tokens": 0, "min_batch_bucket": 8, "capacities": Capacities()}
    return sampler_programs(
        vocab_size, resolve_dtype(options.get("dtype"), platform), _config({**defaults, **options})
    )


def _check_deployment(arguments: argparse.Namespace, options: Mapping[str, Any]) -> bool:
    chips, config = topology.describe_chips(arguments.topology), _config(options)
    mesh = tensor_parallel_mesh(options.get("tensor_parallel_size", 1), chips)
    deployment = Deployment(arguments.topology, chips, mesh)
    if arguments.model is None:
        return deployment.check(_sampler_programs(arguments.vocab_size, options, "tpu"))
    target, proposer, *_ = _load(arguments.model, options, mesh=mesh, shapes_for="tpu")
    step = FusedStep(target, proposer, config.for_model(target, "tpu"))
    return deployment.check_engine(Programs(step))
