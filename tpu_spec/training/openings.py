"""How the prompts begin that a model writes for its own drafter. All these texts are model-written."""

from typing import NamedTuple

import numpy as np

from tpu_spec.text.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 80
_PASSAGE_TOKENS = (100, 900)
_PASSAGES_ONE_IN = 4
# A work folder knows a prompt by its index, so a change to these lists needs a new format.
_MESSAGES = (
    "What", "What is the", "What are some", "Who", "Who was the", "When did", "Where", "Which", "Why do",
    "Is it", "How do I", "How does", "How many", "Can you", "Could you help me", "I need", "I am",
    "My friend", "Please", "Explain", "Describe", "Compare", "List", "Give me", "Suggest", "Tell me about",
    "Discuss the", "Create a", "Write a", "Write a short story about", "Write an email",
    "Write an article about", "Imagine", "You are a", "Write a Python function", "Implement",
    "Fix this code:\n", "Solve", "Calculate", "Find the", "If a", "A shop sells", "There are",
    "A farmer has", "Maria buys", "In a class of", "Tom is twice", "Translate this into English:",
    "Translate this sentence", "Rewrite this:", "Classify", "Correct this:", "Summarize this news story:\n",
    "Summarize this text:\n", "Give the main points of this report:\n",
    "Read the passage and answer the question.\nPassage:", "Here is some background. The", "In 19",
)  # fmt: skip
_PASSAGES = (
    "The", "In", "A", "On Monday,", "Last year,", "After", "When", "According to", "Police", "Scientists",
    "Officials said", "A man", "A woman", "The company", "The government", "The team", "The film",
    "The song", "The city of", "The war", "She", "He was born", "I", "We", "It was", "Many people",
    "Patients", "Abstract\n", "Dear", "Chapter 1\n", "During the", "Since 20", "The first",
)  # fmt: skip
_TASKS = (
    "Summarize this text.\n\n{}", "{}\n\nWhat is this about?", "Write a short summary: {}",
    "{}\nWho is mentioned here, and why?", "Give the main points of this article:\n{}",
    "Context: {}\nQuestion: when and where did this happen?", "{}\n\nSummarize the above.",
    "Rewrite this more simply:\n\n{}", "{}\nwhat is the most important fact",
    "Read the passage.\n{}\nList the names and numbers in it.",
)  # fmt: skip


class Opening(NamedTuple):
    """The model continues `text`, as a user's message or as a passage that a task is then set on."""

    text: str
    min_tokens: int
    max_tokens: int
    task: str | None = None

    def token_ids(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode(self.text) if self.task else tokenizer.encode_unfinished_message(self.text)

    def message(self, ending: str) -> str:
        return (self.task or "{}").format(self.text + ending)


def openings(count: int, *, with_passages: bool) -> list[Opening]:
    rng, chosen = np.random.default_rng(0), []
    for index in range(count):
        opening = Opening(_MESSAGES[index % len(_MESSAGES)], 4, MAX_PROMPT_TOKENS)
        if with_passages and rng.integers(_PASSAGES_ONE_IN) == 0:
            text, task = (texts[rng.integers(len(texts))] for texts in (_PASSAGES, _TASKS))
            length = int(rng.integers(*_PASSAGE_TOKENS))
            opening = Opening(text, length // 2, length, task)
        chosen.append(opening)
    return chosen
