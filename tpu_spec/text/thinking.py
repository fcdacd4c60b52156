"""Finds where a reasoning model's thinking ends, and its answer starts."""

from collections.abc import Iterator, Sequence

from tpu_spec.metadata.thinking import ThinkingTags


class ThinkingBlock:
    """Follows an output up to its answer. The prompt opens the block, or the output's first tokens do.

    Attributes:
        is_open: whether the model is thinking.
        closed_in_prompt: whether the prompt's last tag is an end tag, as when thinking is turned off.
        held: the last tokens, which may yet turn out to start a tag.
    """

    def __init__(self, tags: ThinkingTags, prompt: list[int]) -> None:
        self.start_tag, self.end_tag = list(tags.start), list(tags.end)
        self.is_open = tags.num_thinking_tokens(prompt) >= 0
        self.closed_in_prompt = not self.is_open and any(_ends_of(self.end_tag, prompt))
        self.held = self._tail(prompt) if self.is_open else []

    def locate(self, token_ids: Sequence[int]) -> tuple[int | None, int | None]:
        """Returns where the thoughts and the answer start in `held + token_ids`. None: they have not."""
        tokens = [*self.held, *token_ids]
        thoughts = 0 if self.is_open else len(self.start_tag)
        if not self.is_open and tokens[:thoughts] != self.start_tag:
            return None, None if tokens == self.start_tag[: len(tokens)] else 0
        # As for the thinking budget, an end tag may share tokens with the start tag.
        return thoughts, next((end for end in _ends_of(self.end_tag, tokens) if end >= thoughts), None)

    def advance(self, token_ids: Sequence[int]) -> list[int] | None:
        """Moves past tokens. Once the answer has started, returns what there is of it, and is done."""
        (thoughts, answer), tokens = self.locate(token_ids), [*self.held, *token_ids]
        if answer is not None:
            return tokens[answer:]
        self.is_open = thoughts is not None
        self.held = self._tail(tokens) if self.is_open else tokens
        return None

    def _tail(self, tokens: list[int]) -> list[int]:
        return tokens[max(len(tokens) - len(self.end_tag) + 1, 0) :]


def _ends_of(tag: list[int], tokens: list[int]) -> Iterator[int]:
    for index, token in enumerate(tokens):
        if token == tag[0] and tokens[index : index + len(tag)] == tag:
            yield index + len(tag)
