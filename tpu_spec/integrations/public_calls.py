"""The functions as users get them: for JAX arrays, and for torch tensors too."""

from tpu_spec.integrations.torch_calls import accepting_tensors
from tpu_spec.metadata import ragged
from tpu_spec.sampling import sample as sampling
from tpu_spec.verification import verify as verification

gather_drafts = accepting_tensors(ragged.gather_drafts)
processed_logits = accepting_tensors(sampling.processed_logits)
sample = accepting_tensors(sampling.sample)
verify = accepting_tensors(verification.verify)
