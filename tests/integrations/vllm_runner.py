"""tpu-inference's own runner, batch and warm-up on a 2 x 2 mesh, around a model that is a table of logits."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.layers.common.attention_metadata import AttentionMetadata
from tpu_inference.runner import compilation_manager, tpu_runner
from tpu_inference.runner.input_batch import CachedRequestState, InputBatch
from tpu_inference.runner.speculative_decoding_manager import SpeculativeDecodingManager

VOCAB, DRAFTS, RANKS, ROWS, DRAFT_ROWS, LOOP_STEPS = 64, 2, 2, 8, 32, 4
MESH = Mesh(np.array(jax.devices()[:4]).reshape(RANKS, 2), ("data", "model"))
# The logits that follow each token. Those after token 0 are flat.
TABLE = np.random.default_rng(0).normal(0, 1.5, (VOCAB, VOCAB)).astype(jnp.bfloat16)
TABLE[0] = 0


def put(array, *spec):
    return jax.device_put(array, NamedSharding(MESH, PartitionSpec(*spec)))


class Runner(tpu_runner.TPUModelRunner):
    def __init__(self, *, speculates=False, logprobs_mode="raw_logprobs", engine_seed=0, table=TABLE):
        self.table, self.requests, self.mesh, self.dp_size, self.rank = table, {}, MESH, RANKS, 0
        self.vocab_size, self.max_num_reqs, self.max_model_len = VOCAB, ROWS, 256
        self.num_reqs_paddings, self.num_logits_paddings, self.arange_cpu = (
            [ROWS],
            [DRAFT_ROWS],
            np.arange(99),
        )
        self.model_config = SimpleNamespace(logprobs_mode=logprobs_mode, max_logprobs=3, dtype=jnp.bfloat16)
        self.scheduler_config = SimpleNamespace(async_scheduling=False)
        self.speculative_config = SimpleNamespace(num_speculative_tokens=DRAFTS) if speculates else None
        self.vllm_config = SimpleNamespace(
            sharding_config=SimpleNamespace(prefill_cp_size=1), parallel_config=None
        )
        self.maybe_forbid_compile, self.aux_output_worker = contextlib.nullcontext(), None
        self.rng_params_for_sampling = put(jax.random.key(engine_seed))
        self.input_batch = InputBatch(
            ROWS, 256, 256, False, VOCAB, [16], speculates, DRAFTS if speculates else 0, dp_size=1
        )
        self.rejection_sampler = tpu_runner.RejectionSampler(MESH)
        self.speculative_decoding_manager = SpeculativeDecodingManager(self)
        self.speculative_decoding_manager.propose_draft_token_ids = mock.Mock()

    # The stock method is compiled once per runner.
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, Runner)

    def add(self, req_id, params, prompt=(1, 2, 3)):
        self.requests[req_id] = CachedRequestState(req_id, list(prompt), params, output_token_ids=[])
        self.input_batch.add_request(self.requests[req_id])
        return self.requests[req_id].output_token_ids

    def warm_up(self):
        manager = object.__new__(compilation_manager.CompilationManager)
        manager.runner, manager._compile_executor, manager._compile_futures = self, None, []
        manager._warmup_tasks = []
        with jax.set_mesh(MESH):
            manager._precompile_sampling()
            if self.speculative_config:
                manager._precompile_rejection_sampler()
                manager._precompile_process_and_extend_logits()
            manager._flush_compilations()

    def layout(self):
        """Deals the requests out to the ranks. Returns their indices by rank, and each one's row."""
        indices = {rank: list(range(rank, self.input_batch.num_reqs, RANKS)) for rank in range(RANKS)}
        return indices, np.array(
            [i % RANKS * (ROWS // RANKS) + i // RANKS for i in range(self.input_batch.num_reqs)]
        )

    def metadata(self):
        return tpu_runner.TPUSupportedSamplingMetadata.from_input_batch(
            MESH,
            self.input_batch,
            ROWS,
            sharding=NamedSharding(MESH, PartitionSpec("data")),
            req_indices_dp=self.layout()[0],
        )

    def states(self):
        return [self.requests[req_id] for req_id in self.input_batch.req_ids]

    def last_tokens(self):  # i32[B]
        tokens = np.zeros(ROWS, np.int32)
        tokens[self.layout()[1]] = [state.get_token_id(state.num_tokens - 1) for state in self.states()]
        return tokens

    def step(self, drafts=None):
        """Runs the runner's sampling for one step. `drafts` maps a request's id to its drafts."""
        (indices, rows), states = self.layout(), self.states()
        scheduled = [[s.get_token_id(s.num_tokens - 1), *(drafts or {}).get(s.req_id, [])] for s in states]
        for state in states:
            state.num_computed_tokens = state.num_tokens - 1
        inputs, spec_metadata = self.last_tokens(), None
        if self.speculative_config:
            inputs, starts = np.zeros((RANKS, DRAFT_ROWS // RANKS), np.int32), []
            for rank, owned in indices.items():
                flat = [token for index in owned for token in scheduled[index]]
                inputs[rank, : len(flat)] = flat
                lengths = [len(scheduled[index]) for index in owned]
                starts += np.cumsum([0, *lengths, *[0] * (ROWS // RANKS - len(owned))]).tolist()
            counts, inputs = np.array([len(tokens) - 1 for tokens in scheduled], np.int32), inputs.ravel()
            req_ids = {rank: [states[index].req_id for index in owned] for rank, owned in indices.items()}
            spec_metadata = self.speculative_decoding_manager.get_spec_decode_metadata(
                counts,
                RANKS,
                indices,
                req_ids,
                np.array(starts),
                ROWS // RANKS,
                DRAFT_ROWS // RANKS,
                ROWS // RANKS,
            )
        return self._sample_from_logits(
            SimpleNamespace(
                num_scheduled_tokens={s.req_id: len(t) for s, t in zip(states, scheduled, strict=True)}
            ),
            None,
            self.metadata(),
            put(inputs, "data"),
            None,
            put(self.table[inputs], "data", "model"),
            None,
            spec_metadata,
            None,
            logits_indices_selector=rows,
            padded_num_reqs=ROWS,
        )

    def loop(self):
        """Runs tpu-inference's on-device loop, which passes one metadata object to every step."""
        zeros = put(np.zeros(ROWS, np.int32), "data")
        attention = AttentionMetadata(zeros, zeros, zeros, zeros, zeros)
        state = tpu_runner.TpuSamplingState(
            put(self.last_tokens(), "data"), zeros == 0, attention, jnp.int32(0)
        )
        # The loop's compiler options are for a TPU.
        no_options = dict.fromkeys(("get_step_fn_compiler_options", "get_sampling_compiler_options"), dict)
        with mock.patch.multiple("tpu_inference.runner.decode_loop", **no_options):
            tokens, _, _, self.rng_params_for_sampling, _, _ = tpu_runner.continue_decode(
                state=put(self.table),
                model_fn=_model,
                compute_logits_fn=_logits,
                sample_fn=tpu_runner.sample,
                mesh=MESH,
                sampling_metadata=self.metadata(),
                init_state=state,
                kv_caches=[],
                max_decode_steps=jnp.int32(LOOP_STEPS),
                static_max_decode_steps=LOOP_STEPS,
                eos_token_id=(VOCAB,),
                padding_token_id=0,
                rng=self.rng_params_for_sampling,
                dp_size=RANKS,
            )
        for request, row in zip(self.states(), self.layout()[1], strict=True):
            request.output_token_ids.extend(np.asarray(tokens)[:, row].tolist())


def _model(table, caches, token_ids, *_, **__):
    return caches, token_ids, None, None


def _logits(table, token_ids, _):
    return table[token_ids]
