"""Follows a model's dynamic axes through its graph, to tell which of them can be padded."""

from headrace.engines.onnx.axes.trace import shares_statistics, trace_axes

__all__ = ["shares_statistics", "trace_axes"]
