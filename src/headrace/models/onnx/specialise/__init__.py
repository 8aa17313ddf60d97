"""Rewrites an ONNX model for one bucket: folds its shapes, resolves its guards, and masks its padding."""

from headrace.models.onnx.specialise.axes import Study, study
from headrace.models.onnx.specialise.export import SIZES
from headrace.models.onnx.specialise.guards import find_guards
from headrace.models.onnx.specialise.specialised import Fit, Specialised, specialise
from headrace.models.onnx.specialise.tensors import LARGEST_READ, Unsupported

__all__ = ["LARGEST_READ", "SIZES", "Fit", "Specialised", "Study", "Unsupported", "find_guards", "specialise", "study"]
