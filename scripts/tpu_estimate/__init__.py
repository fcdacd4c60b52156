"""Estimates the sampler's time on a TPU without one. docs/performance-tpu.md has the method."""

import jax

jax.config.update("jax_platforms", "cpu")  # on a TPU VM too: nothing here runs on a chip
