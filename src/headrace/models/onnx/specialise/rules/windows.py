"""Convolutions and pools. They need a mask where a window of a real output reaches past the last real row."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.masks import expand, lowest, mask, padded_axes
from headrace.models.onnx.specialise.moves import conform
from headrace.models.onnx.specialise.rules.contractions import zero_point
from headrace.models.onnx.specialise.rules.slices import pad_axis
from headrace.models.onnx.specialise.sizes import Size, Sym, at_bucket, at_most, less, maximum, minimum
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import NoRule, Rejected, Tensor


@dataclass
class _Window:
    """How an operator slides along one axis."""

    axis: int
    reach: int
    stride: int
    before: Size
    after: Size
    outputs: Size = 0
    overhangs: bool = False
    """Whether the last window may pass the last row."""
    drops: bool = False
    """Whether ONNX's shape inference would count a window that the engine drops."""

    @property
    def varies(self) -> bool:
        """The padding of SAME with a stride depends on the true size."""
        return isinstance(self.before, Sym) or isinstance(self.after, Sym)


def _declared(step: Step, kernel: list[int], verb: str) -> list[_Window]:
    rank = len(kernel)
    x = step.compacted(0, *range(2, step[0].rank))
    if x.rank != rank + 2:
        raise Rejected("does not accept a tensor of this rank")
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (step.attribute("auto_pad", "NOTSET") in ("NOTSET", "") and step.attribute("pads")) or [0] * 2 * rank
    step.g.depend(x.dims[2:], verb)
    return [
        _Window(n + 2, (kernel[n] - 1) * dilations[n] + 1, strides[n], pads[n], pads[n + rank]) for n in range(rank)
    ]


def _windows(step: Step, kernel: list[int], verb: str) -> list[_Window]:
    g, mode, windows = step.g, step.attribute("auto_pad", "NOTSET"), _declared(step, kernel, verb)
    for each, taps in zip(windows, kernel, strict=True):
        dim, stride = step[0].dims[each.axis], each.stride
        if mode.startswith("SAME"):
            needed = each.reach - 1 - (dim - 1) % stride
            # Engines disagree where a dilation is involved, or a pool's windows leave rows out.
            if each.reach != taps or ("Pool" in step.node.op_type and each.reach < stride):
                raise Rejected("pads by a rule on which engines disagree")
            total = maximum(needed, 0)
            each.before = (total + (mode == "SAME_LOWER")) // 2
            each.after = total - each.before
            each.outputs = (dim - 1) // stride + 1
        else:
            room = dim + each.before + each.after - each.reach
            g.require(at_most(0, room))
            each.outputs = (room + (stride - 1) * bool(step.attribute("ceil_mode"))) // stride + 1
            if step.attribute("ceil_mode") and stride > 1:
                if each.reach < stride + at_bucket(each.after):  # A window that starts in the padding is dropped.
                    kept = minimum(each.outputs, (dim + each.before - 1) // stride + 1)
                    each.drops, each.outputs = at_bucket(kept) < at_bucket(each.outputs), kept
                each.overhangs = True
        each.overhangs = isinstance(dim, Sym) and (each.overhangs or each.after != 0)
    return windows


def _prepared(step: Step, x: Tensor, windows: list[_Window], value: Any) -> Tensor:
    for each in windows:
        if each.varies:
            # A size that is never less than SAME's, and that grows with the true size.
            length = (each.outputs - 1) * each.stride + max(each.reach, each.stride)
            x = pad_axis(step.g, x, each.axis, each.before, length - x.dims[each.axis] - each.before, value)
    return mask(step.g, x, [each.axis for each in windows if each.overhangs and not each.varies], value)


def _explicit(windows: list[_Window]) -> dict[str, Any]:
    if not any(each.varies for each in windows):
        return {}
    before, after = zip(*((0, 0) if each.varies else (each.before, each.after) for each in windows), strict=True)
    return {"auto_pad": None, "ceil_mode": None, "pads": [*before, *after]}


def _transformed_axes(windows: list[_Window]) -> list[int]:
    """Without a stride, a GPU may convolve by Winograd's method or an FFT, which spread a NaN beyond its windows."""
    is_transformed = all(each.stride == 1 for each in windows) and any(each.reach > 1 for each in windows)
    return [each.axis for each in windows] if is_transformed else []


def _channels(step: Step, expected: int) -> None:
    step.g.refuse(step[0].dims[1:2], "matches it with a fixed size")
    step.g.equate(step[0].dims[1], expected)


def _conv(step: Step, weights: int = 1, zero: int | None = None, dtype: ir.DataType | None = None) -> list[Tensor]:
    g, is_fused = step.g, step.node.op_type == "FusedConv"
    step.fixed(*range(1, 3 if is_fused else 9))
    filters, per_group, *kernel = step[weights].shape
    _channels(step, per_group * step.attribute("group", 1))
    windows = _windows(step, kernel, "convolves along it")
    for axis in _transformed_axes(windows) if zero is None else ():
        windows[axis - 2].overhangs = True
    step[0] = _prepared(step, step[0], windows, 0 if zero is None else zero_point(step, zero))
    dims = [step[0].dims[0], filters, *(each.outputs for each in windows)]
    if is_fused and step.has(3):  # which is added to the result
        dims[0] = step.compacted(0, 0).dims[0] if step[3].dims[0] != dims[0] else dims[0]
        for axis, dim in enumerate(dims):
            if g.tied(step[3].dims[axis]) != g.tied(dim):
                step[3] = conform(g, step[3], axis, dim)
    dtype = step[7].dtype if step.has(7) else dtype
    return step.emit(dims, dtypes=[dtype or step[0].dtype], attributes=_explicit(windows))


def _conv_transpose(step: Step) -> list[Tensor]:
    g = step.g
    step.fixed(1, 2)
    channels, per_group, *kernel = step[1].shape
    _channels(step, channels)
    windows, mode = _declared(step, kernel, "convolves along it"), step.attribute("auto_pad", "NOTSET")
    if step.attribute("output_shape"):
        raise Rejected("has a fixed output shape")
    dims, masked = [step[0].dims[0], per_group * step.attribute("group", 1)], _transformed_axes(windows)
    for each, extra in zip(windows, step.attribute("output_padding") or [0] * len(kernel), strict=True):
        overlap = each.reach + extra - each.stride
        if mode.startswith("SAME"):
            if overlap < 0 or extra:
                raise Rejected("pads by a rule on which engines disagree")
            each.before = (overlap + (mode == "SAME_LOWER")) // 2
            each.after = overlap - each.before
        dims.append(step[0].dims[each.axis] * each.stride + overlap - each.before - each.after)
        g.require(less(0, dims[-1]))
        masked += [each.axis] * (less(each.after, overlap) == 1)
    step[0] = mask(g, step[0], masked, 0)
    return step.emit(dims)


def _is_rectified(x: Tensor) -> bool:
    if x.op is None:
        return False
    return x.op.op_type == "Relu" or any((each.name, each.value) == ("activation", "Relu") for each in x.op.attributes)


def _pool(step: Step) -> list[Tensor]:
    g, op = step.g, step.node.op_type
    if step.uses(1):
        raise NoRule("gives indices that depend on the allocated size")
    windows, x = _windows(step, list(step.attribute("kernel_shape")), "pools along it"), step[0]
    # After a Relu, zeros do for a maximum too, and a convolution beside the pool can share them.
    is_dilated = max(step.attribute("dilations") or [1]) > 1
    value = lowest(x.dtype) if op == "MaxPool" and (is_dilated or not _is_rectified(x)) else 0
    if is_dilated and op != "LpPool":  # A window may then hold nothing but padding.
        g.refuse([x.dims[w.axis] for w in windows if w.before != 0 and w.after != 0], "dilates over its padding")
    outputs, attributes = [each.outputs for each in windows], _explicit(windows)
    if any(each.drops for each in windows):
        if is_dilated or step.attribute("count_include_pad"):
            raise Rejected("drops a window that other engines keep")
        ends = [(w.outputs - 1) * w.stride + w.reach - w.before - x.dims[w.axis] for w in windows]
        pads = [*(each.before for each in windows), *(max(at_bucket(end), 0) for end in ends)]
        attributes = {"auto_pad": None, "ceil_mode": None, "pads": pads}
    step[0] = _prepared(step, x, windows, value)
    (result,) = step.emit([*x.dims[:2], *outputs], attributes=attributes)
    overhanging = [x.dims[each.axis] for each in windows if each.overhangs or each.varies]
    if op != "AveragePool" or not padded_axes(overhanging):
        return [result]
    if step.attribute("count_include_pad"):
        if step.attribute("ceil_mode") and any(each.stride > 1 for each in windows):
            g.refuse(overhanging, "counts its own padding in a window that is cut short")
        return [result]
    # The same pool over ones gives the share of each window that is real.
    step[0] = _prepared(step, expand(g, g.constant(1, x.dtype), [1, 1, *x.dims[2:]]), windows, 0)
    return [g.math("Div", result, step.emit([1, 1, *outputs], attributes=attributes)[0])]


def _stft(step: Step) -> list[Tensor]:
    (batch, samples, *_), (hop,) = step.compacted(0, 1).dims, step.constants(1)
    step.fixed(2)
    step.g.refuse(step[0].dims[2:], "matches it with a fixed size")
    step.g.depend([samples], "convolves along it")
    length = step.constants(3)[0] if step.has(3) else step[2].shape[0]
    step.g.require(at_most(length, samples))
    return step.emit(
        [batch, (samples - length) // hop + 1, length // 2 + 1 if step.attribute("onesided", 1) else length, 2]
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Conv", "com.microsoft.FusedConv"], _conv),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    "ConvInteger": partial(_conv, zero=2, dtype=ir.DataType.INT32),
    "ConvTranspose": _conv_transpose,
    "QLinearConv": partial(_conv, weights=3, zero=2),
    "STFT": _stft,
}
