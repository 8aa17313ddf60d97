"""Operators that read or write an image at computed places."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.indexing import clamped
from headrace.backends.lowered.operators.table import ints, lowers, widened
from headrace.backends.lowered.operators.windows import windows
from headrace.backends.lowered.run import Run, require
from headrace.shapes.specs import Array

_GRID_MODES = {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2}
_GRID_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


@lowers("GridSample", "com.microsoft.GridSample")
def grid_sample(
    run: Run, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    sample = torch.grid_sampler_2d if x.ndim == 4 else torch.grid_sampler_3d
    settings = _GRID_MODES[mode], _GRID_PADDINGS[padding_mode], bool(align_corners)
    return sample(wide := widened(x), grid.to(wide.dtype), *settings).to(x.dtype)


@lowers("AffineGrid", host=(1,), grows=True)
def affine_grid(run: Run, theta: Tensor, size: Array, *, align_corners: int = 0) -> Tensor:
    """Its products are written out, since TF32 would move a sample by a good part of a pixel."""
    sizes = ints(size)[2:]
    grid = theta[:, :, -1].view(len(theta), *[1] * len(sizes), -1)
    for axis, count in enumerate(reversed(sizes)):
        edge = 1 if align_corners else 1 - 1 / count
        line = torch.linspace(-edge, edge, count, dtype=theta.dtype, device=run.device).view(-1, *[1] * (axis + 1))
        grid = grid + line * theta[:, :, axis].view(len(theta), *[1] * len(sizes), -1)
    return grid


def _bin_weights(start: Tensor, extent: Tensor, samples: Tensor, most: int, bins: int, size: int) -> Tensor:
    """For each region and each of its bins, the mean weight that the bin's samples give each row or column."""
    like = {"dtype": start.dtype, "device": start.device}
    start, extent, samples = (each.view(-1, 1, 1) for each in (start, extent, samples))
    numbers = torch.arange(most, **like)
    at = start + (torch.arange(bins, **like)[:, None] + (numbers + 0.5) / samples.clamp(min=1)) * (extent / bins)
    counts = (numbers < samples) & (at >= -1) & (at <= size)
    weights = (1 - (at.clamp(0, size - 1)[..., None] - torch.arange(size, **like)).abs()).clamp(min=0)
    return weights.masked_fill(~counts[..., None], 0).sum(2) / samples.clamp(min=1)


@lowers("RoiAlign", folds=False)
def roi_align(
    run: Run,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """The mean of bilinear samples on a grid is a product with one matrix for the rows and one for the columns."""
    require(regions.shape == (len(images), 4), "there must be four numbers and an image for each region")
    images, (batch, channels, height, width) = clamped(run, images, len(x), 0), x.shape
    centres = coordinate_transformation_mode == "half_pixel" or (not coordinate_transformation_mode and opset >= 16)
    corners, weights = widened(regions) * spatial_scale - 0.5 * centres, []
    for axis, bins, size in ((1, output_height, height), (0, output_width, width)):
        start, extent = corners[:, axis], corners[:, axis + 2] - corners[:, axis]
        extent = extent if centres else extent.clamp(min=1)
        samples = torch.full_like(extent, sampling_ratio) if sampling_ratio else (extent / bins).ceil()
        most = sampling_ratio or int(np.nan_to_num(run.array(samples), posinf=0).max(initial=0))
        weights.append(_bin_weights(start, extent, samples, most, bins, size).to(x.dtype))
    is_image = images.view(-1, 1, 1, 1) == torch.arange(batch, device=x.device)[:, None]
    rows = (weights[0].unsqueeze(2) * is_image).flatten(2)
    flat = x.permute(0, 2, 1, 3).reshape(batch * height, channels * width)
    # A few regions at a time, since each one's rows span the image's whole width.
    parts = [
        products.matmul(products.matmul(some, flat).view(len(some), output_height * channels, width), columns.mT)
        for some, columns in zip(rows.split(64), weights[1].split(64), strict=True)
    ]
    return torch.cat(parts).view(len(images), output_height, channels, output_width).transpose(1, 2)


@lowers("Col2Im", host=(1, 2))
def columns_to_image(
    run: Run,
    x: Tensor,
    image: Array,
    block: Array,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    sizes, kernel = tuple(ints(image)), tuple(ints(block))
    at, total = windows(sizes, kernel, strides, dilations, pads, ""), math.prod(sizes)
    require(x.shape[2] == math.prod(at.counts), "the number of columns does not fit the image")
    # What falls into the padding is added up in one more place, and dropped.
    places = at.of(torch.arange(total, device=x.device).view(sizes), total).reshape(x.shape[2], -1).t().reshape(-1)
    x = x.unflatten(1, (-1, math.prod(kernel))).flatten(2)
    return x.new_zeros(*x.shape[:2], total + 1).index_add(2, places, x)[..., :total].unflatten(2, sizes)


@lowers("MaxUnpool", host=(2,))
def max_unpool(
    run: Run,
    x: Tensor,
    places: Tensor,
    shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    grown = [(x.shape[2 + i] - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[rank + i] for i in range(rank)]
    sizes = ints(shape) or [*x.shape[:2], *grown]
    require(places.shape == x.shape, "the indices and the values differ in shape")
    places = clamped(run, places.reshape(-1), math.prod(sizes), 0)
    return x.new_zeros(math.prod(sizes)).scatter(0, places, x.reshape(-1)).view(sizes)
