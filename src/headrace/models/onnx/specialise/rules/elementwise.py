"""Operators in which each element is independent of the others, so that padding only makes more padding."""

from functools import partial

import onnx_ir as ir

from headrace.models.onnx.specialise.counting import combined_counts
from headrace.models.onnx.specialise.fold import fold
from headrace.models.onnx.specialise.masks import mask
from headrace.models.onnx.specialise.moves import broadcast
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import BOOL, FLOAT, NoRule, Tensor

_KEEP_ZERO = """Abs Asin Asinh Atan Atanh Ceil Celu Elu Erf Floor Gelu HardSwish LeakyRelu Mish Neg Relu Round Selu
    Sign Sin Sinh Softsign Sqrt Swish Tan Tanh com.microsoft.Gelu com.microsoft.QuickGelu"""
_UNARY = "Acos Acosh BitwiseNot Cos Cosh Exp HardSigmoid Log Not Reciprocal Shrink Sigmoid Softplus ThresholdedRelu"
_BROADCASTING = """And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Max Mean Min Or Pow PRelu Sum Xor
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.BiasAdd"""
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN"


def _zeros(x: Tensor) -> "tuple[int, frozenset[int]] | None":
    return x.fill if x.fill is not None and x.fill[0] == 0 else None


def _unary(step: Step, keeps_zero: bool = False) -> list[Tensor]:
    (result,) = step.emit(step[0].dims)
    result.fill = _zeros(step[0]) if keeps_zero else None
    return [result]


def _broadcasting(step: Step, dtype: ir.DataType | None = None, operands: tuple[int, ...] = ()) -> list[Tensor]:
    given = step.given(*operands)
    tensors, dims = broadcast(step.g, [step[index] for index in given])
    for index, tensor in zip(given, tensors, strict=True):
        step[index] = tensor
    return step.emit(dims, dtypes=[dtype or step[0].dtype])


def _arithmetic(step: Step) -> list[Tensor]:
    (result,) = _broadcasting(step)
    if step[0].dims == step[1].dims and _zeros(step[0]) == _zeros(step[1]):
        result.fill = _zeros(step[0])
    result.counts = combined_counts(step.node.op_type, step[0], step[1])
    return [result]


def _divide(step: Step) -> list[Tensor]:
    if not step[1].dtype.is_floating_point():  # a zero in the padding would be an error
        step[1] = mask(step.g, step[1], None, 1)
    return _broadcasting(step)


def _cast(step: Step) -> list[Tensor]:
    x, dtype = step[0], ir.DataType(step.attribute("to"))
    if x.dtype == dtype:
        return [x]
    if x.dtype == ir.DataType.STRING:
        step.g.refuse(x.dims, "parses strings")
    (result,) = step.emit(x.dims, dtypes=[dtype])
    if dtype.name != "FLOAT8E8M0" and dtype != ir.DataType.STRING:
        result.fill = _zeros(x)
    result.counts = x.counts if dtype in (ir.DataType.INT32, ir.DataType.INT64) else None
    return [result]


def _cast_like(step: Step) -> list[Tensor]:
    if not step[1].dtype:
        raise NoRule("reads a tensor whose type is not known")
    attributes = [*step.node.attributes.values(), ir.AttrInt64("to", int(step[1].dtype))]
    outputs = [ir.Value(name=step.node.outputs[0].name)]
    cast = Step(step.g, ir.Node("", "Cast", [], attributes, outputs=outputs, name=step.node.name), [step[0]])
    return fold(cast) or _cast(cast)


def _dropout(step: Step) -> list[Tensor]:
    if step.has(2) and ((training := step[2].read()) is None or training.item() != 0):
        step.g.refuse(step.g.sizes, "is random")
        return step.emit(step[0].dims, step[0].dims, dtypes=[step[0].dtype, BOOL])
    return [step[0]]


def _scaled(step: Step, dtype: ir.DataType) -> list[Tensor]:
    step.fixed(1, 2)
    if step[1].shape not in ((), (1,)):
        step.g.refuse(step[0].dims if step[1].rank > 1 else [step[0].dims[step.axis(1)]], "has a scale for each row")
    return step.emit(step[0].dims, dtypes=[dtype])


def _quantize(step: Step) -> list[Tensor]:
    return _scaled(step, step[2].dtype if step.has(2) else ir.DataType(step.attribute("output_dtype") or 2))


def _dequantize(step: Step) -> list[Tensor]:
    return _scaled(step, ir.DataType(step.attribute("output_dtype") or step[1].dtype))


def share_range(step: Step) -> None:
    """Dynamic quantisation always includes 0 in its range, so zeros leave that as it is."""
    step.g.depend(step[0].dims, "quantises all rows by one range")
    step[0] = mask(step.g, step[0], None, 0)


def _dynamic_quantize(step: Step) -> list[Tensor]:
    share_range(step)
    return step.emit(step[0].dims, (), (), dtypes=[ir.DataType.UINT8, FLOAT, ir.DataType.UINT8])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_KEEP_ZERO.split(), partial(_unary, keeps_zero=True)),
    **dict.fromkeys(_UNARY.split(), _unary),
    **dict.fromkeys(_BROADCASTING.split(), _broadcasting),
    **dict.fromkeys(_COMPARISONS.split(), partial(_broadcasting, dtype=BOOL)),
    **dict.fromkeys(["Div", "Mod"], _divide),
    **dict.fromkeys(["QuantizeLinear", "com.microsoft.QuantizeLinear"], _quantize),
    **dict.fromkeys(["DequantizeLinear", "com.microsoft.DequantizeLinear"], _dequantize),
    **dict.fromkeys(["com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"], partial(_broadcasting, operands=(0, 3))),
    **dict.fromkeys(["com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu"], _unary),
    **dict.fromkeys(["Add", "Mul", "Sub"], _arithmetic),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "com.microsoft.QLinearWhere": lambda step: _broadcasting(step, step[1].dtype, (0, 1, 4)),
    "Identity": lambda step: [step[0]],
    "Where": lambda step: _broadcasting(step, step[1].dtype),
}
