"""Proposers guess the next tokens, for the target to verify. Subclass either kind to add your own."""

from tpu_spec.proposers.block.proposer import DFlashSpeculator
from tpu_spec.proposers.draft_model import DraftModelProposer
from tpu_spec.proposers.drafts import Drafts, DraftSampler
from tpu_spec.proposers.eagle.proposer import EagleSpeculator
from tpu_spec.proposers.hybrid import HybridProposer
from tpu_spec.proposers.interface import CachelessProposer, Proposer, TargetStep
from tpu_spec.proposers.loading import load_proposer
from tpu_spec.proposers.lookup.ngram import NgramProposer
from tpu_spec.proposers.lookup.suffix import SuffixProposer

__all__ = [
    "CachelessProposer",
    "DFlashSpeculator",
    "DraftModelProposer",
    "DraftSampler",
    "Drafts",
    "EagleSpeculator",
    "HybridProposer",
    "NgramProposer",
    "Proposer",
    "SuffixProposer",
    "TargetStep",
    "load_proposer",
]
