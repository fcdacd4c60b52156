"""Finds an output that has fallen into a loop, as vLLM's `repetition_detection` does."""

from tpu_spec.metadata.params import SamplingParams


def ends_in_repetition(token_ids: list[int], params: SamplingParams) -> bool:
    """Says whether the output ends in `min_count` copies of one pattern."""
    if not (wanted := params.repetition_detection) or len(token_ids) < params.min_tokens:
        return False
    count = wanted["min_count"]
    longest = min(wanted["max_pattern_size"], len(token_ids) // count)
    return any(
        # Most sizes fail on the last token, before anything is copied.
        token_ids[-1] == token_ids[-1 - size] and token_ids[-size * count :] == token_ids[-size:] * count
        for size in range(max(wanted["min_pattern_size"], 1), longest + 1)
    )
