"""Devices, streams and tensors as a user meets them."""

import subprocess
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import headrace as hr
from headrace.device.device import LEASE_FROM
from headrace.device.stream import as_stream
from tests.watched import cpu_devices, delay

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]
VIEWS = [GRID, GRID.T, GRID[::-1, 1:], np.broadcast_to(GRID[0], (2, 4)), GRID[1, 1, ...], GRID[:0]]


class Exporter:
    """Another library's tensor, known only by DLPack."""

    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def same(actual, expected):
    return actual.dtype == expected.dtype and np.array_equal(actual, expected)


def test_a_name_gives_one_device():
    assert hr.Device("cpu") is hr.Device("cpu:0") is hr.Device(hr.Device("cpu"))
    assert hr.Device("cpu:1") is not hr.Device("cpu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_comes_back(device, dtype):
    assert same(device.upload(GRID.astype(dtype)).numpy(), GRID.astype(dtype))


@pytest.mark.parametrize("values", [*VIEWS, [[1, 2], [3, 4]], 2.5, np.frombuffer(bytes(range(9)), "i4", offset=1)])
def test_an_upload_has_the_logical_values(device, values):
    result = device.upload(values).numpy()
    assert same(result, np.asarray(values)) and result.flags.c_contiguous and result.flags.writeable


@pytest.mark.parametrize("values", [["a"], np.array(["a"], "T"), None, [[1], [2, 3]], np.broadcast_to(0, 1 << 50)])
def test_an_upload_of_anything_else_is_refused(device, values):
    with pytest.raises(hr.InputError):
        device.upload(values)


@pytest.mark.parametrize(("shape", "dtype"), [(-1, "f4"), (1.5, "f4"), ("ab", "f4"), (1, "nonsense"), (1, ">f4")])
def test_a_bad_shape_or_type_is_refused(device, shape, dtype):
    for make in (device.empty, device.pinned):
        with pytest.raises(hr.InputError):
            make(shape, dtype)


@pytest.mark.parametrize("size", [1, LEASE_FROM])
def test_a_warm_round_trip_allocates_nothing_and_waits_once(device, size):
    array = np.ones(size, np.uint8)
    spares = [make(size, np.uint8) for make in (device.empty, device.pinned, device.pinned)]
    del spares
    before = device.stats()
    device.upload(array).numpy()
    change = {name: value - before[name] for name, value in device.stats().items() if value != before[name]}
    assert change == {"uploads": 1, "downloads": 1, "host_waits": 1}


def test_kept_results_stay_right_and_pin_a_bounded_amount(device):
    device.own.pinned.limit = 8 * LEASE_FROM
    results = [device.upload(np.full(LEASE_FROM, value, np.uint8)).numpy() for value in range(50)]
    assert all((result == value).all() for value, result in enumerate(results))
    assert device.stats()["pinned_bytes"] <= 8 * LEASE_FROM
    del results
    device.trim()
    assert device.stats()["pinned_bytes"] == device.stats()["device_bytes"] == 0


def test_a_stream_waits_for_an_event_without_the_host(device):
    first, second = device.stream(), device.stream()
    delay(first)
    event = first.record()
    with device.driver.counting() as calls:
        second.wait(event)
    second.synchronize()
    assert calls == {"wait_event": 1} and event.done()


@pytest.mark.parametrize("size", [0, 1, LEASE_FROM])
def test_a_download_raises_its_producers_failure(size):
    (device,) = cpu_devices()
    stream, tensor = device.stream(), device.empty(size)
    device.driver.enqueue(lambda: 1 / 0, stream.handle)
    tensor.ready = stream.record()
    with pytest.raises(ZeroDivisionError):
        tensor.numpy()


def test_the_streams_of_other_libraries_are_borrowed_by_handle():
    gpu = SimpleNamespace(driver=SimpleNamespace(is_host=False, default_streams=(1, 2)), spare_streams=[])
    streams = [
        7,
        SimpleNamespace(cuda_stream=7),
        SimpleNamespace(ptr=7),
        SimpleNamespace(__cuda_stream__=lambda: (0, 7)),
    ]
    assert [as_stream(gpu, stream).handle for stream in [*streams, 0, 1, 2]] == [7, 7, 7, 7, 1, 1, 2]
    assert not gpu.spare_streams
    for wrong in ("7", True, -1, object()):
        with pytest.raises(hr.InputError, match="is not a stream"):
            as_stream(gpu, wrong)


@pytest.mark.parametrize("values", [*VIEWS, *(GRID.astype(dtype) for dtype in DTYPES[:-1])])
def test_dlpack_from_and_to_numpy(values):
    (device,) = cpu_devices()
    assert same(np.from_dlpack(device.upload(Exporter(values))), values)


def test_bfloat16_survives_dlpack():
    (device,), values = cpu_devices(), GRID.astype(ml_dtypes.bfloat16)
    assert same(device.upload(Exporter(device.upload(values))).numpy(), values)


def test_an_export_keeps_the_memory_and_shares_it():
    (device,) = cpu_devices()
    tensor = device.upload(GRID)
    view, address = np.from_dlpack(tensor), tensor.address
    del tensor
    device.upload(-GRID).numpy()
    device.trim()
    assert view.ctypes.data == address and same(view, GRID)
    del view
    device.trim()
    assert not device.driver.on_device


def test_an_export_never_copies():
    tensor = cpu_devices()[0].empty(1)
    for keywords in ({"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError, match="only in place"):
            tensor.__dlpack__(**keywords)


def test_another_librarys_host_tensor_is_written_and_let_go(device):
    array = np.zeros((4, 3), np.float32)
    hr.copy(Exporter(array.T), device.upload(GRID))
    assert same(array.T, GRID)
    alive = weakref.ref(array)
    del array
    assert alive() is None


def test_cpu_torch_tensors(device):
    torch = pytest.importorskip("torch")
    values = torch.from_numpy(GRID).bfloat16().requires_grad_().T
    assert same(device.upload(values).numpy(), GRID.T.astype(ml_dtypes.bfloat16))


def test_a_tensor_on_another_device_is_refused(device):
    with pytest.raises(hr.InputError, match="on GPU 5, not on"):
        device.upload(SimpleNamespace(__dlpack_device__=lambda: (2, 5)))


def by_interface(tensor, **changes):
    """The tensor as another library's, known only by the CUDA array interface."""
    interface = {"data": (tensor.address, False), "shape": tensor.shape, "typestr": tensor.dtype.str, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface | changes, tensor=tensor)


@pytest.mark.parametrize("send", ["upload", "copy"])
@pytest.mark.parametrize("gives_stream", [False, True])
def test_a_foreign_tensor_is_ordered_both_ways(device, send, gives_stream):
    producer, stream = device.stream(), device.stream() if gives_stream else None
    source, result = device.upload(0 * GRID, producer), device.empty(GRID.shape)
    delay(producer)
    hr.copy(source, GRID, stream=producer)
    foreign = by_interface(source, stream=producer if device.driver.is_host else producer.handle)
    if send == "upload":
        result = device.upload(foreign, stream)
    else:
        hr.copy(result, foreign, stream=stream)
    device.driver.fill(source.address, b"\0", source.nbytes, producer.handle)
    producer.synchronize()
    assert same(result.numpy(), GRID)


def test_a_dropped_foreign_tensor_is_kept_until_it_has_been_read(device):
    stream, source = device.stream(), device.upload(GRID)
    source.ready.synchronize()
    delay(stream)
    result = device.upload(by_interface(source), stream)
    del source
    device.upload(-GRID).numpy()
    assert same(result.numpy(), GRID)
    del result
    device.trim()
    assert not device.driver.on_device


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"strides": (4, 12)}, "not contiguous"), ({"mask": 1}, "masked"), ({"data": (GRID.ctypes.data, 0)}, "not on")],
)
def test_a_foreign_tensor_that_cannot_be_read_in_place_is_refused(device, changes, message):
    with pytest.raises(hr.InputError, match=message):
        device.upload(by_interface(device.upload(GRID), **changes))


FORK = """
import os, signal, sys
import headrace as hr
from headrace.device.device import Device

def in_child(work):
    if not os.fork():
        signal.alarm(30)
        try:
            print(work(), flush=True)
        except hr.ClosedError as error:
            print("spawn" if "'spawn'" in str(error) else error, flush=True)
        finally:
            os._exit(0)
    os.wait()

in_child(lambda: Device(sys.argv[1]).upload(1).numpy())
device = Device(sys.argv[1])
stream, tensor, pinned = device.stream(), device.upload(2), device.pinned(1)
device.stream()
for use in (tensor.numpy, tensor.ready.synchronize, stream.synchronize, device.stream, lambda: hr.copy(pinned, pinned)):
    in_child(use)
in_child(lambda: Device(sys.argv[1]).upload(3).numpy())
print(tensor.numpy())
"""


@pytest.mark.parametrize(
    "name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip)]
)
def test_fork_works_after_import_and_names_spawn_after_use(name):
    reopened = "3" if name == "cpu" else "spawn"
    result = subprocess.run([sys.executable, "-c", FORK, name], capture_output=True, text=True)
    assert result.stdout.split() == ["1", *["spawn"] * 5, reopened, "2"], result.stderr
