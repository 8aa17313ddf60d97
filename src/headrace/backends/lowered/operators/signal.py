"""Fourier transforms and their windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import axis_of, lowers, widened
from headrace.backends.lowered.run import Run, require
from headrace.backends.lowered.weights import TORCH_TYPES
from headrace.shapes.specs import Array


@lowers("DFT", host=(1, 2))
def fourier(
    run: Run,
    x: Tensor,
    length: Array | None = None,
    axis: Any = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    """The last axis holds a real number, or the two parts of a complex one."""
    along = axis_of((-2 if opset >= 20 else 1) if axis is None else axis if type(axis) is int else axis.item(), x.ndim)
    require(x.shape[-1] in (1, 2), "the last axis must be of size 1 or 2")
    parts, size = widened(x).unbind(-1), None if length is None else length.item()
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    if inverse and onesided:
        return torch.fft.irfft(signal, size, along).unsqueeze(-1).to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, size, along).resolve_conj()).to(x.dtype)


@lowers("STFT", host=(1, 3))
def short_time_fourier(
    run: Run, x: Tensor, step: Array, window: Tensor | None = None, length: Array | None = None, *, onesided: int = 1
) -> Tensor:
    size = length.item() if length is not None else x.shape[1] if window is None else len(window)
    frames = (x if x.ndim == 3 else x.unsqueeze(2)).unfold(1, size, step.item())
    return fourier(run, (frames if window is None else frames * window).mT, opset=20, onesided=onesided)


def _window(terms: Sequence[float], run: Run, size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    count = size.item()
    angles = torch.arange(count, dtype=torch.float64, device=run.device) * (2 * math.pi) / (count - (not periodic))
    return (terms[0] + terms[1] * angles.cos() + terms[2] * (2 * angles).cos()).to(TORCH_TYPES[output_datatype])


for _name, _terms in {
    "Hann": (0.5, -0.5, 0),
    "Hamming": (25 / 46, -21 / 46, 0),
    "Blackman": (0.42, -0.5, 0.08),
}.items():
    lowers(f"{_name}Window", host=(0,), grows=True)(partial(_window, _terms))
