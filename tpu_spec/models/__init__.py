"""What the engine needs of a model, and the Llama family. Build a `Model` to bring your own."""

from tpu_spec.models.interface import ExtraInput, Model, ModelOutput, PagedBatch

__all__ = ["ExtraInput", "Model", "ModelOutput", "PagedBatch"]
