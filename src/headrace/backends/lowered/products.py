"""Every floating-point matrix product and convolution, so that their precision is chosen in one place."""

from collections.abc import Sequence

import torch


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """NumPy's `a @ b + bias`."""
    if bias is None:
        return torch.matmul(a, b)
    if b.ndim == 2 and a.ndim >= 2 and bias.shape == b.shape[1:]:
        return torch.addmm(bias, a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    return torch.matmul(a, b) + bias


def convolve(
    x: torch.Tensor,
    w: torch.Tensor,
    b: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    cudnn: bool,
) -> torch.Tensor:
    """The flags are given for this one call, so the program's own settings neither count nor change."""
    benchmark, deterministic, allow_tf32 = False, False, True
    geometry = stride, padding, dilation, transposed, output_padding, groups
    return torch._convolution(x, w, b, *geometry, benchmark, deterministic, cudnn, allow_tf32)
