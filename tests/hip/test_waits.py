"""What blocks in HIP and what is ordered, seen behind a stream that the stand-in holds still."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np
import pytest

import headrace as hr
from headrace.device.stream import Event, as_stream
from headrace.drivers import rocm
from tests.hip import standin
from tests.watched import delay

pytestmark = [pytest.mark.hip, pytest.mark.standin]
VALUES = np.arange(1, 65, dtype=np.uint8)


def test_an_upload_of_pageable_memory_does_not_wait_for_its_stream(amd):
    stream = amd.stream()
    with standin.stalled(stream) as passed:
        tensors = [amd.upload(np.ones(size, np.uint8), stream) for size in (64, 2 << 20)]
        assert not passed.done()
    assert all(tensor.numpy().all() for tensor in tensors)


def test_dropping_memory_and_streams_does_not_wait_for_the_device(amd):
    with standin.stalled(amd.stream()) as passed, amd.driver.counting() as calls:
        for _ in range(3):
            amd.upload(VALUES, amd.stream())
        assert not passed.done()
    assert not {"free", "free_pinned", "destroy_stream"} & set(calls)


def test_a_free_waits_for_the_device_without_the_gil(amd):
    block = amd.driver.allocate(1)
    with ThreadPoolExecutor(1) as thread, standin.stalled(amd.stream()):
        freed = thread.submit(amd.driver.free, block)
        assert wait([freed], 0.05).not_done
    freed.result()


@pytest.mark.parametrize("is_full", [False, True])
def test_a_record_of_every_stream_covers_another_librarys_and_blocks_nobody(amd, is_full):
    theirs = as_stream(amd, int(rocm.load().bindings.hipStreamCreateWithFlags(1)[1]))
    if is_full:
        amd.driver.inner.allocate = lambda size, real=amd.driver.inner.allocate: real(1 << 40 if size == 1 else size)
    with standin.stalled(theirs) as passed:
        events = [Event(amd, None) for _ in range(3)]
        assert wait(amd.driver.inner._device_waits.values(), 0.05).done == set()
        amd.upload(VALUES, theirs)
        assert not any(event.done() for event in [*events, passed])
    events[-1].synchronize()
    assert all(event.done() for event in events)


def test_an_exported_block_is_not_reused_under_its_consumer(amd):
    tensor = amd.empty(8)
    address = tensor.address
    tensor.__dlpack__(stream=-1)
    with standin.stalled(amd.stream()):
        del tensor
        kept = [amd.empty(8) for _ in range(3)]
        assert address not in [tensor.address for tensor in kept]
    Event(amd, None).synchronize()
    assert address in [tensor.address for tensor in [amd.empty(8), amd.empty(8)]]


AT_EXIT = """
import atexit
import headrace as hr

device = hr.Device("hip")
device.upload(1).__dlpack__()
atexit.register(lambda: print(device.trim(), device.stats()["device_bytes"]))
"""


def test_an_exported_block_can_be_freed_as_python_exits():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "None 0\n"), done.stderr


def test_streams_that_share_hardware_queues_make_progress(amd):
    streams, tensors = [amd.stream() for _ in range(18)], [amd.upload(VALUES * (index == 0)) for index in range(19)]
    delay(streams[0], 0.01)
    for stream, (source, target) in zip(streams, pairwise(tensors), strict=True):
        hr.copy(target, source, stream=stream)
    assert (tensors[-1].numpy() == VALUES).all()
    assert standin.counts()["queues on hip:0"] < len(streams)


def test_our_streams_ignore_the_default_stream(amd):
    assert rocm.load().bindings.hipStreamGetFlags(amd.stream().handle) == (0, 1)  # hipStreamNonBlocking


def test_pinned_memory_is_coherent(amd):
    with standin.counting() as seen:
        address = amd.driver.allocate_pinned(1 << 20)
    assert seen == {"fine bytes on host": 1 << 20}
    assert rocm.load().bindings.hipHostGetFlags(address)[1] & 0x40000000  # whatever HIP_HOST_COHERENT says


@pytest.mark.parametrize("timed", [False, True])
def test_an_event_makes_earlier_writes_visible_to_the_host(amd, timed):
    stream, tensor, event = amd.stream(), amd.empty(8), amd.driver.create_event(timed)
    stream.synchronize()
    with standin.counting() as seen:
        amd.driver.fill(tensor.address, b"\1", 8, stream.handle)
        amd.driver.record(event, stream.handle)
        amd.driver.synchronize(event)
    assert seen["system fences"]


def test_an_unfinished_query_fails_no_later_call(amd):
    stream = amd.stream()
    with standin.stalled(stream) as passed:
        assert not passed.done()
        tensor = amd.upload(VALUES, stream)
    assert (tensor.numpy() == VALUES).all()
