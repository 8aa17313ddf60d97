"""Convolutions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.activations import activate
from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.operators.table import along, lowers
from headrace.backends.lowered.operators.windows import windows
from headrace.backends.lowered.run import Run, Value, require


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _laid_out(run: Run, x: Tensor, w: Value) -> tuple[Tensor, Tensor]:
    if run.style.channels_last and x.ndim == 4:
        return _channels_last(x), run.derived("channels last", _channels_last, w)
    return x, run.tensor(w)


@lowers("Conv", "com.microsoft.FusedConv", anywhere=(1,))
def conv(
    run: Run,
    x: Tensor,
    w: Value,
    b: Tensor | None = None,
    added: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    _, depth, *kernel = w.shape
    at = windows(x.shape[2:], tuple(kernel), strides, dilations, pads, auto_pad)
    require(x.shape[1] == depth * group, "the input and the filters differ in channels")
    require(min(at.counts) > 0, "the input is smaller than the filters")
    padding = at.before
    if at.before != at.after:
        x, padding = pad_with(x, at.before, at.after), (0,) * len(kernel)
    geometry = at.strides, padding, at.dilations, False, (0,) * len(kernel), group
    x, w = _laid_out(run, x, w)
    y = products.convolve(x, w, b, *geometry, run.style.cudnn)
    return activate(run, y if added is None else y + added, activation, activation_params)


@lowers("ConvTranspose", anywhere=(1,))
def conv_transpose(
    run: Run,
    x: Tensor,
    w: Value,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.ndim - 2
    zeros = [0] * rank
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or zeros
    pads = pads if pads and auto_pad != "VALID" else zeros * 2
    before, after = list(pads[:rank]), list(pads[rank:])
    for axis, size in enumerate(x.shape[2:]):
        if output_shape or auto_pad.startswith("SAME"):
            whole = (size - 1) * strides[axis] + (w.shape[2 + axis] - 1) * dilations[axis] + 1 + extra[axis]
            wanted = output_shape[axis - rank] if output_shape else min(size * strides[axis], whole)
            before[axis] = (max(whole - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
            after[axis] = whole - wanted - before[axis]
    grown = [first - last + more for first, last, more in zip(before, after, extra, strict=True)]
    x, w = _laid_out(run, x, w)
    if all(0 <= more < stride for more, stride in zip(grown, strides, strict=True)):
        return products.convolve(x, w, b, strides, before, dilations, True, grown, group, run.style.cudnn)
    y = products.convolve(x, w, None, strides, zeros, dilations, True, zeros, group, run.style.cudnn)
    y = pad_with(y, zeros, [max(more - last, 0) for more, last in zip(extra, after, strict=True)])
    y = pad_with(
        y, [-first for first in before], [min(more - last, 0) for more, last in zip(extra, after, strict=True)]
    )
    return y if b is None else y + along(b, 1, y.ndim)
