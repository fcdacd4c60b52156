"""The host's record of one request: it follows the device's reports, and decides how the request ended."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.grammar import Grammar
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate, TokenLogprobs
from tpu_spec.runtime.text_stream import TextStream
from tpu_spec.sampling.logprobs import Logprobs
from tpu_spec.verification.verify import VerifyOutput

_ERRORS = {
    Status.NAN_LOGITS: "The model's logits held a NaN.",
    Status.NO_TOKEN_LEFT: "The grammar, allowed_token_ids, bad_words_token_ids and logit_bias left no token.",
    Status.HISTORY_FULL: "The output outgrew Capacities.max_distinct_output_tokens.",
}


class Generation:
    def __init__(
        self,
        index: int,
        prompt: np.ndarray,  # i32[T]
        params: SamplingParams,  # with `max_tokens` set
        *,
        eos_token_ids: Sequence[int],
        num_drafts: int,
        text: TextStream | None,
        grammar: Grammar | None,
        extra_inputs: Mapping[str, np.ndarray],
    ) -> None:
        self.index, self.prompt, self.params = index, prompt, params
        self.grammar, self.extra_inputs = grammar, extra_inputs
        self.num_prefilled = 0  # dispatched, not necessarily done
        self.next_drafts: list[int] = []
        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._text = text
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._num_target_steps = 0
        self._drafted, self._accepted = np.zeros((2, num_drafts), int)
        self._num_updated = 0
        self._finish_reason: str | None = None
        self._error: str | None = None

    @property
    def is_prefilled(self) -> bool:
        return self.num_prefilled >= len(self.prompt)

    @property
    def is_finished(self) -> bool:
        return self._finish_reason is not None

    def fail(self, error: str) -> None:
        self._finish_reason, self._error = "error", error

    def record(self, steps: VerifyOutput) -> None:
        """Takes this request's part of a report: NumPy arrays with a leading axis of steps."""
        for step in np.flatnonzero(steps.num_sampled | steps.status).tolist():
            if self.is_finished:  # by a stop string, which the device cannot see
                break
            self._num_target_steps += bool(steps.num_sampled[step])
            self._drafted[: steps.num_sampled[step] + steps.num_rejected[step] - 1] += 1
            self._accepted[: max(int(steps.num_sampled[step]) - 1, 0)] += 1
            for place in range(steps.num_sampled[step]):
                if not self.is_finished:
                    self._add_token(int(steps.token_ids[step, place]), steps.logprobs, (step, place))
            if steps.status[step] and not self.is_finished:
                self.fail(_ERRORS[Status(int(steps.status[step]))])

    def _add_token(self, token_id: int, logprobs: Logprobs, at: tuple[int, int]) -> None:
        self._token_ids.append(token_id)
        if self.params.logprobs is not None:
            top = zip(logprobs.top_token_ids[at].tolist(), logprobs.top_logprobs[at].tolist(), strict=True)
            self._logprobs.append(
                TokenLogprobs(
                    logprob=float(logprobs.sampled[at]),
                    rank=int(logprobs.rank[at]),
                    top={token: logprob for token, logprob in top if token >= 0},
                )
            )
        may_stop = len(self._token_ids) > self.params.min_tokens
        if token_id in self._stop_token_ids or (self._text and self._text.add(token_id, may_stop=may_stop)):
            self._finish_reason = "stop"
        elif len(self._token_ids) == self.params.max_tokens:
            self._finish_reason = "length"

    def take_update(self) -> StreamUpdate:
        token_ids, self._num_updated = self._token_ids[self._num_updated :], len(self._token_ids)
        text = self._text.release(is_final=self.is_finished) if self._text else ""
        output = None
        if self._finish_reason is not None:
            output = RequestOutput(
                prompt_token_ids=self.prompt.tolist(),
                token_ids=self._token_ids,
                text=self._text.text if self._text else "",
                finish_reason=self._finish_reason,
                error=self._error,
                num_target_steps=self._num_target_steps,
                drafted_by_position=self._drafted.tolist(),
                accepted_by_position=self._accepted.tolist(),
                logprobs=None if self.params.logprobs is None else self._logprobs,
            )
        return StreamUpdate(index=self.index, token_ids=token_ids, text=text, output=output)

    def advance_grammar(self) -> None:
        """Tells the grammar of the tokens since the last update."""
        if self.grammar and not self.is_finished:
            self._ask_grammar(self.grammar.accept, self._token_ids[self._num_updated :])

    def fill_bitmasks(self, bitmasks: np.ndarray) -> None:  # i32[K + 1, V / 32]
        if self.grammar:
            self._ask_grammar(
                self.grammar.fill_bitmasks, self.next_drafts, bitmasks[: len(self.next_drafts) + 1]
            )

    def _ask_grammar(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as error:  # the caller's code; it fails this request, and the others go on
            self.fail(f"The grammar failed: {error}")
