"""Which values of a model are needed on the host, as sizes or as the conditions of branches."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from headrace.backends.lowered.operators import TABLE
from headrace.backends.lowered.supported import name_of
from headrace.models.onnx.specialise import LARGEST_READ
from headrace.models.onnx.specialise.infer import subgraphs

_MEASURES = ("Shape", "Size")


def wanted_on_host(graph: ir.Graph) -> set[ir.Value]:
    """Those that operators read there, and all that they come from if that is only sizes and small values."""
    nodes = list(_inner_first(graph))
    direct = {
        value
        for node in nodes
        for index, value in enumerate(node.inputs)
        if value is not None and index in TABLE[name_of(node)].host
    }
    cheap = {value for value in graph.inputs if value in direct or _is_small(value)}

    def is_cheap(value: ir.Value | None) -> bool:
        if value is None or value in cheap:
            return True
        tensor = value.const_value
        if tensor is None or isinstance(tensor, ir.ExternalTensor):
            return False
        return tensor.size <= LARGEST_READ or not tensor.dtype.is_floating_point()

    for node in nodes:
        if node.op_type in _MEASURES or all(map(is_cheap, _sources(node))):
            cheap.update(node.outputs)
    wanted = set(direct)
    for node in reversed(nodes):
        if node.op_type not in _MEASURES and any(value in wanted and value in cheap for value in node.outputs):
            wanted.update(value for value in _sources(node) if value is not None)
    return wanted


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for inner in subgraphs(node):
            yield from _inner_first(inner)
        yield node


def _sources(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *(value for inner in subgraphs(node) for value in inner.outputs)]


def _is_small(value: ir.Value) -> bool:
    """Small floats may be a model's data, and all of a small model would then run on the host."""
    if value.shape is None or not value.shape.is_static() or value.dtype is None:
        return False
    is_data = value.dtype.is_floating_point() and len(value.shape) > 1
    return not is_data and math.prod(value.shape.numpy()) <= LARGEST_READ
