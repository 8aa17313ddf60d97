import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from tests.watched import cpu_devices

VALUES = np.arange(1000, dtype=np.float32)


def use(scratch, device):
    """Leaves a copy out of the scope's memory queued, and returns where it will land."""
    inner, outer = scratch.empty(VALUES.shape), device.empty(VALUES.shape)
    hr.copy(inner, VALUES, stream=scratch.stream)
    hr.copy(outer, inner, stream=scratch.stream)
    return inner, outer


def test_a_synchronous_scope_has_freed_its_memory_though_its_tensors_are_held(device):
    with hr.check():
        with device.scratch(synchronous=True) as scratch:
            inner, outer = use(scratch, device)
            assert inner.address in device.driver.on_device
        assert inner.address not in device.driver.on_device
        np.testing.assert_array_equal(outer.numpy(), VALUES)


def test_an_ordered_scope_neither_waits_nor_frees_and_its_stream_reuses_the_memory(device):
    stream = device.stream()
    with hr.check():
        with device.driver.counting() as calls:
            with device.scratch(stream) as first:
                inner, outer = use(first, device)
            with device.scratch(stream) as second:
                again = second.empty(VALUES.shape)
                hr.copy(again, -VALUES, stream=stream)
        assert (again.address, calls["synchronize"], calls["free"]) == (inner.address, 0, 0)
        np.testing.assert_array_equal(outer.numpy(), VALUES)


@pytest.mark.parametrize("synchronous", [False, True])
def test_work_queued_by_address_is_over_before_the_memory_is_anothers(device, synchronous):
    with hr.check():
        with device.scratch(synchronous=synchronous) as scratch:
            tensor = scratch.empty(VALUES.shape)
            hr.copy(tensor, VALUES, stream=scratch.stream).synchronize()
            device.driver.fill(tensor.address, b"\0", tensor.nbytes, scratch.stream.handle)
        other = device.upload(VALUES)
        scratch.stream.synchronize()
        np.testing.assert_array_equal(other.numpy(), VALUES)


@pytest.mark.parametrize("synchronous", [False, True])
def test_nothing_of_a_closed_scope_can_be_used(device, synchronous):
    with device.scratch(synchronous=synchronous) as scratch:
        tensor = scratch.empty(VALUES.shape)
    scratch.close()
    for action in (tensor.numpy, tensor.__dlpack__, lambda: hr.copy(tensor, VALUES), lambda: scratch.empty(1)):
        with pytest.raises(hr.ClosedError, match="scratch scope"):
            action()


@given(st.lists(st.integers(0, 5000), max_size=8), st.integers(0, 20_000))
def test_a_scope_hands_out_exactly_what_fits_in_its_limit(sizes, limit):
    (device,), held = cpu_devices(), 0
    with device.scratch(limit=limit, synchronous=True) as scratch:
        for size in sizes:
            if held + size <= limit:
                held += scratch.empty(size, np.uint8).nbytes
            else:
                with pytest.raises(hr.OutOfMemoryError, match="limit of"):
                    scratch.empty(size, np.uint8)
        assert scratch.nbytes == held
    assert device.driver.memory()[0] == 0


def test_a_failed_close_loses_no_memory():
    (device,) = cpu_devices()
    scratch = device.scratch(synchronous=True)
    scratch.empty(8)
    with device.driver.failing(1, only="record"), pytest.raises(hr.DeviceError):
        scratch.close()
    assert device.driver.memory()[0] == 0


def test_a_bad_limit_or_stream_is_refused():
    device, other = cpu_devices(2)
    for limit in (-1, 1.5, True, "1MiB"):
        with pytest.raises(hr.InputError, match="limit="):
            device.scratch(limit=limit)
    with pytest.raises(hr.InputError, match="stream of cpu:1"):
        device.scratch(other.stream())
