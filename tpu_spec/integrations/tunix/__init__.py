"""Rollouts for Tunix's reinforcement learning. See docs/rollouts.md."""

from tpu_spec.integrations.tunix.rollout import TpuSpecRollout

__all__ = ["TpuSpecRollout"]
