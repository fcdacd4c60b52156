"""The `response` of a line in OpenAI's Batch form."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from tpu_spec.jobs.openai_request import is_chat_line
from tpu_spec.jobs.spelt_values import read_spelt
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.outputs import Completion, RequestOutput, TokenLogprobs
from tpu_spec.text.detokenizer import Detokenizer, token_bytes
from tpu_spec.text.thinking import ThinkingBlock

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


def error_response(message: str, *, was_refused: bool) -> dict[str, Any]:
    """A request is either refused as it is read, or fails while it runs."""
    kind = "invalid_request_error" if was_refused else "server_error"
    status = HTTPStatus.BAD_REQUEST if was_refused else HTTPStatus.INTERNAL_SERVER_ERROR
    return _response(status, {"error": {"message": message, "type": kind, "param": None, "code": None}})


def _response(status: HTTPStatus, body: dict[str, Any]) -> dict[str, Any]:
    return {"status_code": status.value, "request_id": f"req_{uuid.uuid4().hex}", "body": body}


@dataclasses.dataclass(frozen=True)
class Responder:
    """Writes one request's output as a chat completion or as a text completion."""

    engine: Engine
    params: SamplingParams
    is_chat: bool
    shows_ids: bool  # in place of the tokens' texts

    @classmethod
    def of(cls, line: Mapping[str, Any], params: SamplingParams, engine: Engine) -> "Responder":
        places = (line, line["body"], line["body"].get("extra_body") or {})
        shows_ids = any(read_spelt(x.get("return_tokens_as_token_ids"), bool) for x in places)
        return cls(engine, params, is_chat_line(line), shows_ids)

    def response(self, output: RequestOutput, model: str) -> dict[str, Any]:
        num_read, num_written = len(output.prompt_token_ids), sum(len(x.token_ids) for x in output.outputs)
        body = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "choices": [self._choice(index, sample) for index, sample in enumerate(output.outputs)],
            "usage": {
                "prompt_tokens": num_read,
                "completion_tokens": num_written,
                "total_tokens": num_read + num_written,
            },
        }
        return _response(HTTPStatus.OK, body)

    def _choice(self, index: int, sample: Completion) -> dict[str, Any]:
        logprobs = self._chat_logprobs if self.is_chat else self._completion_logprobs
        return {
            "index": index,
            **({"message": self._message(sample)} if self.is_chat else {"text": sample.text}),
            "logprobs": None if sample.logprobs is None else logprobs(sample, sample.logprobs),
            # OpenAI has no word for a repetition, which also cuts the text short.
            "finish_reason": "stop" if sample.finish_reason == "stop" else "length",
            "stop_reason": sample.stop_reason,
        }

    def _message(self, sample: Completion) -> dict[str, Any]:
        """As under vLLM's reasoning parser, the thoughts are kept apart from the answer."""
        message = {"role": "assistant", "content": sample.text, "refusal": None}
        if self.engine.thinking_tags is None:
            return message
        block = ThinkingBlock(self.engine.thinking_tags, sample.prompt_token_ids)
        thoughts, answer = block.locate(sample.token_ids)
        if thoughts is None:
            return message
        text, offsets = sample.text, [0] * len(block.held) + self._offsets(sample)
        if answer is None:
            return message | {"content": None, "reasoning": text[offsets[thoughts] :]}
        reasoning = text[offsets[thoughts] : offsets[answer - len(block.end_tag)]]
        return message | {"content": text[offsets[answer] :], "reasoning": reasoning}

    def _chat_logprobs(self, sample: Completion, entries: list[TokenLogprobs]) -> dict[str, Any]:
        def described(token_id: int, logprob: float) -> dict[str, Any]:
            text, spelling = self._spell(token_id)
            return {
                "token": text,
                "logprob": max(logprob, _LOWEST_LOGPROB),
                "bytes": spelling and [*spelling],
            }

        content = []
        for token_id, entry in zip(sample.token_ids, entries, strict=True):
            top = {token_id: entry.logprob} | entry.top if self.params.logprob_token_ids else entry.top
            alternatives = [*itertools.starmap(described, top.items())]
            content.append(described(token_id, entry.logprob) | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, sample: Completion, entries: list[TokenLogprobs]) -> dict[str, Any]:
        tops: list[dict[str, float]] = [{} for _ in entries]
        for top, token_id, entry in zip(tops, sample.token_ids, entries, strict=True):
            for candidate, logprob in ({token_id: entry.logprob} | entry.top).items():
                # Of two tokens that spell one text, the sampled or else the likelier one stays.
                top.setdefault(self._spell(candidate)[0], max(logprob, _LOWEST_LOGPROB))
        return {
            "tokens": [self._spell(token_id)[0] for token_id in sample.token_ids],
            "token_logprobs": [max(entry.logprob, _LOWEST_LOGPROB) for entry in entries],
            "top_logprobs": tops,
            "text_offset": self._offsets(sample)[:-1],
        }

    def _spell(self, token_id: int) -> tuple[str, bytes | None]:
        """Returns a token's text, and its bytes if the tokenizer knows it."""
        tokenizer = self.engine.tokenizer
        spelling = (tokenizer and token_bytes(tokenizer.backend, token_id)) or None
        if spelling is None or self.shows_ids:
            return f"token_id:{token_id}", spelling
        return spelling.decode(errors="backslashreplace"), spelling

    def _offsets(self, sample: Completion) -> list[int]:
        """Returns where each token starts in the text, and where the last one ends."""
        if self.engine.tokenizer is None:
            return [0] * (len(sample.token_ids) + 1)
        pieces = Detokenizer(self.engine.tokenizer, sample.prompt_token_ids, self.params.skip_special_tokens)
        ends = itertools.accumulate((len(pieces.add(token_id)) for token_id in sample.token_ids), initial=0)
        return [min(end, len(sample.text)) for end in ends]
