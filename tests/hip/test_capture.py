"""What HIP does to a capture, and a capture to other work."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace as hr
from headrace.device.graph import DriverGraph
from headrace.device.stream import Event
from headrace.drivers import hip_graph, rocm
from headrace.errors import CaptureInterruptedError
from tests.watched import delay

pytestmark = pytest.mark.hip
VALUES = np.arange(1, 65, dtype=np.uint8)


def on_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def check_a_capture_beside(work, device, stream):
    tensor = device.upload(VALUES, stream)

    def record():
        device.driver.fill(tensor.address, b"\7", VALUES.size, stream.handle)
        work()

    graph = DriverGraph(record, stream)
    assert (device.download(tensor, stream) == VALUES).all()
    graph.launch(stream)
    assert (device.download(tensor, stream) == 7).all()
    graph.close()


def fork_and_never_join(stream):
    driver, fork = stream.device.driver, stream.device.driver.create_stream()
    block, event = driver.allocate(2), driver.create_event()
    driver.fill(block, b"\0", 1, stream.handle)
    driver.record(event, stream.handle)
    driver.wait_event(fork, event)
    driver.fill(block, b"\1", 1, stream.handle)
    driver.fill(block + 1, b"\1", 1, fork)


def wait_for_the_device(_):
    on_another_thread(rocm.load().bindings.hipDeviceSynchronize)


@pytest.mark.parametrize("spoil", [hr.Stream.synchronize, fork_and_never_join, wait_for_the_device])
def test_a_stream_goes_on_after_a_failed_capture(amd, spoil):
    stream = amd.stream()
    delay(stream, 0.01)
    earlier = amd.upload(VALUES, stream)
    with pytest.raises(hr.CaptureError) as raised:
        DriverGraph(lambda: spoil(stream), stream)
    assert isinstance(raised.value, CaptureInterruptedError) == (spoil is wait_for_the_device)
    assert (on_another_thread(earlier.numpy) == VALUES).all()
    check_a_capture_beside(lambda: None, amd, stream)


@pytest.mark.standin  # later versions of HIP mend the stream themselves
@pytest.mark.parametrize("spoil", [hr.Stream.synchronize, fork_and_never_join])
def test_a_ruined_stream_refuses_work_and_is_never_handed_out_again(amd, spoil):
    stream, block = amd.stream(), amd.empty(1)
    ruined = stream.handle
    with pytest.raises(hr.CaptureError):
        DriverGraph(lambda: spoil(stream), stream)
    with pytest.raises(hr.DeviceError, match="Invalidated"):
        amd.driver.fill(block.address, b"\0", 1, ruined)
    assert stream.handle != ruined and ruined not in amd.spare_streams


def test_an_engines_own_error_keeps_the_stream(amd):
    stream = amd.stream()
    handle = stream.handle
    with pytest.raises(ZeroDivisionError):
        DriverGraph(lambda: 1 / 0, stream)
    assert stream.handle == handle


def test_the_default_stream_cannot_be_captured(amd):
    with pytest.raises(hr.DeviceError, match="hipErrorStreamCaptureUnsupported"):
        amd.driver.capture(lambda: None, 0)


@pytest.mark.parametrize("run", [on_another_thread, lambda work: work()], ids=["another thread", "its own"])
def test_requests_allocate_wait_and_free_beside_a_capture(amd, run):
    def request():
        values = np.ones(100_000)
        assert (amd.upload(values, amd.stream()).numpy() == values).all()
        Event(amd, None).synchronize()
        amd.trim()

    with amd.driver.counting() as calls:
        check_a_capture_beside(lambda: run(request), amd, amd.stream())
    assert all(calls[name] for name in ("allocate", "allocate_pinned", "free", "free_pinned"))


def test_an_event_from_before_a_capture_may_be_used_during_it(amd):
    stream, other, driver = amd.stream(), amd.stream(), amd.driver
    delay(stream, 0.01)
    event = stream.record()

    def use():
        assert driver.query(event.handle)
        driver.wait_event(other.handle, event.handle)
        driver.synchronize(event.handle)

    check_a_capture_beside(lambda: on_another_thread(use), amd, stream)


def test_a_wait_for_every_stream_spares_the_programs_own_global_capture(amd):
    hip, stream = rocm.load().bindings, amd.driver.create_stream()
    everything = amd.driver.create_event()
    assert not hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)[0]
    try:
        amd.driver.record_all(everything)
        amd.driver.synchronize(everything)
    finally:
        status, _ = hip.hipStreamEndCapture(stream)
    assert not status


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("host", ["pageable source", "pinned source", "pageable target"])
def test_a_copy_with_an_end_on_the_host_is_refused(amd, host, rows):
    stream, tensor = amd.stream(), amd.empty(64)
    array = (amd.pinned if "pinned" in host else np.empty)(64, np.float32)
    target, source = (tensor.address, array.ctypes.data)[:: 1 if "source" in host else -1]

    def record():
        amd.driver.copy_rows(tensor.address, 16, tensor.address + 128, 16, 8, rows, stream.handle)
        amd.driver.copy_rows(target, 16, source, 16, 8, rows, stream.handle)

    with pytest.raises(hr.CaptureError, match="host memory"):
        DriverGraph(record, stream)


def test_a_host_function_is_refused(amd):
    stream = amd.stream()
    with pytest.raises(hr.CaptureError, match="calls back"):
        DriverGraph(lambda: delay(stream, 0), stream)


def test_copies_that_cannot_be_read_are_refused(amd, monkeypatch):
    stream, tensor = amd.stream(), amd.empty(2)
    monkeypatch.setattr(hip_graph, "_VERBOSE", 0)
    with pytest.raises(hr.CaptureError, match="does not show"):
        DriverGraph(lambda: amd.driver.copy(tensor.address, tensor.address + 4, 4, stream.handle), stream)


def test_copies_are_read_without_a_writable_folder(amd, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    stream = amd.stream()
    source, target = amd.upload(VALUES, stream), amd.upload(0 * VALUES, stream)
    graph = DriverGraph(lambda: amd.driver.copy(target.address, source.address, VALUES.size, stream.handle), stream)
    graph.launch(stream)
    assert (amd.download(target, stream) == VALUES).all()
    graph.close()
