"""The functions as users get them: for JAX arrays, and for torch tensors too."""

from tpu_spec.metadata import ragged
from tpu_spec.sampler import api
from tpu_spec.torch.calls import accepting_tensors

gather_drafts = accepting_tensors(ragged.gather_drafts)
processed_logits = accepting_tensors(api.processed_logits)
sample = accepting_tensors(api.sample)
verify = accepting_tensors(api.verify)
