"""GPU kernels: all of `sample` and `verify`, with no condition that the host would wait for.

`launch.py` is the entry point, and `jax_call.py` reaches it from JAX. A slot is one row of logits: a request
and the number of its drafts that come before the row. The launches, in order:

1. `summarise`, one program per span, reads every logit once and keeps each noise group's maximum and mass.
2. `select`, one program per slot, reads those summaries and then only the groups that matter, and draws.
3. `resample`, only with draft logits, runs the ratio test and draws from the residual.
4. `emit`, only for `verify`, decides what each request emits.
"""
