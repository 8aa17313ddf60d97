"""The CPU driver exposes the faults that the other tests rely on it to expose."""

import ctypes
import signal
import threading

import pytest

import headrace as hr
from headrace.drivers.cpu import CpuDriver
from headrace.drivers.schedule import Schedule
from tests.watched import cpu_devices, stalled

SEEDS = range(40)


def ran(order, seed=0, waits=False):
    """The order in which a writer's and then a reader's work ran, when the host waits for the reader first."""
    (device,), log = cpu_devices(1, order, seed), []
    writer, reader = device.stream(), device.stream()
    device.driver.enqueue(lambda: log.append("write"), writer.handle)
    if waits:
        reader.wait(writer.record())
    device.driver.enqueue(lambda: log.append("read"), reader.handle)
    reader.synchronize()
    writer.synchronize()
    return tuple(log)


def test_late_exposes_a_missing_wait():
    assert ran("late") == ("read", "write")
    assert ran("late", waits=True) == ("write", "read")


def test_seeds_try_both_orders_unless_there_is_a_wait():
    assert {ran("seeded", seed) for seed in SEEDS} == {("read", "write"), ("write", "read")}
    assert {ran("seeded", seed, waits=True) for seed in SEEDS} == {("write", "read")}


def test_a_seed_repeats_its_order():
    assert [ran("seeded", seed) for seed in SEEDS] == [ran("seeded", seed) for seed in SEEDS]


def test_late_runs_nothing_past_the_awaited_event():
    (device,), log = cpu_devices(), []
    stream = device.stream()
    device.driver.enqueue(lambda: log.append(1), stream.handle)
    event = stream.record()
    device.driver.enqueue(lambda: log.append(2), stream.handle)
    assert not event.done() and log == []
    event.synchronize()
    assert log == [1]


def test_fresh_memory_and_memory_freed_too_early_read_as_poison():
    (device,) = cpu_devices()
    driver, stream = device.driver, device.stream()
    source, target = driver.allocate_pinned(4), driver.allocate(4)
    assert ctypes.string_at(source, 4) == ctypes.string_at(target, 4) == b"\xff" * 4
    ctypes.memmove(source, b"good", 4)
    ctypes.memset(target, 0, 4)
    driver.copy(target, source, 4, stream.handle)
    driver.free_pinned(source)
    stream.synchronize()
    assert ctypes.string_at(target, 4) == b"\xff" * 4


@pytest.mark.parametrize("order", ["late", "seeded", "threads"])
def test_a_failure_travels_with_the_next_event_only(order):
    (device,) = cpu_devices(order=order)
    stream = device.stream()
    before = stream.record()
    device.driver.enqueue(lambda: 1 / 0, stream.handle)
    failed, after = stream.record(), stream.record()
    after.synchronize()
    before.synchronize()
    with pytest.raises(ZeroDivisionError):
        failed.synchronize()


def test_threads_run_without_a_host_wait_and_past_a_stalled_stream():
    (device,) = cpu_devices(order="threads")
    slow, quick, reached = device.stream(), device.stream(), threading.Event()
    with stalled(slow):
        behind = slow.record()
        device.driver.enqueue(reached.set, quick.handle)
        assert reached.wait(60) and not behind.done()


def test_ctrl_c_ends_a_wait():
    (device,) = cpu_devices(order="threads")
    stream = device.stream()
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with stalled(stream), pytest.raises(KeyboardInterrupt):
            timer.start()
            stream.synchronize()
    finally:
        signal.signal(signal.SIGINT, previous)
    stream.synchronize()


def test_another_devices_stream_is_refused():
    first, second = cpu_devices(2)
    with pytest.raises(hr.DeviceError, match="not a stream of cpu:1"):
        second.driver.enqueue(print, first.stream().handle)


def test_freeing_makes_room():
    driver = CpuDriver(0, Schedule(), capacity=1000)
    address = driver.allocate(600)
    with pytest.raises(hr.OutOfMemoryError):
        driver.allocate(600)
    driver.free(address)
    driver.allocate(900)
    assert driver.memory() == (900, 1000)
