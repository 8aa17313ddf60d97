"""`copy` reads another library's read-only tensor, and never writes to it."""

from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.device import dlpack

ONES = np.ones(8, np.uint8)


class Exporter:
    """It offers DLPack and nothing else."""

    def __init__(self, inner, read_only=False):
        self.inner, self.read_only, self.__dlpack_device__ = inner, read_only, inner.__dlpack_device__

    def __dlpack__(self, **keywords):
        capsule = self.inner.__dlpack__(**keywords)
        dlpack._Versioned.from_address(dlpack._pointer_of(capsule, b"dltensor_versioned")).flags |= self.read_only
        return capsule


class OldExporter(bytes):
    """Its capsule is from before DLPack had flags, so only its buffer says that it is read-only."""

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return dlpack.export(np.frombuffer(self, np.uint8).ctypes.data, (8,), ONES.dtype, (1, 0), self, None)


def by_interface(tensor, read_only):
    interface = {"data": (tensor.address, read_only), "shape": tensor.shape, "typestr": "|u1", "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=tensor)


@pytest.mark.parametrize("versioned", [True, False])
def test_bytes_are_not_overwritten(device, versioned):
    frozen = bytes(8) if versioned else OldExporter(8)
    theirs = Exporter(np.frombuffer(frozen, np.uint8)) if versioned else frozen
    for source in (ONES, device.upload(ONES)):
        with pytest.raises(hr.InputError, match="read-only"):
            hr.copy(theirs, source)
    assert not any(frozen)
    assert not device.upload(theirs).numpy().any()


@pytest.mark.parametrize("offer", [Exporter, by_interface])
def test_a_tensor_is_written_only_if_its_owner_allows_it(device, offer):
    tensor, stream = device.upload(ONES * 3), device.stream()
    tensor.ready.synchronize()
    with pytest.raises(hr.InputError, match="read-only"):
        hr.copy(offer(tensor, True), ONES, stream=stream)
    assert (device.upload(offer(tensor, True)).numpy() == 3).all()
    hr.copy(offer(tensor, False), ONES, stream=stream).synchronize()
    assert (tensor.numpy() == 1).all()
