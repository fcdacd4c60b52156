"""Estimates the sampler's time on a TPU without one. docs/performance-tpu.md has the method."""
