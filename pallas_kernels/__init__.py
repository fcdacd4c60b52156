"""TPU kernels. `draw.draw` is the entry point."""
