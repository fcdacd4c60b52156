"""Runs requests through a model: the fused step on the device, and the scheduling around it."""
