"""ONNX Runtime's `InferenceSession`, with its requests served by a Headrace session where that is safe."""

from headrace.dropin.accelerator import summaries

__all__ = ["summaries"]
