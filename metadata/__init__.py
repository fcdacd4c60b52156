"""Request parameters as fixed-shape padded arrays."""
