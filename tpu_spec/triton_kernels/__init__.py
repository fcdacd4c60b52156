"""GPU kernels: all of `sample` and `verify`, with no condition that the host would wait for.

`jax_call` and `torch_call` are the entry points. A slot is one row of logits: a request and the number of its
drafts that come before the row. The launches, which `launch` lists, in order:

1. `summarise`, one program per span, reads every logit once and keeps each noise group's maximum and mass.
   In a small batch it also finds each span's own winner.
2. `select`, one program per slot, reads those summaries and then only the groups that matter, and draws.
   It also writes the sampling mask.
3. `resample`, only with draft logits, runs the ratio test and draws from the residual.
4. `emit`, only for `verify`, decides what each request emits.

Triton's compile time grows with the cube of a function's size, so the large steps are `noinline`. They take
and return scalars only, and a constant argument would make another copy.
"""
