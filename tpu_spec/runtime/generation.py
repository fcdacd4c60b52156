"""The host's record of one sample: it follows the device's reports, and decides how the sample ended."""

import collections
import contextlib
import signal
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpu_spec.core.results import Logprobs, VerifyOutput
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.blocks import PrefixKeys
from tpu_spec.runtime.grammar import RequestGrammar
from tpu_spec.runtime.outputs import Completion, StreamUpdate, TokenLogprobs
from tpu_spec.runtime.stats import Outcome, step_totals
from tpu_spec.text.repetition import ends_in_repetition
from tpu_spec.text.text_stream import TextStream

_ERRORS = {
    Status.NAN_LOGITS: "The model's logits held a NaN.",
    Status.NO_TOKEN_LEFT: "The grammar, allowed_token_ids, bad_words_token_ids and logit_bias left no token.",
    Status.HISTORY_FULL: "The output outgrew Capacities.max_distinct_output_tokens.",
    Status.SAMPLING_MASK_FULL: "A token's kept set outgrew Capacities.max_sampling_mask.",
}


class Progress(NamedTuple):
    """How far a sample had come at one of its updates."""

    num_tokens: int = 0
    num_steps: int = 0
    finish_reason: str | None = None
    error: str | None = None


class Generation:
    """`record` takes a report, `take_update` says what is new, and the caller then sets `published`.

    An interrupt may come anywhere in between. `roll_back` then returns to `published`.
    """

    def __init__(
        self,
        request_id: Hashable,
        prompt: np.ndarray,  # i32[T]
        params: SamplingParams,  # with `max_tokens` set; all of a request's samples hold the same one
        *,
        pack: Callable[[Sequence[int]], HostBatch],  # the parameters as arrays, after this output
        eos_token_ids: Sequence[int],
        num_drafts: int,
        new_text: Callable[[], TextStream] | None,
        grammar: RequestGrammar | None,
        extra_inputs: Mapping[str, np.ndarray],
        index: int = 0,
        seed: int | None = None,  # this sample's own, for its output
        keeps_masks: bool = False,
        prefix_keys: PrefixKeys | None = None,  # None: it shares no KV blocks
        proposer_scope: bytes | None = None,  # see `TargetStep.scopes`
    ) -> None:
        self.request_id, self.index, self.prompt, self.params = request_id, index, prompt, params
        self.grammar, self.extra_inputs, self.prefix_keys = grammar, extra_inputs, prefix_keys
        self.proposer_scope, self._pack = proposer_scope, pack
        self._packed = None if index else pack(())  # once now, since packing is what checks the capacities
        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._eos_token_ids = () if params.ignore_eos else eos_token_ids
        self._new_text, self._seed, self._keeps_masks = new_text, seed, keeps_masks
        self.token_ids: list[int] = []
        self.outcomes: list[Outcome] = []  # one for each step
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None  # unless this sample scores the prompt
        self._logprobs: list[TokenLogprobs] = []
        self._masks: list[list[int]] = []
        self._weights_versions: list[int] = []
        self._num_drafts, self._num_seen_by_grammar = num_drafts, 0
        self.published = Progress()
        self.roll_back()

    def roll_back(self) -> None:
        num_tokens, num_steps, self._finish_reason, self._error = self.published
        del self.outcomes[num_steps:]
        for per_token in (self.token_ids, self._logprobs, self._masks, self._weights_versions):
            del per_token[num_tokens:]
        if self._num_seen_by_grammar > num_tokens:
            self.fail("The step was interrupted, and the grammar cannot go back.")
        self._text = self._new_text() if self._new_text else None
        if self._text and (self.token_ids or self.is_finished):
            for count, token_id in enumerate(self.token_ids, start=1):
                self._stops_at(token_id, count)
            self._text.release(is_final=self.has_had_last_update)

    @property
    def progress(self) -> Progress:
        return Progress(len(self.token_ids), len(self.outcomes), self._finish_reason, self._error)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + (self.params.max_tokens or 0)

    @property
    def sequence(self) -> np.ndarray:  # i32[length]
        return np.concatenate([self.prompt, np.array(self.token_ids, np.int32)])

    @property
    def is_finished(self) -> bool:
        return self._finish_reason is not None

    @property
    def has_had_last_update(self) -> bool:
        return self.published.finish_reason is not None

    @property
    def first_position_to_score(self) -> int | None:
        """Where the prompt's logprobs need the model's output next, if they still do."""
        num_entries = len(self.prompt_logprobs or ())
        return num_entries - 1 if 0 < num_entries < len(self.prompt) else None

    def fail(self, error: str) -> None:
        self._finish_reason, self._error = "error", error

    def abort(self) -> None:
        self._finish_reason = self._finish_reason or "abort"

    def take_inputs(self) -> tuple[np.ndarray, HostBatch]:
        """Returns the tokens to prefill, which are all but the newest output, and the parameters there."""
        output, packed, self._packed = self.token_ids[:-1], self._packed, None
        return self.sequence[: len(self.prompt) + len(output)], packed or self._pack(output)

    def record_prompt_logprobs(self, positions: range, logprobs: Logprobs) -> None:
        """Row i of `logprobs` is for the token that follows `positions[i]`."""
        if self.prompt_logprobs and (first := self.first_position_to_score) is not None:
            wanted = np.arange(first, min(positions.stop, len(self.prompt) - 1)) - positions.start
            self.prompt_logprobs += _entries(logprobs, (wanted,), self.params.prompt_logprobs or 0)

    def record(self, steps: VerifyOutput, row: int, weights_version: int = 0) -> None:
        """Takes this sample's row of a report: NumPy arrays with a leading axis of steps."""
        fields = steps.token_ids, steps.num_sampled, steps.num_rejected, steps.status
        by_step = zip(*(field[:, row].tolist() for field in fields), strict=True)
        num_before = len(self.token_ids)
        for token_ids, num_sampled, num_rejected, status in by_step:
            if self.is_finished:  # by a stop string or a repetition, which the device cannot see
                break
            for token_id in token_ids[:num_sampled]:
                if self._finish_reason is None:
                    self._add_token(token_id)
            if num_sampled or num_rejected:
                self.outcomes.append((num_sampled, num_rejected))
            if status and not self.is_finished:
                self._end_on(Status(status))
        num_new = len(self.token_ids) - num_before
        self._weights_versions += [weights_version] * num_new
        if self.params.logprobs is None and not self._keeps_masks:
            return
        step_ids, places = np.nonzero(steps.token_ids[:, row] >= 0)
        at = step_ids[:num_new], row, places[:num_new]
        if self.params.logprobs is not None:
            self._logprobs += _entries(steps.logprobs, at, self.params.logprobs)
        if steps.sampling_mask is not None:
            self._masks += [kept[kept >= 0].tolist() for kept in steps.sampling_mask[at]]

    def _add_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        if self._stops_at(token_id, len(self.token_ids)):
            self._finish_reason = "stop"
        elif len(self.token_ids) == self.params.max_tokens:
            self._finish_reason = "length"
        elif self.params.repetition_detection and ends_in_repetition(self.token_ids, self.params):
            self._finish_reason = "repetition"

    def _stops_at(self, token_id: int, count: int) -> bool:
        """Adds the `count`th token's text."""
        if token_id in self._stop_token_ids:
            if self._text:
                self._text.add_stop_token(token_id)
            return True
        return self._text is not None and self._text.add(token_id, may_stop=count > self.params.min_tokens)

    def _stop_reason(self) -> int | str | None:
        """As in vLLM, the model's own end token is no reason."""
        if self._finish_reason == "repetition":
            return "repetition_detected"
        if self._text and self._text.stop_string:
            return self._text.stop_string
        last = self.token_ids[-1] if self.token_ids and self._finish_reason == "stop" else None
        return last if last in self._stop_token_ids and last not in self._eos_token_ids else None

    def _end_on(self, status: Status) -> None:
        self.fail(_ERRORS[status])
        if status == Status.NO_TOKEN_LEFT and self.grammar and self._ask_grammar(RequestGrammar.can_only_end):
            self._finish_reason, self._error = "stop", None

    def take_update(self) -> StreamUpdate:
        new = slice(self.published.num_tokens, None)
        return StreamUpdate(
            request_id=self.request_id,
            index=self.index,
            token_ids=self.token_ids[new],
            text=self._text.release(is_final=self.is_finished) if self._text else "",
            output=None,
            **self._per_token(new),
        )

    def _per_token(self, tokens: slice) -> dict[str, Any]:
        return {
            "logprobs": None if self.params.logprobs is None else self._logprobs[tokens],
            "sampling_mask": self._masks[tokens] if self._keeps_masks else None,
            "weights_versions": self._weights_versions[tokens],
        }

    def completion(self, prompt_token_ids: Sequence[int] = ()) -> Completion:
        """Samples that are given one list of the prompt's ids share its integers."""
        assert self._finish_reason is not None
        total = sum((entry.logprob for entry in self._logprobs), 0.0)
        return Completion(
            prompt_token_ids=list(prompt_token_ids) or self.prompt.tolist(),
            token_ids=self.token_ids,
            text=self._text.text if self._text else "",
            finish_reason=self._finish_reason,
            error=self._error,
            cumulative_logprob=None if self.params.logprobs is None else total,
            stop_reason=self._stop_reason(),
            seed=self._seed,
            **step_totals(collections.Counter(self.outcomes), self._num_drafts),
            **self._per_token(slice(None)),
        )

    def fill_bitmasks(self, drafts: list[int], bitmasks: np.ndarray) -> None:  # i32[K + 1, V / 32]
        if self.grammar and not self.is_finished:
            self._ask_grammar(RequestGrammar.fill_bitmasks, drafts, bitmasks[: len(drafts) + 1])

    def _ask_grammar(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """First brings the grammar up to date. It cannot go back, so it must get each token exactly once."""
        assert self.grammar is not None
        try:
            if new_tokens := self.token_ids[self._num_seen_by_grammar :]:
                with _deferring_ctrl_c():
                    self.grammar.accept(new_tokens)
                    self._num_seen_by_grammar += len(new_tokens)
            return method(self.grammar, *arguments)
        except Exception as error:  # the caller's code; it fails this request, and the others go on
            return self.fail(f"The grammar failed: {error}")


def _entries(logprobs: Logprobs, at: tuple[Any, ...], num_top: int) -> list[TokenLogprobs]:
    """`at` picks the entries along the leading axes."""
    tops = (x[..., :num_top][at].tolist() for x in (logprobs.top_token_ids, logprobs.top_logprobs))
    fields = zip(logprobs.sampled[at].tolist(), logprobs.rank[at].tolist(), *tops, strict=True)
    return [
        TokenLogprobs(logprob=logprob, rank=rank, top={x: y for x, y in zip(*top, strict=True) if x >= 0})
        for logprob, rank, *top in fields
    ]


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    handler, caught = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])
