"""Rules for operators that work on each element alone, including the arithmetic that exporters do on shapes."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from headrace.engines.onnx.axes.dims import Dim, Product, constant, element_count, factors, product, quotient
from headrace.engines.onnx.axes.step import AS_NUMBER, CannotJudge, Rule, Step, Tensor

_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu
"""
_BROADCASTING = """
    And BitShift BitwiseAnd BitwiseOr BitwiseXor Greater GreaterOrEqual Less LessOrEqual Max Mean Min Or Pow PRelu Sum
    Xor com.microsoft.BiasGelu com.microsoft.FastGelu
"""
_ON_INTEGERS: dict[str, Callable[[int, int], int | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Equal": operator.eq,
    # Rounding of negative operands differs from Python's.
    "Div": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "Mod": lambda a, b: a % b if a >= 0 and b > 0 else None,
}


def _unary(step: Step) -> list[Tensor]:
    return [Tensor(step.shape(0))]


def _broadcasting(step: Step) -> list[Tensor]:
    return [Tensor(step.broadcast(*map(step.shape, step.given)))]


def _identity(step: Step) -> list[Tensor]:
    return [step.fold(step.shape(0), lambda values: values)]


def _cast(step: Step) -> list[Tensor]:
    bits = {onnx.TensorProto.INT32: 32, onnx.TensorProto.INT64: 64}.get(step.attribute("to"))
    if bits is None:
        return _unary(step)
    return [step.fold(step.shape(0), np.frompyfunc(partial(_if_it_fits, bits=bits), 1, 1))]


def _cast_like(step: Step) -> list[Tensor]:
    step.shape_only(1)
    return _unary(step)


def _if_it_fits(value: object, bits: int = 32) -> Dim | None:
    if isinstance(value, int) and abs(value) < 2 ** (bits - 1):
        return int(value)
    return value if isinstance(value, Product) else None


def _arithmetic(step: Step) -> list[Tensor]:
    shape = step.broadcast(*map(step.shape, step.given))
    element = _select if step.node.op_type == "Where" else _combine
    return [step.fold(shape, np.frompyfunc(partial(element, step), len(step.given), 1), step.given)]


def _select(step: Step, condition: object, chosen: object, otherwise: object) -> object:
    if condition is None:
        step.block([chosen, otherwise], AS_NUMBER)
        return None
    return chosen if condition else otherwise


def _combine(step: Step, a: object, b: object) -> Dim | None:
    operation = step.node.op_type
    if isinstance(a, int) and isinstance(b, int):
        return _if_it_fits(_ON_INTEGERS[operation](a, b))
    if isinstance(a, Dim) and isinstance(b, Dim):
        least = min(constant(factors(a)), constant(factors(b)))
        if operation == "Equal" and (a == b or least < 0):
            return a == b
        if operation == "Mul" and least > 0:
            return product(factors(a, b))
        if operation == "Div" and least > 0 and (exact := quotient(factors(a), factors(b))) is not None:
            return exact
    step.block([a, b], AS_NUMBER)
    return None


def _dropout(step: Step) -> list[Tensor]:
    return _unary(step) * 2


def _quantize(step: Step) -> list[Tensor]:
    if step.attribute("block_size"):
        raise CannotJudge
    if element_count(step.shape(1)) != 1:
        step.block([step.shape(0)[step.axis(1)], *step.shape(1)], "has a scale for each of its rows")
    return _unary(step)


def _quantize_dynamically(step: Step) -> list[Tensor]:
    # The scale comes from the minimum and maximum, which a repeated row cannot change.
    return [Tensor(step.shape(0)), Tensor([]), Tensor([])]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY.split(), _unary),
    **dict.fromkeys(_BROADCASTING.split(), _broadcasting),
    **dict.fromkeys([*_ON_INTEGERS, "Where"], _arithmetic),
    "Cast": _cast,
    "CastLike": _cast_like,
    "DequantizeLinear": _quantize,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Identity": _identity,
    "QuantizeLinear": _quantize,
}
