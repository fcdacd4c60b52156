"""For models from `transformers`: a speculative decoder, and the sampler as a logits processor."""

from tpu_spec.integrations.transformers.decoder import TorchDecoder
from tpu_spec.integrations.transformers.processor import SamplingLogitsProcessor

__all__ = ["SamplingLogitsProcessor", "TorchDecoder"]
