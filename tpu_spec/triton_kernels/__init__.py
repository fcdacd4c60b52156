"""GPU kernels. `jax_call.draw` is the entry point."""
