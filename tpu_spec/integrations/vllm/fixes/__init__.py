"""Fixes for faults of tpu-inference itself. Each has a test that shows the fault without it."""
