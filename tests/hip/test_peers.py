"""Copies between two AMD GPUs."""

import numpy as np
import pytest

import headrace as hr
from headrace.device.graph import DriverGraph
from tests.hip import standin

pytestmark = pytest.mark.hip
LARGE = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)


@pytest.mark.standin
@pytest.mark.parametrize("issuer", [0, 1])
def test_a_large_copy_reaches_the_copy_engine_with_no_host_staging(pair, issuer):
    first, second = pair
    source, target, stream = first.upload(LARGE), second.upload(~LARGE), pair[issuer].stream()
    assert first.route_to(second) == "direct"
    target.ready.synchronize()
    with standin.counting() as seen:
        hr.copy(target, source, stream=stream).synchronize()
    copies = {what: size for what, size in seen.items() if "cop" in what}
    assert copies == {"hsa_amd_memory_async_copy from hip:0 to hip:1": LARGE.size}
    assert np.array_equal(target.numpy(), LARGE)


@pytest.mark.standin
@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_gives_stale_data(pair, waits):
    first, second = pair
    writer, reader = first.stream(), second.stream()
    source, target = first.upload(~LARGE, writer), second.upload(0 * LARGE, reader)
    first.route_to(second)
    writer.synchronize()
    with standin.stalled(writer):
        hr.copy(source, LARGE, stream=writer)
        if not waits:
            source.ready = None
        done = hr.copy(target, source, stream=reader)
        if not waits:
            done.synchronize()
    assert np.array_equal(target.numpy(), LARGE if waits else ~LARGE)


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("size", [5, LARGE.size])
def test_a_copy_arrives_by_either_route_on_any_stream(pair, size, is_direct):
    first, second = pair
    if not is_direct:
        first.driver.inner.enable_peer = lambda peer: False
    for shift, stream in enumerate([None, first.stream(), second.stream()]):
        values = LARGE[:size] + shift
        source, target = first.upload(values, first.stream()), second.upload(~values)
        hr.copy(target, source, stream=stream)
        assert np.array_equal(first.upload(target).numpy(), values)
    assert first.driver.owns(source.address) and not first.driver.owns(target.address)


def test_a_captured_copy_runs_at_each_replay_and_not_before(pair):
    first, second = pair
    if first.route_to(second) != "direct":
        pytest.skip("needs peer access")
    stream, source, target = first.stream(), first.upload(LARGE), second.upload(~LARGE)
    graph = DriverGraph(lambda: first.driver.copy(target.address, source.address, LARGE.size, stream.handle), stream)
    assert np.array_equal(target.numpy(), ~LARGE)
    for values in (LARGE + 1, LARGE + 2):
        hr.copy(source, values, stream=stream)
        graph.launch(stream)
        stream.synchronize()
        assert np.array_equal(target.numpy(), values)
    graph.close()


def test_between_the_cpu_device_and_a_gpu(amd):
    cpu = hr.Device("cpu")
    assert "through pinned memory" in cpu.route_to(amd)
    assert np.array_equal(cpu.upload(amd.upload(cpu.upload(LARGE))).numpy(), LARGE)
