"""TPU kernels. `launch` has the entry points."""
