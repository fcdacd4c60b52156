"""Importing this makes the results pytrees of torch's too, so that its tools find the tensors in them."""

from torch.utils import _pytree

from tpu_spec.core.results import GatheredDrafts, Logprobs, SampleOutput, VerifyOutput

for _result in (GatheredDrafts, Logprobs, SampleOutput, VerifyOutput):
    _pytree.register_dataclass(_result, serialized_type_name=f"tpu_spec.{_result.__name__}")
