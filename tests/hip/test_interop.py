"""Names, DLPack and other libraries' streams on ROCm."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.device import dlpack
from headrace.drivers import rocm
from tests.watched import delay

pytestmark = pytest.mark.hip
VALUES = np.arange(1, 9, dtype=np.float32)


def test_a_gpu_is_the_default_and_a_missing_one_is_named():
    assert hr.devices()[0] == hr.Device().name == "hip:0" and hr.Device().description.isprintable()
    with pytest.raises(hr.DeviceError, match="there is no hip:999"):
        hr.Device("hip:999")


def test_an_export_is_rocm_memory(pair):
    tensor = pair[1].upload(VALUES)
    capsule = tensor.__dlpack__(max_version=(1, 0))
    exported = dlpack._open(capsule)
    assert tensor.__dlpack_device__() == (exported.device_type, exported.device_id) == (10, 1)
    assert not hasattr(tensor, "__cuda_array_interface__")


@pytest.mark.parametrize(("stream", "waits"), [(None, [0]), (0, [0]), (-1, [])])
def test_an_export_orders_the_default_stream_as_0(amd, stream, waits):
    tensor, waited, wait_event = amd.upload(VALUES), [], amd.driver.inner.wait_event
    amd.driver.inner.wait_event = lambda handle, event: (waited.append(handle), wait_event(handle, event))
    tensor.__dlpack__(stream=stream)
    assert waited == waits


@pytest.mark.parametrize("stream", [1, 2])
def test_cudas_stream_numbers_are_refused(amd, stream):
    for use in (amd.upload(VALUES).__dlpack__, lambda stream: amd.upload(VALUES, stream)):
        with pytest.raises(hr.InputError, match="names no stream on hip:0; its default stream is 0"):
            use(stream=stream)


@pytest.mark.parametrize("kind", [2, 13], ids=["device", "managed"])
def test_cuda_memory_is_refused(amd, kind):
    with pytest.raises(hr.InputError, match="not on hip:0"):
        amd.upload(SimpleNamespace(__dlpack_device__=lambda: (kind, 0)))


@pytest.mark.parametrize("is_default", [False, True])
def test_a_tensor_is_read_on_a_stream_like_pytorchs_after_its_producer(amd, is_default):
    handle = 0 if is_default else int(rocm.load().bindings.hipStreamCreateWithFlags(1)[1])
    producer, asked = amd.stream(), []
    source = amd.upload(0 * VALUES, producer)
    delay(producer, 0.02)
    hr.copy(source, VALUES, stream=producer)

    def export(stream, **keywords):
        asked.append(stream)
        return source.__dlpack__(stream=stream, **keywords)

    theirs = SimpleNamespace(__dlpack__=export, __dlpack_device__=source.__dlpack_device__)
    with amd.driver.counting() as calls:
        result = amd.upload(theirs, SimpleNamespace(cuda_stream=handle))
    assert (result.numpy() == VALUES).all() and asked == [handle] and not calls["synchronize"]


FORK = """
import os
import headrace as hr

hr.devices()
if not os.fork():
    try:
        hr.Device("hip")
    except hr.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_fork_after_only_listing_devices_names_spawn():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True)
    assert "'spawn'" in done.stdout, done.stderr
