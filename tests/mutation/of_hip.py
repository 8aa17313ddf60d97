"""Scenarios for the GPU driver's own waits. The checker takes a driver at its word, so only results can tell."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import headrace as hr
from headrace.device.stream import Event
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import ONES
from tests.watched import delay


@contextmanager
def _late_ones(device):
    """A pinned array, and the stream that fills it after a while."""
    stream, tensor, array = device.stream(), device.upload(ONES), device.pinned(ONES.shape)
    array.fill(0)
    tensor.ready.synchronize()
    delay(stream, 0.1)
    device.driver.inner.copy(array.ctypes.data, tensor.address, array.nbytes, stream.handle)
    try:
        yield array, stream
    finally:
        device.driver.free(device.driver.allocate(1))  # waits for every stream, whichever wait is dropped


def the_main_thread_waits_for_an_event(device):
    with _late_ones(device) as (array, stream):
        stream.synchronize()
        expect(array == 1)


def another_thread_waits_for_an_event(device):
    with ThreadPoolExecutor(1) as thread, _late_ones(device) as (array, stream):
        thread.submit(stream.synchronize).result()
        expect(array == 1)


def a_stream_waits_for_an_event(device):
    followers = [device.stream(), device.stream()]  # one may share the writer's hardware queue
    with _late_ones(device) as (array, stream):
        for follower in followers:
            follower.wait(stream.record())
        events = [follower.record() for follower in followers]
        while not any(event.done() for event in events):
            pass
        expect(array == 1)


def the_host_waits_for_every_stream(device):
    with _late_ones(device) as (array, _):
        Event(device, None).synchronize()
        expect(array == 1)


def another_thread_waits_for_every_stream(device):
    with ThreadPoolExecutor(1) as thread, _late_ones(device) as (array, _):
        thread.submit(Event(device, None).synchronize).result()
        expect(array == 1)


def the_host_waits_for_every_stream_as_python_exits(device):
    device.driver.inner._waiter._thread.shutdown()
    the_host_waits_for_every_stream(device)


def a_stream_waits_for_every_stream(device):
    follower = device.stream()
    with _late_ones(device) as (array, _):
        follower.wait(Event(device, None))
        follower.synchronize()
        expect(array == 1)


def a_failed_wait_for_every_stream_is_not_done(device):
    def lost(size):
        raise hr.DeviceError("the device is lost")

    device.driver.inner.allocate = lost
    everything = Event(device, None)
    wait(device.driver.inner._device_waits.values())
    expect(raises(hr.DeviceError, everything.done))


def an_event_from_before_a_capture_holds(device):
    with _late_ones(device) as (array, stream):
        filled = stream.record()
        device.driver.destroy_graph(device.driver.capture(lambda: None, stream.handle))
        filled.synchronize()
        expect(array == 1)
