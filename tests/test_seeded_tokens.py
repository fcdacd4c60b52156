"""A seed gives the same tokens in every release."""

import numpy as np
import pytest

from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify

# Smooth enough for hundreds of ids to matter, over several spans of the noise.
LOGITS = (np.arange(10_000) * 7919 % 1000 / 100).astype(np.float32)
REQUESTS = [
    SamplingParams(seed=0),
    SamplingParams(seed=-1, temperature=0.7, top_p=0.9),
    SamplingParams(seed=2**40 + 3, top_k=50, frequency_penalty=1),
]


def test_seeds_keep_their_tokens():
    meta, steps = TPUSupportedSamplingMetadata.from_params(REQUESTS, 3, len(LOGITS)), []
    for position in range(5):
        out = sample(
            np.tile(LOGITS, (3, 1)), meta, [position] * 3, stream=[0, 0, 7], implementation="reference"
        )
        meta = meta.advance(out.token_ids)
        steps.append(out.token_ids)
    assert np.transpose(steps).tolist() == [
        [5274, 347, 7013, 8568, 2642],
        [7507, 988, 9211, 2507, 4247],
        [1321, 5605, 1926, 6284, 7605],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("rejection", [[436, -1, -1, -1], [284, 642, 963, 433], [284, 642, 963, 5963]]),
        ("block", [[436, -1, -1, -1], [284, 642, 963, 433], [284, 642, 963, 5963]]),
    ],
)
def test_seeds_keep_their_tokens_under_the_ratio_tests(method, expected):
    meta = TPUSupportedSamplingMetadata.from_params(REQUESTS, 3, len(LOGITS))
    options = {"draft_logits": np.tile(1.5 * LOGITS, (3, 3, 1)), "method": method}
    drafts = np.tile(np.argsort(-LOGITS, kind="stable")[[30, 10, 20]], (3, 1))
    result = verify(np.tile(LOGITS, (3, 4, 1)), drafts, meta, [4] * 3, implementation="reference", **options)
    assert result.token_ids.tolist() == expected
