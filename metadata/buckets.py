"""Batch sizes to compile for. A batch is padded up to the next one."""


def padding_buckets(max_num_reqs: int, *, smallest: int = 8) -> list[int]:
    """Returns `smallest` and its doublings, ending with `max_num_reqs` itself."""
    if min(max_num_reqs, smallest) < 1:
        raise ValueError(f"{max_num_reqs=} and {smallest=} must be at least 1.")
    doublings = (smallest << shift for shift in range(int(max_num_reqs).bit_length()))
    return [size for size in doublings if size < max_num_reqs] + [max_num_reqs]
