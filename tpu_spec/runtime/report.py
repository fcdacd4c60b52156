"""What a call tells the host, and the form in which it travels there."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.core.results import Logprobs, VerifyOutput

_MASK_PIECE_ENDS = (16, 64, 256, 1024)


class Report(NamedTuple):
    steps: VerifyOutput  # each field with a leading axis of steps; those that did not run emit nothing
    next_drafts: jax.Array  # i32[B, K]
    num_fallbacks: jax.Array  # i32[]: the rows that took the sampler's slow path
    prompt_logprobs: Logprobs | None = None  # [B, Q], of the token after each one of a prefill's chunk

    @property
    def num_steps_run(self) -> int:
        return int(self.steps.num_sampled.any(axis=1).sum())

    def packed(self) -> "PackedReport":
        steps, mask = self.steps, self.steps.sampling_mask
        counts = jnp.broadcast_arrays(steps.num_sampled, steps.num_rejected, steps.status, self.num_fallbacks)
        integers = jnp.concatenate([jnp.stack(counts, axis=2), steps.token_ids], axis=2)
        pieces = []
        if mask is not None:
            pieces = jnp.split(mask, [end for end in _MASK_PIECE_ENDS if end < mask.shape[-1]], axis=-1)
        return PackedReport(integers, self.next_drafts, steps.logprobs, self.prompt_logprobs, (*pieces,))


class PackedReport(NamedTuple):
    """The host pays for each array that it copies, so what every request needs is one array."""

    integers: jax.Array  # i32[steps, B, 4 + K + 1]
    next_drafts: Any  # this and the logprobs become None if no request reads them
    logprobs: Any
    prompt_logprobs: Any
    # The columns of the steps' `sampling_mask`. A mask is mostly padding, which the host need not copy.
    mask_pieces: tuple[jax.Array, ...]

    def send(
        self, *, next_drafts: bool = False, logprobs: bool = False, prompt_logprobs: bool = False
    ) -> Self:
        """Frees the fields that are not asked for. The others go to the host as soon as the call ends."""
        report = self._replace(
            next_drafts=self.next_drafts if next_drafts else None,
            logprobs=self.logprobs if logprobs else None,
            prompt_logprobs=self.prompt_logprobs if prompt_logprobs else None,
        )
        with jax.transfer_guard_device_to_host("allow"):
            jax.copy_to_host_async(report._always_copied())
        return report

    def on_host(self) -> Report:
        """Waits for the report, and copies only as many pieces of the masks as the largest kept set needs."""
        own = jax.device_get(self._always_copied())
        pieces = [*own.mask_pieces]
        for piece in self.mask_pieces[1:]:
            if (pieces[-1][..., -1] >= 0).any():
                pieces.append(jax.device_get(piece))
        num_sampled, num_rejected, status, num_fallbacks = own.integers[:, :, :4].transpose(2, 0, 1)
        mask: Any = np.concatenate(pieces, axis=-1) if pieces else None
        steps = VerifyOutput(own.integers[:, :, 4:], own.logprobs, num_sampled, num_rejected, status, mask)
        return Report(steps, own.next_drafts, num_fallbacks[0, 0], own.prompt_logprobs)

    def _always_copied(self) -> Self:
        return self._replace(mask_pieces=self.mask_pieces[:1])
