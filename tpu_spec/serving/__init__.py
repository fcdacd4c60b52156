"""What every host of speculation shares: a table of requests, and the step around a target's logits."""

from tpu_spec.serving.loop import SpeculativeLoop

__all__ = ["SpeculativeLoop"]
