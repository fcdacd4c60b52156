"""Checks drafts against the target, so that the output has the target's distribution."""
