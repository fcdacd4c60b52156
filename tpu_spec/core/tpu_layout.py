"""How a TPU lays out a [requests, positions, vocabulary] array, unless told otherwise."""

import jax


def is_stored_by_request(array: jax.Array) -> bool:
    """These numbers of positions fill its tiles. With any other it puts the positions outermost."""
    return array.shape[1] in (2, 4) or array.shape[1] % 8 == 0
