"""Whether a model can be lowered. This imports no PyTorch, so asking costs nothing where the answer is no."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.load import DTYPES

_STANDARD = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift BitwiseAnd
BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu CenterCropPad Clip Concat Constant ConstantOfShape Conv
ConvTranspose Cos Cosh CumProd CumSum DepthToSpace Div Dropout Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather
GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
GroupNormalization HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LayerNormalization
LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization
Min Mish Mod Mul Neg Not OneHot Or PRelu Pad Pow RMSNormalization Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
Round Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Sinh Size
Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh TensorScatter ThresholdedRelu
Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
_FUSED = """
BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul
GatherND Gelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul Trilu
"""
_MS = "com.microsoft."
OPERATORS = frozenset([*_STANDARD.split(), *(_MS + name for name in _FUSED.split())])

NEWEST_OPSET = 28
"""A later one may give an operator another meaning."""
_OLDEST_OPSET = 7
_SINCE = {"Resize": 11, "Scan": 9, "BatchNormalization": 9, "Dropout": 10}
"""The operators that meant something else in later opsets than the oldest."""
_TYPES = {kind for kind, dtype in DTYPES.items() if dtype.kind != "u" or dtype.itemsize == 1}
"""PyTorch has next to no kernels for the wider unsigned integers."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_ACTIVATIONS = {"", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip", "Elu", "Selu"}
_ACTIVATIONS |= {"Softplus", "Softsign", "ThresholdedRelu"}


def name_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", NEWEST_OPSET))


def missing(model: ir.Model) -> str | None:
    """A phrase for the first thing in the model that cannot be lowered."""
    return next(_lacks(model), None)


def _lacks(model: ir.Model) -> Iterator[str]:
    opset, graph = opset_of(model), model.graph
    if not _OLDEST_OPSET <= opset <= NEWEST_OPSET:
        yield f"opset {opset}"
    for node in graph.all_nodes():
        if (name := name_of(node)) not in OPERATORS:
            yield f"the operator {name}"
        if opset < _SINCE.get(name, 0):
            yield f"{name} of opset {opset}"
        if name in _LIMITS and (form := _LIMITS[name](_Use(node))):
            yield f"{name} {form}"
        yield from (f"{name} on {_spelled(kind)} values" for kind in _types_in(node) if kind not in _TYPES)
    for value in (*graph.inputs, *graph.outputs):
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            yield f"{value.name!r}, which is not a tensor"
        if value.dtype and value.dtype not in _TYPES:
            yield f"the {_spelled(value.dtype)} values of {value.name!r}"


def _spelled(kind: int) -> str:
    return ir.DataType(kind).name.lower()


def _types_in(node: ir.Node) -> Iterator[int]:
    for value in node.inputs:
        if value is not None and value.const_value is not None:
            yield value.const_value.dtype
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.value.dtype
        elif name in _TYPE_ATTRIBUTES and attribute.value:
            yield attribute.value


class _Use:
    """A node, as the limits below ask about it."""

    def __init__(self, node: ir.Node) -> None:
        self._node = node

    def get(self, name: str, default: Any = None) -> Any:
        return self._node.attributes[name].value if name in self._node.attributes else default

    def sets(self, *names: str) -> str | None:
        return next((f"with {name}" for name in names if self.get(name)), None)

    def takes(self, *places: int) -> str | None:
        given = [index for index, value in enumerate(self._node.inputs) if value is not None and index in places]
        return f"with input {given[0]}" if given else None

    def gives(self, *places: int) -> str | None:
        outputs = enumerate(self._node.outputs)
        used = [index for index, value in outputs if index in places and (value.uses() or value.is_graph_output())]
        return f"with output {used[0]}" if used else None

    def may_be_true(self, place: int) -> bool:
        value = self._node.inputs[place] if self.takes(place) else None
        if value is None:
            return False
        tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
        return tensor is None or isinstance(tensor, ir.ExternalTensor) or bool(tensor.numpy().any())


def _activation(use: _Use) -> str | None:
    return None if use.get("activation", "") in _ACTIVATIONS else f"with the activation {use.get('activation')}"


_LIMITS: dict[str, Callable[[_Use], object]] = {
    "BatchNormalization": lambda use: use.sets("training_mode") or use.gives(1, 2, 3, 4),
    "Constant": lambda use: use.sets("sparse_value", "value_string", "value_strings"),
    "Dropout": lambda use: use.may_be_true(2) and "in training",
    _MS + "BiasDropout": lambda use: use.may_be_true(4) and "in training",
    _MS + "FusedConv": _activation,
    _MS + "FusedGemm": _activation,
    _MS + "SkipLayerNormalization": lambda use: use.gives(1, 2),
    _MS + "SkipSimplifiedLayerNormalization": lambda use: use.gives(1, 2),
}
"""For each operator of which only some forms are lowered, a phrase for any other form."""
