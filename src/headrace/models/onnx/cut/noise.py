"""Random operators as arithmetic on a small input of seeds, which is drawn afresh for each request.

A replay would repeat an engine's own noise, since its generator advances on the host. Here each element is a hash of
its position and the seeds. So a graph makes new noise on the device, and a check that gives two runs the same request
gives them the same noise, whatever their padding.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper
from onnx_ir.passes.common import ShapeInferencePass

from headrace.models.onnx.cut.steps import SEEDS
from headrace.models.onnx.load import graphs

PRIME = 2**31 - 1
"""Seeds lie below it. The square of such a number fits an int64."""
SEEDS_SHAPE = (5, 2, 1)
"""For each operator: the coefficients of the hash, for two streams."""
_FIRST_OPSET = 11  # which added Range
_LITERAL_ZEROS = 14  # before it, Reshape takes a size of 0 to mean its input's on that axis
_SHAPED = {"RandomNormal", "RandomUniform"}
_LIKE = {"RandomNormalLike", "RandomUniformLike", "Bernoulli"}
OPERATORS = _SHAPED | _LIKE


def is_off(node: ir.Node) -> bool:
    """Whether it is a Dropout that is never in training mode."""
    switch = node.inputs[2] if node.op_type == "Dropout" else None
    return switch is not None and (known := ir.convenience.get_const_tensor(switch)) is not None and not known.numpy()


def can_compute(node: ir.Node, opset: int) -> bool:
    if node.domain or opset < _FIRST_OPSET or "seed" in node.attributes:
        return False
    return node.op_type in _SHAPED or (node.op_type in _LIKE and "dtype" in node.attributes)


def infer_types(model: ir.Model) -> None:
    """Spell out the type of each random operator that takes its input's. `model` is changed."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _LIKE and "dtype" not in node.attributes]
    likes = {node: like for node in nodes if (like := node.inputs[0]) is not None}
    if not all(like.dtype for like in likes.values()):
        with suppress(Exception):  # such an operator then runs eagerly; the errors share no base class
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node, like in likes.items():
        if like.dtype:
            node.attributes["dtype"] = ir.AttrInt64("dtype", int(like.dtype))


def compute_from_seeds(main: onnx.GraphProto, opset: int) -> None:
    """Replace each random operator, and add the input `SEEDS`."""
    numbers = count()
    for graph in list(graphs(main))[::-1]:  # inner graphs first, since replacing a list of nodes copies them
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            nodes += _Noise(node, next(numbers), opset).nodes() if node.op_type in OPERATORS else [node]
        del graph.node[:]
        graph.node.extend(nodes)
    main.input.append(helper.make_tensor_value_info(SEEDS, TensorProto.INT64, [next(numbers), *SEEDS_SHAPE]))


class _Noise:
    """The nodes that stand for one random operator."""

    def __init__(self, node: onnx.NodeProto, number: int, opset: int) -> None:
        self._node, self._number, self._nodes = node, number, list[onnx.NodeProto]()
        self._attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self._keeps_zeros = opset >= _LITERAL_ZEROS

    def nodes(self) -> Iterator[onnx.NodeProto]:
        node, op, get = self._node, self._op, self._attributes.get
        if node.op_type in _SHAPED:
            shape, size = self._constant(get("shape")), self._constant(math.prod(get("shape", ())))
        else:
            shape, size = op("Shape", node.input[0]), op("Size", node.input[0])
        drawn = shape
        if not self._keeps_zeros:  # an empty axis gets one row, which is then broadcast to none
            drawn = op("Where", op("Equal", shape, 0), 1, shape)
            size = op("ReduceProd", drawn, keepdims=0)
        streams = self._uniform(size)
        values = op("Gather", streams, 0)
        if "Normal" in node.op_type:  # by Box and Muller's method
            radius = op("Sqrt", op("Mul", op("Log", values), -2.0))
            angle = op("Mul", op("Gather", streams, 1), 2 * math.pi)
            values = op("Add", op("Mul", op("Mul", radius, op("Cos", angle)), get("scale", 1.0)), get("mean", 0.0))
        elif "Uniform" in node.op_type:
            values = op("Add", op("Mul", values, get("high", 1.0) - get("low", 0.0)), get("low", 0.0))
        if self._keeps_zeros:
            values = op("Reshape", values, shape, allowzero=1)
        else:
            values = op("Expand", op("Reshape", values, drawn), shape)
        if node.op_type == "Bernoulli":
            values = op("Less", values, op("Cast", node.input[0], to=TensorProto.FLOAT))
        yield from self._nodes
        yield helper.make_node("Cast", [values], node.output, to=get("dtype", TensorProto.FLOAT))

    def _uniform(self, size: str) -> str:
        """Two rows of numbers between 0 and 1: a polynomial of degree 16 in the position, modulo the prime."""
        op = self._op
        seeds = op("Gather", SEEDS, self._number)
        line = op("Mul", op("Range", 0, size, 1), op("Gather", seeds, 0))
        state = line = op("Mod", op("Add", line, op("Gather", seeds, 1)), PRIME)
        # With constants alone, the noise would be its own mirror image round the position where the line is zero.
        for term in (op("Gather", seeds, 2), op("Gather", seeds, 3), line, op("Gather", seeds, 4)):
            state = op("Mod", op("Add", op("Mul", state, state), term), PRIME)
        # With 23 bits the half is exact, so neither 0 nor 1 comes out.
        return op("Mul", op("Add", op("Cast", op("Div", state, 256), to=TensorProto.FLOAT), 0.5), 2.0**-23)

    def _op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        name = f"headrace.noise.{self._number}.{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        return self._op("Constant", value=numpy_helper.from_array(array))
