"""Evaluates operators on small tensors whose elements are known, as numbers or as expressions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise import sizes
from headrace.models.onnx.specialise.sizes import Sym, apply, bounds, is_integer
from headrace.models.onnx.specialise.step import Step
from headrace.models.onnx.specialise.tensors import BOOL, FLOAT, LARGEST_READ, Array, NoRule, Tensor

_TYPES = ir.DataType
_FLOATS = (FLOAT, _TYPES.DOUBLE)
_FOLDED_TYPES = {*_FLOATS, BOOL, _TYPES.INT32, _TYPES.INT64}
_EXACT_IN_FLOAT32 = 2**24


def whole(value: Any) -> Any:
    """A float that is a whole number as an integer, and anything else as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**31 else value


def scaled(size: Any, scale: float) -> Any:
    """A size times a scale, rounded down as an engine does in float32."""
    if isinstance(size, Sym) and math.log2(scale).is_integer() and scale < 1:
        return size // round(1 / scale)
    exact = size * int(scale) if scale == int(scale) else None
    return apply("trunc", apply("float32", _multiply(size, scale))) if exact is None else exact


def _truncated(dividend: Any, divisor: Any) -> Any:
    negative = sizes.less(dividend, 0) - sizes.less(divisor, 0)
    magnitude = sizes.maximum(dividend, -dividend) // sizes.maximum(divisor, -divisor)
    return sizes.select(negative, -magnitude, magnitude)


def _either(exact: Callable[..., Any], op: str) -> Callable[..., Any]:
    """Whole numbers keep their algebra, even in a tensor of floats."""

    def evaluate(*values: Any) -> Any:
        if any(isinstance(value, Sym) for value in values):
            values = tuple(map(whole, values))
        if all(map(is_integer, values)):
            return exact(*values)
        return apply(op, *values, within=(0, 1)) if op in ("<", "==") else apply(op, *values)

    return evaluate


def _rounded(op: str, value: Any) -> Any:
    return value if is_integer(value) else apply(op, value)


_add, _subtract, _multiply = _either(operator.add, "+"), _either(operator.sub, "-"), _either(operator.mul, "*")
_less, _equal = _either(sizes.less, "<"), _either(sizes.equal, "==")
_min, _max = _either(sizes.minimum, "min"), _either(sizes.maximum, "max")

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda a: 1 - a,
    "And": sizes.minimum,
    "Or": sizes.maximum,
    "Xor": lambda a, b: 1 - sizes.equal(a, b),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "Neg": lambda a: _multiply(a, -1),
    "Abs": lambda a: _max(a, _multiply(a, -1)) if isinstance(a, Sym) else abs(a),
    "Min": lambda *values: reduce(_min, values),
    "Max": lambda *values: reduce(_max, values),
    "Sum": lambda *values: reduce(_add, values),
    "Sign": lambda a: _less(0, a) - _less(a, 0),
    "Where": sizes.select,
    "Sqrt": lambda a: apply("sqrt", a),
    "Reciprocal": lambda a: apply("/", 1.0, a),
    "Pow": lambda a, b: apply("pow", a, b),
    "Floor": partial(_rounded, "floor"),
    "Ceil": partial(_rounded, "ceil"),
    "Round": partial(_rounded, "round"),
}
_REDUCTIONS = {"ReduceProd": _multiply, "ReduceSum": _add, "ReduceMin": _min, "ReduceMax": _max}


def _convert(value: Any, dtype: ir.DataType) -> Any:
    if dtype == BOOL:
        return 1 - _equal(value, 0)
    if dtype not in _FLOATS:
        return value if is_integer(value) else apply("trunc", value)
    if dtype == FLOAT:
        is_exact = is_integer(value) and max(map(abs, bounds(value))) <= _EXACT_IN_FLOAT32
        return value if is_exact else apply("float32", value)
    return value


def _elementwise(step: Step, arrays: list[Array]) -> tuple[Any, ir.DataType] | None:
    op, dtype = step.node.op_type, step[step.node.op_type == "Where"].dtype
    function = _ARITHMETIC.get(op)
    if op in _COMPARISONS:
        function, dtype = _COMPARISONS[op], BOOL
    elif op == "Cast":
        function, dtype = (lambda a: a), ir.DataType(step.attribute("to"))
    elif op == "Div":
        function = (lambda a, b: apply("/", a, b)) if dtype in _FLOATS else _truncated
    elif op == "Mod" and dtype not in _FLOATS:
        function = (lambda a, b: a - b * _truncated(a, b)) if step.attribute("fmod") else operator.mod
    elif op == "Clip" and len(step.given()) > 1:
        limits = [{1: _max, 2: _min}[index] for index in step.given(1, 2)]
        function = lambda a, *ends: reduce(lambda v, n: limits[n](v, ends[n]), range(len(ends)), a)  # noqa: E731
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if function is None or dtype not in _FOLDED_TYPES or math.prod(shape) > LARGEST_READ:
        return None
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
        return None  # Python's comparisons treat it differently
    columns = [(each if each.shape == shape else np.broadcast_to(each, shape)).ravel().tolist() for each in arrays]
    results = [_convert(function(*values), dtype) for values in zip(*columns, strict=True)]
    return np.array(results, object).reshape(shape), dtype


def _slice(step: Step, x: Array) -> Array:
    starts, ends = step.constants(1, "starts"), step.constants(2, "ends")
    axes, steps = step.constants(3, "axes") or range(len(starts)), step.constants(4) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, stride in zip(axes, starts, ends, steps, strict=True):
        if stride < 0 and (start < -x.shape[axis] or end >= 2**31 - 1):
            raise NoRule("slices backwards from outside the tensor")
        index[axis] = slice(start, end, stride)
    return x[tuple(index)]


def _reshape(step: Step, x: Array) -> Array:
    keeps = not step.attribute("allowzero")
    return x.reshape([x.shape[axis] if keeps and not n else n for axis, n in enumerate(step.constants(1))])


def _expand(step: Step, x: Array) -> Array | None:
    shape = np.broadcast_shapes(x.shape, tuple(step.constants(1)))
    return np.broadcast_to(x, shape) if math.prod(shape) <= LARGEST_READ else None


def _pad(step: Step, x: Array) -> Array | None:
    if step[0].dtype in _FLOATS or step.has(3) or step.attribute("mode", "constant") != "constant":
        return None
    widths = np.reshape(step.constants(1), (2, x.ndim)).T
    if math.prod((widths.sum(1) + x.shape).tolist()) > LARGEST_READ:
        return None
    return np.pad(x, widths, constant_values=step.constants(2) or 0)


def _reduce(step: Step, x: Array) -> Array | None:
    does_nothing = step.attribute("noop_with_empty_axes") and not step.constants(1)
    rounds = step[0].dtype in _FLOATS and step.node.op_type in ("ReduceProd", "ReduceSum")
    if x.ndim != 1 or rounds or (x.dtype.kind == "f" and np.isnan(x).any()) or does_nothing or not x.size:
        return None
    result = reduce(_REDUCTIONS[step.node.op_type], x.tolist())
    return np.array([result] if step.attribute("keepdims", 1) else result, object)


def _scatter(step: Step, x: Array) -> Array | None:
    if step.attribute("reduction", "none") != "none":
        return None
    result, index = x.astype(object), np.array(step.constants(1), int).reshape(step[1].shape)
    result[tuple(np.moveaxis(index, -1, 0))] = np.asarray(step[2].data).tolist()
    return result


def _split(step: Step, x: Array) -> list[Array]:
    axis, count = step.attribute("axis", 0), len(step.node.outputs)
    if not (lengths := step.constants(1, "split")):
        return np.split(x, count, axis)
    if sum(lengths) != x.shape[axis]:
        raise NoRule("does not accept these sizes")
    return np.split(x, np.cumsum(lengths[:-1], dtype=int), axis)


_LAYOUT: dict[str, Callable[[Step, Array], Any]] = {
    "Gather": lambda step, x: np.take(x, np.array(step.constants(1), int).reshape(step[1].shape), step.axis(0)),
    "Concat": lambda step, x: np.concatenate([np.asarray(each.data) for each in step.inputs if each], step.axis(0)),
    "Unsqueeze": lambda step, x: np.expand_dims(x, tuple(step.constants(1, "axes"))),
    "Squeeze": lambda step, x: np.squeeze(x, tuple(step.constants(1, "axes")) or None),
    "Transpose": lambda step, x: np.transpose(x, step.attribute("perm")),
    "Flatten": lambda step, x: x.reshape(math.prod(x.shape[: step.attribute("axis", 1)]), -1),
    "ScatterND": _scatter,
    "Slice": _slice,
    "Reshape": _reshape,
    "Expand": _expand,
    "Pad": _pad,
    "Split": _split,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
_FOLDED = {*_LAYOUT, *_ARITHMETIC, *_COMPARISONS, "Cast", "Div", "Mod", "Clip"}


def fold(step: Step) -> list[Tensor] | None:
    """The node's outputs, or None if it has to run."""
    node, tensors = step.node, [tensor for tensor in step.inputs if tensor is not None]
    if node.domain or node.op_type not in _FOLDED:
        return None
    if any(tensor.dtype not in _FOLDED_TYPES or (tensor.data is None and tensor.weight is None) for tensor in tensors):
        return None
    arrays = [array for tensor in tensors if (array := tensor.read()) is not None and array.size <= LARGEST_READ]
    if len(arrays) < len(tensors):
        return None
    try:
        with np.errstate(over="ignore"):
            if node.op_type in _LAYOUT:
                found, dtype = _LAYOUT[node.op_type](step, arrays[0]), step[0].dtype
            else:
                found, dtype = _elementwise(step, arrays) or (None, BOOL)
            if found is None:
                return None
            results = [step.g.constant(each, dtype) for each in (found if isinstance(found, list) else [found])]
    except (NoRule, ArithmeticError, ValueError, IndexError):
        return None  # its rule or the engine will deal with it
    if dtype in _FLOATS and any(result.carried() for result in results):
        # Only integers travel with a request, so the device repeats this step if it needs the result.
        op = step.as_op()
        for tensor, result in zip(step.g.add(op, [(dtype, each.dims) for each in results]), results, strict=True):
            tensor.data = result.data
        return op.outputs
    return results
