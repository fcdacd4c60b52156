"""The host's record of one request: it follows the device's reports, and decides how the request ended."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.results import Logprobs, VerifyOutput
from tpu_spec.runtime.grammar import Grammar
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate, TokenLogprobs
from tpu_spec.runtime.stats import EngineStats
from tpu_spec.runtime.text_stream import TextStream

_ERRORS = {
    Status.NAN_LOGITS: "The model's logits held a NaN.",
    Status.NO_TOKEN_LEFT: "The grammar, allowed_token_ids, bad_words_token_ids and logit_bias left no token.",
    Status.HISTORY_FULL: "The output outgrew Capacities.max_distinct_output_tokens.",
}


class Generation:
    def __init__(
        self,
        request_id: Hashable,
        prompt: np.ndarray,  # i32[T]
        params: SamplingParams,  # with `max_tokens` and `seed` set
        *,
        pack: Callable[[Sequence[int]], HostBatch],  # the parameters as arrays, after this output
        eos_token_ids: Sequence[int],
        num_drafts: int,
        text: TextStream | None,
        grammar: Grammar | None,
        extra_inputs: Mapping[str, np.ndarray],
    ) -> None:
        self.request_id, self.prompt, self.params = request_id, prompt, params
        self.grammar, self.extra_inputs = grammar, extra_inputs
        self._pack = pack
        self._packed: HostBatch | None = pack(())  # now, since packing is what checks the capacities
        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._text = text
        self.token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._num_target_steps = 0
        self._drafted, self._accepted = np.zeros((2, num_drafts), int)
        self._num_updated = 0
        self._finish_reason: str | None = None
        self._error: str | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + (self.params.max_tokens or 0)

    @property
    def is_finished(self) -> bool:
        return self._finish_reason is not None

    def fail(self, error: str) -> None:
        self._finish_reason, self._error = "error", error

    def abort(self) -> None:
        self._finish_reason = self._finish_reason or "abort"

    def take_inputs(self) -> tuple[np.ndarray, HostBatch]:
        """Returns the tokens to prefill, which are all but the newest output, and the parameters there."""
        output, packed, self._packed = self.token_ids[:-1], self._packed, None
        return np.concatenate([self.prompt, np.array(output, np.int32)]), packed or self._pack(output)

    def record(self, steps: VerifyOutput, stats: EngineStats) -> None:
        """Takes this request's part of a report: NumPy arrays with a leading axis of steps."""
        first_new = len(self.token_ids)
        for step in np.flatnonzero(steps.num_sampled | steps.status).tolist():
            if self.is_finished:  # by a stop string, which the device cannot see
                break
            num_sampled, num_before = int(steps.num_sampled[step]), len(self.token_ids)
            for place in range(num_sampled):
                if not self.is_finished:
                    self._add_token(int(steps.token_ids[step, place]), steps.logprobs, (step, place))
            num_drafted, num_accepted = (
                num_sampled + int(steps.num_rejected[step]) - 1,
                max(num_sampled - 1, 0),
            )
            self._num_target_steps += num_sampled > 0
            self._drafted[:num_drafted] += 1
            self._accepted[:num_accepted] += 1
            stats.count_step(num_drafted, num_accepted, len(self.token_ids) - num_before)
            if steps.status[step] and not self.is_finished:
                self.fail(_ERRORS[Status(int(steps.status[step]))])
        if self.grammar and not self.is_finished:
            self._ask_grammar(self.grammar.accept, self.token_ids[first_new:])

    def _add_token(self, token_id: int, logprobs: Logprobs, at: tuple[int, int]) -> None:
        self.token_ids.append(token_id)
        if self.params.logprobs is not None:
            top = zip(logprobs.top_token_ids[at].tolist(), logprobs.top_logprobs[at].tolist(), strict=True)
            self._logprobs.append(
                TokenLogprobs(
                    logprob=float(logprobs.sampled[at]),
                    rank=int(logprobs.rank[at]),
                    top={token: logprob for token, logprob in top if token >= 0},
                )
            )
        may_stop = len(self.token_ids) > self.params.min_tokens
        if token_id in self._stop_token_ids or (self._text and self._text.add(token_id, may_stop=may_stop)):
            self._finish_reason = "stop"
        elif len(self.token_ids) == self.params.max_tokens:
            self._finish_reason = "length"

    def take_update(self) -> StreamUpdate:
        token_ids, self._num_updated = self.token_ids[self._num_updated :], len(self.token_ids)
        text = self._text.release(is_final=self.is_finished) if self._text else ""
        output = None
        if self._finish_reason is not None:
            output = RequestOutput(
                prompt_token_ids=self.prompt.tolist(),
                token_ids=self.token_ids,
                text=self._text.text if self._text else "",
                finish_reason=self._finish_reason,
                error=self._error,
                num_target_steps=self._num_target_steps,
                drafted_by_position=self._drafted.tolist(),
                accepted_by_position=self._accepted.tolist(),
                logprobs=None if self.params.logprobs is None else self._logprobs,
            )
        return StreamUpdate(request_id=self.request_id, token_ids=token_ids, text=text, output=output)

    def fill_bitmasks(self, drafts: list[int], bitmasks: np.ndarray) -> None:  # i32[K + 1, V / 32]
        if self.grammar:
            self._ask_grammar(self.grammar.fill_bitmasks, drafts, bitmasks[: len(drafts) + 1])

    def _ask_grammar(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as error:  # the caller's code; it fails this request, and the others go on
            self.fail(f"The grammar failed: {error}")
