"""Matrix products and convolutions at ONNX Runtime's precision, whatever PyTorch's global settings are."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from headrace.backends.lowered import cublas

uses_tf32: ContextVar[bool] = ContextVar("uses_tf32", default=True)
"""Whether float32 is multiplied in TF32 on this thread."""
used_pytorchs: ContextVar[bool] = ContextVar("used_pytorchs", default=False)
"""Set when a product on this thread is PyTorch's own, whose workspace PyTorch keeps for each stream."""


def matmul(a: Any, b: Any, bias: Any = None, *, out: Any = None) -> Any:
    """`a @ b + bias`, with NumPy's broadcasting."""
    is_row = bias is not None and b.ndim == 2 and bias.shape == b.shape[1:]
    is_ours = _needs_cublas(a, b) and (out is None or out.stride(-1) == 1)
    if not is_ours:
        used_pytorchs.set(True)
    if a.ndim < 2 or b.ndim < 2 or not (is_ours or is_row):
        product = torch.matmul(a, b, out=out)
    elif b.ndim == 2:
        rows, row = a.flatten(0, -2), bias if is_row else None
        if is_ours:
            product = a.new_empty(len(rows), b.shape[1]) if out is None else out
            cublas.multiply(rows, b, row, product, uses_tf32.get())
        else:
            product = torch.addmm(row, rows, b, out=out)
        product, bias = product.view(*a.shape[:-1], b.shape[1]), None if is_row else bias
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.shape[:-2] != b.shape[:-2] else a.shape[:-2]
        left, right = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (a, b))
        product = a.new_empty(len(left), a.shape[-2], b.shape[-1]) if out is None else out
        cublas.multiply(left, right, None, product, uses_tf32.get())
        product = product.view(*batch, *product.shape[1:])
    return product if bias is None else torch.add(product, bias, out=out)


def _needs_cublas(a: Any, b: Any) -> bool:
    """PyTorch's own product will do where the program's setting is the one wanted. A tracer sees no other."""
    if not (a.is_cuda and a.dtype is b.dtype is torch.float32 and torch.version.cuda):
        return False
    is_valid = a.numel() and b.numel() and a.ndim > 1 and b.ndim > 1 and a.shape[-1] == b.shape[-2]
    suits = (torch.backends.cuda.matmul.fp32_precision == "tf32") == uses_tf32.get()
    return bool(is_valid) and not suits and not torch._C._len_torch_dispatch_stack()


def addmm(bias: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Any:
    if (alpha, beta) != (1, 1):
        used_pytorchs.set(True)
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
    return matmul(a, b, bias[0] if bias.ndim == 2 and not bias.stride(0) else bias, out=out)


def convolve(
    x: Any,
    w: Any,
    b: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    cudnn: bool,
) -> Any:
    geometry = stride, padding, dilation, transposed, output_padding, groups
    benchmark = deterministic = False
    return torch._convolution(x, w, b, *geometry, benchmark, deterministic, cudnn, uses_tf32.get())
