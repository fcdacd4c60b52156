"""From logits to a token: masks and penalties, the draw on each back end, and logprobs."""
