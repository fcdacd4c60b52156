"""Counts the sampler's work on a TPU, with no TPU and no compiler. docs/performance-tpu.md has the method."""
