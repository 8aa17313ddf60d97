"""Where the windows of a convolution or a pool lie."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.run import require


class Windows(NamedTuple):
    """Each field has one number for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    beyond: Sequence[int]
    """How far the last window reaches past the data. Rounding up can take it past the padding too."""
    counts: Sequence[int]

    def of(self, x: Tensor, fill: float) -> Tensor:
        """A view with one more axis for each spatial one, along which lie the elements of a window."""
        x = pad_with(x, self.before, [max(width, 0) for width in self.beyond], fill)
        first = x.ndim - len(self.kernel)
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.strides, self.dilations, strict=True)):
            x = x.unfold(first + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x


@lru_cache(4096)
def windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    may_cut: bool = False,
) -> Windows:
    """With `may_cut`, automatic padding is negative where the strides skip data, as in ONNX Runtime's pools."""
    rank = len(kernel)
    require(len(sizes) == rank, "the input and the kernel differ in rank")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0,) * 2 * rank
    found = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span, before, after = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            total = (-(-size // stride) - 1) * stride + span - size
            total = total if may_cut else max(total, 0)
            before = int((total + (auto_pad == "SAME_LOWER")) / 2)
            after = total - before
        count = (size + before + after - span + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and (count - 1) * stride >= size + before:
            count -= 1
        found.append((before, after, (count - 1) * stride + span - size - before, count))
    return Windows(kernel, strides, dilations, *zip(*found, strict=True))
