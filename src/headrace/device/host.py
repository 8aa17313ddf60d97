"""NumPy arrays over memory that something else owns."""

from math import prod
from types import SimpleNamespace

import numpy as np

from headrace.shapes.specs import Array, DType, Shape


def host_array(address: int, shape: Shape, dtype: DType, owner: object = None) -> Array:
    """A writable array at `address` that keeps `owner` alive."""
    size = prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.ndarray(shape, dtype, np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)))
