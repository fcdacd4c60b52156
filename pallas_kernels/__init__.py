"""TPU kernels. `draw` has the entry points."""
