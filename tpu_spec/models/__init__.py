"""What the engine needs of a model, and the Llama family. Build a `Model` to bring your own."""

from tpu_spec.models.dense_cache import dense_cache_model
from tpu_spec.models.interface import ExtraInput, Model, ModelOutput, PagedBatch

__all__ = ["ExtraInput", "Model", "ModelOutput", "PagedBatch", "dense_cache_model"]
