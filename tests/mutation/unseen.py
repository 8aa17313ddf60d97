"""What another library does to a tensor: work that the tensor does not remember, and so cannot order."""

from types import SimpleNamespace

import numpy as np

ONES = np.ones((2, 4), np.float32)


def foreign(tensor, producer=None):
    interface = {"data": (tensor.address, False), "shape": tensor.shape, "typestr": tensor.dtype.str, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface | {"stream": producer}, owner=tensor)


def overwrite(memory, stream):
    stream.device.driver.fill(memory.address, b"\0", 4, stream.handle)


def read(tensor, stream=None):
    """After the work on `stream` and no other."""
    stream, array = stream or tensor.device.stream(), np.zeros(tensor.shape, tensor.dtype)
    tensor.device.driver.copy(array.ctypes.data, tensor.address, array.nbytes, stream.handle)
    stream.synchronize()
    return array


def ones_after(stream):
    """A tensor that holds ones only after the work now on the stream."""
    tensor = stream.device.empty(ONES.shape)
    stream.device.driver.fill(tensor.address, ONES[0, 0].tobytes(), ONES.size, stream.handle)
    tensor.memory.uses[stream] = None
    return tensor
