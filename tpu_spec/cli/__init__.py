"""The `tpu-spec` command."""
