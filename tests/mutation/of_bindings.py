"""Scenarios for the drop-in's I/O binding, whose memory is the program's and remembers none of our work."""

from contextlib import contextmanager

import numpy as np

import headrace as hr
from headrace.dropin.values import to_ort_value
from tests.models import add_one, filled
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import ONES, ones_after, read


@contextmanager
def _bound(device):
    """A warm session, its binding, and the array that the output is bound to."""
    session = hr.InferenceSession(add_one(), headrace={"device": device, "graphs": True})
    session.warmup(filled(0))
    binding, y = session.io_binding(), np.zeros_like(ONES)
    binding.bind_cpu_input("x", ONES)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    try:
        yield session, binding, y
    finally:
        session._accelerator.step_aside("the scenario is over")


def _fail():
    raise hr.DeviceError("a kernel failed")


def _bind_late_ones(binding, stream):
    x = ones_after(stream)
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.address)
    return x


def a_bound_output_is_written_when_the_run_returns(device):
    with _bound(device) as (session, binding, y):
        session.run_with_iobinding(binding)
        expect(y == 2)


def a_bound_run_that_fails_on_the_device_is_noticed(device):
    with _bound(device) as (session, binding, _):
        device.ledger.driver.launch = lambda graph, stream: device.ledger.driver.inner.enqueue(_fail, stream)
        expect(raises(hr.DeviceError, lambda: binding._run(session._accelerator.session)))


def a_bound_run_follows_the_default_stream(device):
    with _bound(device) as (session, binding, y):
        device.driver.default_streams = ((stream := device.stream()).handle,)
        x = _bind_late_ones(binding, stream)
        session.run_with_iobinding(binding)
        expect(y == 2)
        del x


def synchronizing_the_inputs_waits_for_any_stream(device):
    with _bound(device) as (_, binding, _):
        x = _bind_late_ones(binding, stream := device.stream())
        device.driver.kind, device.ledger.driver.wait_for_device = "cuda", stream.synchronize
        binding.synchronize_inputs()
        device.driver.kind = "cpu"
        expect(read(x) == 1)


def a_value_that_the_engine_allocates_is_filled_at_once(device):
    expect(to_ort_value(device, device.upload(ONES > 0)).numpy())
