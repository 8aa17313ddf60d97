"""The checker on sessions and copies: silent on the product, and loud when the host does not wait."""

from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.check.observer import Work
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.pool import Pools
from tests.models import GEMM, add_one, assert_same, filled, floats, open_session, plain
from tests.watched import cpu_devices, delay, open_device

routes = pytest.mark.parametrize("graphs", [True, False], ids=["graph", "eager"])


@routes
def test_a_whole_life_inside_a_check_is_silent(device, graphs):
    feeds, expected = [{"x": floats(1 + seed % 4, 4, seed=seed)} for seed in range(24)], plain(GEMM, device)
    streams = [device.stream(), device.stream()]
    with hr.check() as check, open_session(GEMM, device, graphs=graphs, buckets={"n": [4]}, lanes=2) as session:
        session.warmup(feeds[0])
        futures = [session.submit(feed, to="device", stream=streams[n % 2]) for n, feed in enumerate(feeds)]
        for results in (session.map(feeds), (future.result() for future in futures)):
            for result, feed in zip(results, feeds, strict=True):
                assert_same(result, expected(feed))
    assert check.forgotten == 0


def test_replays_of_an_older_graph_are_seen(device):
    with open_session(add_one(), device, lanes=1) as session:
        session.warmup(filled(0))
        (program,), other = session.router.table.built[0].programs, device.stream()
        with pytest.raises(hr.RaceError, match=r"the fill .* that the replay"), hr.check():
            program.launches[0].add_to(Batch(program.lane.stream))
            device.driver.fill(program.replay.inputs, b"\0", 1, other.handle)
        program.lane.stream.synchronize()


@pytest.mark.parametrize("size", [4, 1 << 16], ids=["copied out", "leased"])
@pytest.mark.parametrize("call", ["numpy", "pinned", "strided", "host to host", "run"])
def test_each_host_access_is_caught_without_its_wait(monkeypatch, call, size):
    (device,) = cpu_devices()
    with open_session(add_one(), device) as session:
        stream, pinned = device.stream(), device.pinned((size, 4))
        tensor = device.upload(filled(1, size)["x"])
        session.warmup(filled(1, size))
        monkeypatch.setattr(Pools, "wait", lambda pools, event: None)
        with pytest.raises(hr.RaceError, match="the host must wait"), hr.check():
            hr.copy(pinned, tensor, stream=stream)
            {
                "numpy": tensor.numpy,
                "pinned": lambda: hr.copy(pinned, tensor),
                "strided": lambda: device.upload(pinned[:, ::2]),
                "host to host": lambda: hr.copy(pinned, np.zeros_like(pinned)),
                "run": lambda: session.run(filled(1, size)),
            }[call]()
        monkeypatch.undo()
        stream.synchronize()


@pytest.mark.parametrize("kind", ["late", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pinned_input_must_have_arrived_by_any_means(kind):
    with open_session(add_one(), device := open_device(kind)) as session:
        stream, pinned, tensor = device.stream(), device.pinned((2, 4)), device.upload(filled(1)["x"])
        session.warmup(filled(0))
        with hr.check():
            device.ledger.driver.synchronize(hr.copy(pinned, tensor, stream=stream).handle)  # as PyTorch might
            assert (session.run({"x": pinned})["y"] == 2).all()
        delay(stream, 0.2)
        with pytest.raises(hr.RaceError, match="gathering of inputs on the host reads"), hr.check():
            hr.copy(pinned, tensor, stream=stream)
            session.run({"x": pinned})
        stream.synchronize()


@routes
def test_a_tensor_that_another_library_ordered_is_no_race(device, graphs):
    with open_session(add_one(), device, graphs=graphs) as session, hr.check():
        session.warmup(filled(0))
        y = session.run(filled(1), to="device", stream=device.stream())["y"]
        device.ledger.driver.synchronize(y.ready.handle)  # a wait that the checker cannot see
        interface = {"data": (y.address, False), "shape": y.shape, "typestr": y.dtype.str, "version": 3}
        foreign = SimpleNamespace(__cuda_array_interface__=interface, owner=y)
        assert (session.run({"x": foreign})["y"] == 3).all()
        assert (device.upload(foreign).numpy() == 2).all()


def test_an_engine_may_reuse_the_address_of_an_output(device):
    first, second, output = device.stream(), device.stream(), device.empty(4)
    with pytest.raises(hr.RaceError, match=r"the fill on stream 1 .* that the engine run on stream 2"), hr.check():
        for stream in (first, second):
            with declare.on_stream(stream, work := Work("engine run")):
                work.made = declare.spans([output])
        device.driver.fill(output.address, b"\0", 1, first.handle)
    second.synchronize()


@pytest.mark.gpu
@routes
def test_other_libraries_on_a_gpu_are_no_race(gpu, library, graphs):
    with open_session(add_one(), gpu, graphs=graphs) as session, hr.check():
        session.warmup(filled(0))
        state = library.zeros((2, 4))
        for turn in range(20):
            state = library.from_dlpack(
                session.run({"x": state}, to="device", stream=library.stream if turn % 3 else None)["y"]
            )
        assert (library.numpy(state) == 20).all()


def test_a_lane_is_retired_only_after_its_request(device):
    with hr.check(), open_session(add_one(), device) as session:
        session.warmup(filled(0))
        y = session.run(filled(1), to="device", stream=device.stream())["y"]
    assert (y.numpy() == 2).all()


@pytest.mark.parametrize("reader", ["request", "strided upload"])
def test_a_large_pinned_array_is_read_after_the_copy_that_fills_it(device, reader):
    feed = filled(1, 1 << 15)
    with open_session(add_one(), device) as session, hr.check():
        session.warmup(feed)
        pinned = device.pinned(feed["x"].shape)
        hr.copy(pinned, device.upload(feed["x"]), stream=device.stream())
        ones = session.run({"x": pinned})["y"] - 1 if reader == "request" else device.upload(pinned[:, ::2]).numpy()
        assert (ones == 1).all()
