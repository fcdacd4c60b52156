"""`token_logprobs`, for JAX arrays and for tensors. A caller who has no tensors never loads torch."""

from typing import Any

from tpu_spec.sampler import scorer
from tpu_spec.torch import tensors


def token_logprobs(
    logits: Any,  # f32, bf16 or f16 [..., V]
    token_ids: Any,  # i32[...]
    temperature: Any = 1.0,
    sampling_mask: Any = None,  # i32[..., capacity]
) -> Any:  # f32[...]
    """Returns each token's logprob under `softmax(logits / temperature)`, with a gradient in JAX and torch.

    It makes no float32 copy of the logits, and does not gather a sharded vocabulary.

    Args:
        logits: the row that predicts each token. Every column counts.
        token_ids: -1 is padding, which scores 0 and has no gradient. An id past the vocabulary scores NaN.
        temperature: a number, or an array that broadcasts to `token_ids`. 0, for greedy, is scored as 1.
        sampling_mask: the distinct ids that each token was drawn from, padded with -1, as `sample` returns
            them, or one sample's lists from `Engine`. The softmax is then over those alone, and a token
            outside them scores -inf with no gradient. A row with no ids stands for the whole vocabulary.
    """
    sampling_mask = scorer.padded_masks(sampling_mask)
    if not tensors.is_tensor(logits):
        return scorer.token_logprobs(logits, token_ids, temperature, sampling_mask)
    from tpu_spec.torch import scorer_autograd

    return scorer_autograd.token_logprobs(logits, token_ids, temperature, sampling_mask)
