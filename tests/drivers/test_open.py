import ctypes
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import headrace as hr
from headrace.drivers import entry_points, parse_name
from headrace.drivers.cuda import CudaDriver
from headrace.drivers.gpu import Runtime
from headrace.drivers.hip import HipDriver


@pytest.mark.parametrize(
    ("name", "parsed"), [("cpu", ("cpu", 0)), (" CUDA:1 ", ("cuda", 1)), ("cuda", ("cuda", 0)), ("hip:2", ("hip", 2))]
)
def test_names(name, parsed):
    assert parse_name(name) == parsed


@pytest.mark.parametrize("name", ["", "gpu", "cuda:", "cuda:-1", "cuda:0:0"])
def test_an_unknown_name_lists_the_choices(name):
    with pytest.raises(hr.InputError, match=r"cuda:N.*hip:N"):
        parse_name(name)


def test_missing_bindings_are_named_and_auto_takes_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setitem(sys.modules, "rocm.bindings", None)
    with pytest.raises(hr.DeviceError, match="cuda-bindings is not installed"):
        CudaDriver(0)
    with pytest.raises(hr.DeviceError, match=r"rocm-bindings-hip is not installed.*`rocm` extra"):
        HipDriver(0)
    assert hr.devices() == ["cpu"] and parse_name("auto") == ("cpu", 0)


@pytest.mark.gpu
def test_a_gpu_is_the_default_and_a_missing_one_is_named():
    assert hr.Device().name == "cuda:0" and hr.Device().description
    with pytest.raises(hr.DeviceError, match="there is no cuda:999"):
        hr.Device("cuda:999")


def test_the_second_gpu_is_used_with_no_context_on_the_first(monkeypatch):
    """As in CUDA 12 and later, a runtime call makes the context that it needs, and so does cudaSetDevice."""
    contexts, stack = set(), [None]

    def retain(device):
        contexts.add(device)
        return 0, device

    def set_device(device):
        stack[-1] = retain(device)[1]

    runtime = SimpleNamespace(
        cudaGetDeviceCount=lambda: (0, 2),
        cudaError_t=Mock(),
        cudaMemcpyKind=int,
        cudaGetDevice=lambda: (0, stack[-1] or 0),
        cudaSetDevice=set_device,
        cudaFree=lambda _: retain(stack[-1] or 0),
        cudaMalloc=lambda _: retain(stack[-1] or 0),
    )
    driver = SimpleNamespace(
        cuDeviceGet=lambda index: (0, index),
        cuDeviceGetName=lambda *_: (0, b"GPU"),
        cuDevicePrimaryCtxRetain=retain,
        cuCtxPushCurrent=stack.append,
        cuCtxPopCurrent=stack.pop,
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(runtime=runtime, driver=driver))
    monkeypatch.setattr(ctypes, "CDLL", Mock())
    monkeypatch.setattr(entry_points.EntryPoints, "table", Mock())
    assert CudaDriver(1).allocate(8) == 1
    assert contexts == {1} and stack == [None]


def test_a_call_has_its_device_current_and_restores_the_callers():
    current = [0]
    vendor = SimpleNamespace(xGetDevice=lambda: (0, current[-1]), xSetDevice=current.append, xWork=lambda: current[-1])
    assert Runtime(vendor, "x", 1).Work() == 1
    assert Runtime(vendor, "x", 0).Work() == 0
    assert current == [0, 1, 0]
