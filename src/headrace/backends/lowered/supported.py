"""Whether a model can be lowered. This imports no PyTorch, so asking costs nothing where the answer is no."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.cut import noise
from headrace.models.onnx.load import DTYPES

_STANDARD = """
Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization BitCast
BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu CenterCropPad Clip Col2Im
Compress Concat ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT
DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor
GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If InstanceNormalization
IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul
MatMulInteger Max MaxPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Neg NegativeLogLikelihoodLoss
NonMaxSuppression NonZero Not OneHot Optional OptionalGetElement OptionalHasElement Or PRelu Pad Pow QLinearConv
QLinearMatMul QuantizeLinear RMSNormalization RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign
RotaryEmbedding Round STFT Scan Scatter ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty
SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Sinh Size Slice
Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze Sub Sum Swish Tan
Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Upsample Where Xor
"""
_FUSED = """
Attention BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu DequantizeLinear DynamicQuantizeMatMul
EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul GatherND Gelu GemmFastGelu GridSample
GroupQueryAttention MatMulIntegerToFloat MultiHeadAttention QuantizeLinear QuickGelu RotaryEmbedding
SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul Trilu
"""
_MS = "com.microsoft."
OPERATORS = frozenset([*_STANDARD.split(), *(_MS + name for name in _FUSED.split())])

NEWEST_OPSET = 28
"""A later one may give an operator another meaning."""
_OLDEST_OPSET = 7
_SINCE = {"Resize": 11, "Scan": 9, "BatchNormalization": 9, "Dropout": 10}
"""The operators that meant something else in later opsets than the oldest."""
_TYPES = DTYPES.keys() - {ir.DataType.UINT64}
"""PyTorch has no arithmetic for uint64, and no wider type to do it in."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_ACTIVATIONS = {"", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip", "Elu", "Selu"}
_ACTIVATIONS |= {"Softplus", "Softsign", "ThresholdedRelu"}


def name_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", NEWEST_OPSET))


def missing(model: ir.Model, *, but_noise: bool = False) -> str | None:
    """A phrase for the first thing in the model that cannot be lowered. Noise is random numbers with no seed."""
    return next(_lacks(model, but_noise), None)


def has_unsigned(model: ir.Model) -> bool:
    """Whether it has unsigned integers that are wider than a byte."""
    kinds = {kind for node in model.graph.all_nodes() for kind in _types_in(node)}
    return not {ir.DataType.UINT16, ir.DataType.UINT32}.isdisjoint([*kinds, *(v.dtype for v in model.graph.inputs)])


def _lacks(model: ir.Model, but_noise: bool) -> Iterator[str]:
    opset, graph = opset_of(model), model.graph
    if not _OLDEST_OPSET <= opset <= NEWEST_OPSET:
        yield f"opset {opset}"
    for node in graph.all_nodes():
        if but_noise and node.op_type in noise.OPERATORS and not node.domain and "seed" not in node.attributes:
            continue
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

    def sets_only(self, names: str) -> str | None:
        """ONNX Runtime adds attributes to its own operators without a new opset, and writes their defaults out."""
        others = (name for name in self._node.attributes if name not in names.split())
        return next((f"with {name}" for name in others if self.get(name) not in _NEUTRAL.get(name, (0,))), None)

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


def _pool(use: _Use) -> object:
    """ONNX Runtime leaves the dilations out when it works out the padding."""
    is_dilated = max(use.get("dilations") or [1]) > 1
    return is_dilated and use.get("auto_pad", "").startswith("SAME") and "with dilations and automatic padding"


def _recurrent(functions: int, use: _Use) -> object:
    names = tuple(use.get("activations", ()))
    if not {*names} <= {"Relu", "Sigmoid", "Tanh"} or names[functions:] not in ((), names[:functions]):
        return f"with the activations {', '.join(names)}"
    return use.sets("layout")


def _grouped(use: _Use) -> object:
    known = "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale softcap"
    return use.sets_only(f"{known} k_norm_epsilon q_norm_epsilon qk_norm_epsilon") or use.takes(*range(11, 32))


_NEUTRAL = {
    "scale": (1,),
    "causal": (1,),
    "smooth_softmax": (-1, 0),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
}
"""The values that leave an attribute without effect, where that is not just 0."""
_HEADS = "mask_filter_value num_heads scale unidirectional"
_LIMITS: dict[str, Callable[[_Use], object]] = {
    "BatchNormalization": lambda use: use.sets("training_mode") or use.gives(1, 2, 3, 4),
    "Constant": lambda use: use.sets("sparse_value", "value_string", "value_strings"),
    "Dropout": lambda use: use.may_be_true(2) and "in training",
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    **dict.fromkeys(["ScatterElements", "ScatterND"], lambda use: use.get("reduction") == "mean" and "by the mean"),
    "GRU": partial(_recurrent, 2),
    "LSTM": partial(_recurrent, 3),
    "RNN": partial(_recurrent, 1),
    "RoiAlign": lambda use: use.get("mode", "avg") != "avg" and "that takes the maximum",
    _MS + "Attention": lambda use: use.sets_only(f"{_HEADS} qkv_hidden_sizes") or use.takes(6),
    _MS + "GroupQueryAttention": _grouped,
    _MS + "MultiHeadAttention": lambda use: use.sets_only(_HEADS) or use.takes(8, 9) or use.gives(3),
    _MS + "RotaryEmbedding": lambda use: use.sets_only("interleaved num_heads rotary_embedding_dim"),
    _MS + "BiasDropout": lambda use: use.may_be_true(4) and "in training",
    _MS + "FusedConv": _activation,
    _MS + "FusedGemm": _activation,
    _MS + "SkipLayerNormalization": lambda use: use.gives(1, 2),
    _MS + "SkipSimplifiedLayerNormalization": lambda use: use.gives(1, 2),
}
"""For each operator of which only some forms are lowered, a phrase for any other form."""
