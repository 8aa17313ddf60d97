"""What the protocol promises, on every driver."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import headrace as hr
from headrace.device.graph import DriverGraph
from headrace.device.host import host_array
from tests.watched import delay, open_device

SIZE = 4096
DATA = np.random.default_rng(0).integers(1, 255, SIZE, np.uint8)
GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip)]


class Rig:
    """A driver, a stream, and zeroed blocks that are freed after the test."""

    def __init__(self, kind):
        self.device = open_device(kind)
        self.driver, self.stream = self.device.driver, self.device.stream()

    @property
    def handle(self):
        return self.stream.handle

    def pinned(self, values=0):
        array = host_array(self.driver.allocate_pinned(SIZE), (SIZE,), DATA.dtype)
        array[:] = values
        return array

    def block(self, values=0):
        address = self.driver.allocate(SIZE)
        self.driver.copy(address, self.pinned(values).ctypes.data, SIZE, self.handle)
        self.stream.synchronize()
        return address

    def read(self, address, stream=None):
        array, stream = self.pinned(), stream or self.stream
        self.driver.copy(array.ctypes.data, address, SIZE, stream.handle)
        stream.synchronize()
        return array.copy()

    def close(self):
        event = self.driver.create_event()
        self.driver.record_all(event)
        self.driver.synchronize(event)
        for address in list(self.driver.pinned):
            self.driver.free_pinned(address)
        for address in list(self.driver.on_device):
            self.driver.free(address)


@pytest.fixture(params=["late", "seeded", "threads", *GPUS])
def rig(request):
    rig = Rig(request.param)
    yield rig
    rig.close()


def test_memory_is_aligned_and_known(rig):
    block, pinned = rig.block(), rig.pinned()
    assert block % 256 == pinned.ctypes.data % 256 == 0
    assert rig.driver.owns(block) and rig.driver.owns(block + SIZE - 1)
    assert not rig.driver.owns(pinned.ctypes.data) and not rig.driver.owns(DATA.ctypes.data)
    used, total = rig.driver.memory()
    assert SIZE <= used < total


def test_out_of_memory_is_typed_and_leaves_the_driver_usable(rig):
    with pytest.raises(hr.OutOfMemoryError):
        rig.driver.allocate(2 * rig.driver.memory()[1])
    assert (rig.read(rig.block(DATA)) == DATA).all()


def test_a_stream_keeps_its_order(rig):
    blocks = [rig.block(DATA), *(rig.block() for _ in range(8))]
    for source, target in pairwise(blocks):
        rig.driver.copy(target, source, SIZE, rig.handle)
        rig.driver.fill(source, b"\0", SIZE, rig.handle)
    assert (rig.read(blocks[-1]) == DATA).all()


@pytest.mark.parametrize("pattern", [b"\7", b"\1\2", b"\5\5\5\5", b"\0\0\x80\x3f", bytes(range(8))])
def test_fill_writes_only_its_range(rig, pattern):
    block, expected = rig.block(DATA), DATA.copy()
    rig.driver.fill(block + 8, pattern, 101, rig.handle)
    expected[8 : 8 + 101 * len(pattern)] = list(pattern * 101)
    assert (rig.read(block) == expected).all()


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("from_pinned", [False, True])
def test_copy_rows_writes_only_its_rows(rig, rows, from_pinned):
    target, source = rig.block(), rig.pinned(DATA).ctypes.data if from_pinned else rig.block(DATA)
    rig.driver.copy_rows(target + 3, 64, source + 1, 32, 13, rows, rig.handle)
    expected = np.zeros_like(DATA)
    expected.reshape(-1, 64)[:rows, 3:16] = DATA.reshape(-1, 32)[:rows, 1:14]
    assert (rig.read(target) == expected).all()


def test_an_event_orders_another_stream(rig):
    block, other, event = rig.block(), rig.device.stream(), rig.driver.create_event()
    delay(rig.stream)
    rig.driver.fill(block, b"\1", SIZE, rig.handle)
    rig.driver.record(event, rig.handle)
    rig.driver.wait_event(other.handle, event)
    rig.driver.record(event, other.handle)  # the wait holds to the record that it saw
    assert (rig.read(block, other) == 1).all()
    rig.driver.destroy_event(event)


def test_an_event_is_done_only_after_its_work(rig):
    block, pinned, event = rig.block(DATA), rig.pinned(), rig.driver.create_event()
    assert rig.driver.query(event)  # never recorded
    delay(rig.stream)
    rig.driver.copy(pinned.ctypes.data, block, SIZE, rig.handle)
    rig.driver.record(event, rig.handle)
    assert not rig.driver.query(event) or (pinned == DATA).all()
    rig.driver.synchronize(event)
    assert rig.driver.query(event) and (pinned == DATA).all()


def test_record_all_covers_every_stream(rig):
    block, event = rig.block(DATA), rig.driver.create_event()
    landings = {rig.device.stream(): rig.pinned() for _ in range(3)}
    for stream, pinned in landings.items():
        delay(stream, 0.01)
        rig.driver.copy(pinned.ctypes.data, block, SIZE, stream.handle)
    rig.driver.record_all(event)
    rig.driver.synchronize(event)
    assert all((pinned == DATA).all() for pinned in landings.values())


def test_elapsed_runs_forwards(rig):
    start, end = (rig.driver.create_event(timed=True) for _ in range(2))
    rig.driver.record(start, rig.handle)
    delay(rig.stream, 0.001)
    rig.driver.record(end, rig.handle)
    rig.driver.synchronize(end)
    assert rig.driver.elapsed(start, end) > 0


def test_work_outlives_its_stream(rig):
    block, stream, event = rig.block(), rig.driver.create_stream(), rig.driver.create_event()
    rig.driver.fill(block, b"\1", SIZE, stream)
    rig.driver.record(event, stream)
    rig.driver.destroy_stream(stream)
    rig.driver.synchronize(event)
    assert (rig.read(block) == 1).all()


def test_any_thread_may_call(rig):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda value: rig.read(rig.block(value), rig.device.stream()), range(16))
        assert [set(result) for result in results] == [{value} for value in range(16)]


def test_an_engine_call_sees_earlier_work(rig):
    block, pinned = rig.block(), rig.pinned()

    def engine():
        if rig.driver.is_host:
            ctypes.memmove(pinned.ctypes.data, block, SIZE)
        else:
            rig.driver.copy(pinned.ctypes.data, block, SIZE, rig.handle)
        return "value"

    rig.driver.fill(block, b"\1", SIZE, rig.handle)
    rig.driver.enqueue(engine, rig.handle)
    rig.stream.synchronize()
    assert (pinned == 1).all()
    rig.driver.fill(block, b"\2", SIZE, rig.handle)
    assert rig.driver.execute(engine, rig.handle) == "value"
    rig.stream.synchronize()
    assert (pinned == 2).all()


def test_a_graph_runs_at_each_launch_and_not_at_capture(rig):
    source, target, other = rig.block(DATA), rig.block(), rig.device.stream()
    graph = rig.driver.capture(lambda: rig.driver.copy(target, source, SIZE, rig.handle), rig.handle)
    assert not rig.read(target).any()
    for value, stream in enumerate([rig.stream, other, rig.stream], 1):
        rig.driver.fill(source, bytes([value]), SIZE, stream.handle)
        rig.driver.launch(graph, stream.handle)
        assert (rig.read(target, stream) == value).all()
    rig.driver.destroy_graph(graph)


def test_a_failed_capture_runs_nothing_and_frees_the_stream(rig):
    block = rig.block(DATA)

    def record():
        rig.driver.fill(block, b"\0", SIZE, rig.handle)
        raise KeyError("the engine's own")

    with pytest.raises(KeyError):
        DriverGraph(record, rig.stream)
    assert (rig.read(block) == DATA).all()


def test_a_wait_inside_a_capture_is_refused(rig):
    block = rig.block(DATA)
    with pytest.raises(hr.DeviceError):
        DriverGraph(rig.stream.synchronize, rig.stream)
    assert (rig.read(block) == DATA).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["cuda"], indirect=True)
def test_a_graph_keeps_its_own_copy_of_an_uploaded_table(rig):
    block = rig.block()
    table = host_array(int(rig.driver._call("MallocHost", SIZE)), (SIZE,), DATA.dtype)  # an engine's, not ours
    table[:] = DATA
    graph = rig.driver.capture(lambda: rig.driver.copy(block, table.ctypes.data, 100, rig.handle), rig.handle)
    table[:] = 0
    rig.driver.launch(graph, rig.handle)
    assert (rig.read(block)[:100] == DATA[:100]).all()
    rig.driver.destroy_graph(graph)


@pytest.mark.parametrize("rig", GPUS, indirect=True)
def test_a_graph_that_downloads_is_refused(rig):
    block, pinned = rig.block(), rig.pinned()
    with pytest.raises(hr.CaptureError, match="host memory"):
        rig.driver.capture(lambda: rig.driver.copy(pinned.ctypes.data, block, SIZE, rig.handle), rig.handle)
