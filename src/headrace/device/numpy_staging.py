"""The native module's functions in NumPy: its reference in tests, and its stand-in where nothing could compile it."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.device.host import host_array
from headrace.shapes.layout import read_table, shape_key
from headrace.shapes.padding import pad
from headrace.shapes.specs import Array

Send = Callable[[int, int], object]
"""Told the offset and size of each stretch of the target as soon as it is written."""


def inspect(feed: object, names: tuple[str, ...], dtypes: tuple[Any, ...]) -> tuple[bytes, list[Array]] | None:
    """The key of the feed's shapes and its arrays in order; None unless every array can be copied as it is."""
    if type(feed) is not dict or len(feed) != len(names):
        return None
    arrays: list[Any] = [feed.get(name) for name in names]
    for array, dtype in zip(arrays, dtypes, strict=True):
        if type(array) is not np.ndarray or dtype is None or array.dtype != dtype:
            return None
        if not (array.flags.c_contiguous and array.flags.aligned):
            return None
    return shape_key(array.shape for array in arrays), arrays


def gather(target: int, arrays: list[Any], table: bytes, threads: int, send: Send | None) -> None:
    """Write each array that is not None, padded, to its place in a layout's table."""
    written = []
    for index, offset, constant, constant_axes, shape in read_table(table):
        if (array := arrays[index]) is None:
            continue
        padded = pad(array, shape, constant_axes, np.frombuffer(constant.ljust(array.itemsize, b"\0"), array.dtype, 1))
        if padded.size:
            host_array(target + offset, shape, padded.dtype)[...] = padded
            written += [offset, offset + padded.nbytes]
    if written and send is not None:
        send(written[0], written[-1] - written[0])


def clone(array: Array) -> Array:
    return array.copy()


def copy(target: int, source: int, size: int, threads: int, send: Send | None) -> None:
    ctypes.memmove(target, source, size)
    if size and send is not None:
        send(0, size)
