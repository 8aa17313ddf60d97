"""Rules for operators that combine elements along some axes and leave the others alone."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.engines.onnx.axes.dims import Dim, constant, element_count, factors, lone_symbol, product
from headrace.engines.onnx.axes.step import AS_NUMBER, CannotJudge, Rule, Step, Tensor

_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]
_NORMALISES = "normalises along it"
_CONTRACTS = "contracts along it"


def _reduced(step: Step, axes: list[int]) -> list[Tensor]:
    shape = step.shape(0)
    axes = [range(len(shape))[axis] for axis in axes]
    step.block([shape[axis] for axis in axes], "reduces along it")
    keep = step.attribute("keepdims", 1)
    return [Tensor([1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes])]


def _reduce(step: Step) -> list[Tensor]:
    default = [] if step.attribute("noop_with_empty_axes") else list(range(len(step.shape(0))))
    return _reduced(step, step.constants(1, "axes") or default)


def _reduce_product(step: Step) -> list[Tensor]:
    """Exporters multiply part of a shape to flatten it."""
    shape = _reduce(step)[0].shape or []
    if element_count(shape) != 1:
        return [Tensor(shape)]

    def multiply(values: NDArray[np.object_]) -> NDArray[np.object_]:
        sizes = list(values.ravel())
        if all(isinstance(size, Dim) and constant(factors(size)) > 0 for size in sizes):
            return np.full([1] * len(shape), product(factors(*sizes)), object)
        step.block(sizes, AS_NUMBER)
        return np.full([1] * len(shape), None, object)

    return [step.fold(shape, multiply)]


def _arg_extreme(step: Step) -> list[Tensor]:
    return _reduced(step, [step.axis(0)])


def _global_pool(step: Step) -> list[Tensor]:
    return _reduced(step, list(range(2, len(step.shape(0)))))


def _along(step: Step, axes: slice, verb: str = _NORMALISES) -> list[Tensor]:
    step.block(step.shape(0)[axes], verb)
    return [Tensor(step.shape(0))]


def _normalise_one_axis(step: Step) -> list[Tensor]:
    return _along(step, slice(step.axis(-1), step.axis(-1) + 1))


def _softmax(step: Step) -> list[Tensor]:
    # Before opset 13, the input is flattened to two dimensions at the axis.
    return _normalise_one_axis(step) if step.opset >= 13 else _along(step, slice(step.axis(1), None))


def _layer_norm(step: Step) -> list[Tensor]:
    axis = step.axis(-1)
    shape = step.broadcast(*map(step.shape, step.given))
    for index in step.given:
        step.block(step.shape(index)[axis - len(shape) :], _NORMALISES)
    statistics = Tensor(shape[:axis] + [1] * (len(shape) - axis))
    return [Tensor(shape), statistics, statistics]


def _batch_norm(step: Step) -> list[Tensor]:
    if step.attribute("training_mode") or not step.attribute("spatial", 1):
        raise CannotJudge
    return _along(step, slice(1, 2), "has a scale for each of its rows")


def _scan(step: Step) -> list[Tensor]:
    (axis,) = step.constants(1)
    return _along(step, slice(axis, axis + 1 or None), "scans along it")


def _top_k(step: Step) -> list[Tensor]:
    shape, axis = step.shape(0), step.axis(-1)
    step.block([shape[axis]], "sorts along it")
    shape[axis] = step.or_computed((step.numbers(1) or [step.attribute("k")])[0])
    return [Tensor(shape)] * 2


def _contract(step: Step, first: Dim, second: Dim) -> None:
    step.block([first, second], _CONTRACTS)
    step.match(first, second)


def _matmul(step: Step, right: int = 1, left_parameters: tuple[int, ...] = ()) -> list[Tensor]:
    a, b = step.shape(0), step.shape(right)
    if any(index in step.given and element_count(step.shape(index)) != 1 for index in left_parameters):
        raise CannotJudge
    if len(step.given) > 2:
        step.block(b, "has it in quantised weights")
    _contract(step, a[-1], b[-2] if len(b) > 1 else b[0])
    return [Tensor(step.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else []))]


def _gemm(step: Step) -> list[Tensor]:
    rows, inner = step.shape(0)[:: -1 if step.attribute("transA") else 1]
    other_inner, columns = step.shape(1)[:: -1 if step.attribute("transB") else 1]
    _contract(step, inner, other_inner)
    bias = step.shape(2) if 2 in step.given else []
    for dim, bias_dim in zip([columns, rows], reversed(bias), strict=False):
        if bias_dim != 1:
            step.match(dim, bias_dim)
    return [Tensor([rows, columns])]


def _einsum(step: Step) -> list[Tensor]:
    terms, result = step.attribute("equation").replace(" ", "").replace("...", ".").split("->")
    labelled: dict[str, list[Dim]] = {}
    for index, term in enumerate(terms.split(",")):
        shape = step.shape(index)
        if len(set(term)) < len(term):
            raise CannotJudge
        ellipsis_rank = len(shape) - len(term) + 1
        for label in term:
            rank = ellipsis_rank if label == "." else 1
            labelled[label], shape = step.broadcast(labelled.get(label, []), shape[:rank]), shape[rank:]
    step.block([dim for label, dims in labelled.items() if label not in result for dim in dims], _CONTRACTS)
    return [Tensor([dim for label in result for dim in labelled[label]])]


def _windows(step: Step, kernel: list[Dim], verb: str) -> list[Dim]:
    """The spatial dimensions after a convolution or pooling."""
    rank = len(kernel)
    pads = step.attribute("pads") or [0] * 2 * rank
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    mode = step.attribute("auto_pad", "NOTSET")
    result = []
    for axis, (dim, taps) in enumerate(zip(step.shape(0)[2:], kernel, strict=True)):
        size = None
        if isinstance(dim, int) and isinstance(taps, int):
            reach, stride = (taps - 1) * dilations[axis] + 1, strides[axis]
            padding = pads[axis] + pads[axis + rank] if mode == "NOTSET" else 0
            room = dim + padding - reach
            if step.node.op_type == "ConvTranspose":
                if not mode.startswith("SAME") and not step.attribute("output_shape"):
                    size = (dim - 1) * stride + reach - padding + step.attribute("output_padding", [0] * rank)[axis]
            elif mode.startswith("SAME"):
                size = -(-dim // stride) if dilations[axis] == 1 and not step.attribute("ceil_mode") else None
            elif room >= 0:
                windows = -(-room // stride) if step.attribute("ceil_mode") else room // stride
                # Engines disagree on whether a last window that starts in the padding counts.
                if not step.attribute("ceil_mode") or windows * stride < dim + pads[axis]:
                    size = windows + 1
        result.append(step.resized(dim, verb) if size is None else size)
    return result


def _conv(step: Step, weights: int = 1) -> list[Tensor]:
    (batch, channels, *_), (filters, per_group, *kernel) = step.shape(0), step.shape(weights)
    step.block([channels, *step.shape(weights)], _CONTRACTS)
    if step.node.op_type == "ConvTranspose":
        filters = per_group * step.attribute("group", 1) if isinstance(per_group, int) else step.groups.computed()
    return [Tensor([batch, filters, *_windows(step, kernel, "convolves along it")])]


def _pool(step: Step) -> list[Tensor]:
    return [Tensor(step.shape(0)[:2] + _windows(step, step.attribute("kernel_shape"), "pools along it"))]


def _resize(step: Step) -> list[Tensor]:
    # These move rows even along an axis whose size stays the same.
    if step.attribute("coordinate_transformation_mode", "").startswith("tf_"):
        raise CannotJudge
    if step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise CannotJudge
    shape, verb = step.shape(0), "resamples it"
    axes = step.attribute("axes") or range(len(shape))
    if 3 in step.given and (sizes := step.sizes(3)):
        for axis, size in zip(axes, sizes, strict=True):
            old, shape[axis] = shape[axis], step.or_computed(size)
            if not _same_when_padded(step, old, shape[axis]):
                step.block([old, size], verb)
        return [Tensor(shape)]
    for axis, scale in zip(axes, step.numbers(2 if step.opset >= 11 else 1, "scales") or [], strict=True):
        dim = shape[axis]
        if isinstance(dim, int) and scale is not None and scale == int(scale):
            shape[axis] = dim * int(scale)
        elif scale != 1:
            shape[axis] = step.resized(dim, verb)
    return [Tensor(shape)]


def _same_when_padded(step: Step, first: Dim, second: Dim) -> bool:
    one, other = lone_symbol(first), lone_symbol(second)
    return first == second or bool(one and other and step.groups.of(one) == step.groups.of(other))


def _recurrent(step: Step) -> list[Tensor]:
    if step.attribute("layout"):
        raise CannotJudge
    time, batch, features = step.shape(0)
    step.block([time], "scans along it")
    directions, _, hidden = step.shape(2)
    step.block([features, *step.shape(2)], _CONTRACTS)
    for index, axis in ((4, 0), (5, 1), (6, 1)):  # lengths, initial state, initial cell
        if index in step.given:
            others = step.shape(index)
            batch = step.match(batch, others.pop(axis))
            step.block(others, _CONTRACTS)
    state = Tensor([directions, batch, hidden])
    return [Tensor([time, directions, batch, hidden]), state, state]


RULES: dict[str, Rule] = {
    **{f"Reduce{name}": _reduce for name in _REDUCTIONS},
    **dict.fromkeys(["ArgMax", "ArgMin"], _arg_extreme),
    **dict.fromkeys(["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"], _global_pool),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], _softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _layer_norm),
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization", "LRN"], partial(_along, axes=slice(1, None))),
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose"], _conv),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["MatMul", "com.microsoft.DynamicQuantizeMatMul"], _matmul),
    "BatchNormalization": _batch_norm,
    "CumSum": _scan,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LpNormalization": _normalise_one_axis,
    "MatMulInteger": partial(_matmul, left_parameters=(2,)),
    "QLinearConv": partial(_conv, weights=3),
    "QLinearMatMul": partial(_matmul, right=3, left_parameters=(1, 2, 6, 7)),
    "ReduceProd": _reduce_product,
    "TopK": _top_k,
    "Trilu": partial(_along, axes=slice(-2, None), verb="masks by position along it"),
    "com.microsoft.MatMulIntegerToFloat": partial(_matmul, left_parameters=(2, 4)),
}
