"""Requests that start or end on the device, and the caller's stream."""

import numpy as np
import pytest

import headrace as hr
from tests.models import GEMM, add_one, assert_same, filled, floats, lane_streams, model, open_session, plain
from tests.watched import cpu_devices, delay

MIXED = model("(float[n, 4] a, float[n, 4] b) => (float[n, 4] y, float[n, 4] z) { y = Sub(a, b)  z = Mul(a, b) }")
routes = pytest.mark.parametrize("graphs", [True, False], ids=["graph", "eager"])


@routes
def test_state_fed_back_never_visits_the_host(device, graphs):
    with open_session(add_one(), device, graphs=graphs) as session:
        session.warmup(filled(0))
        stream = device.stream()
        state = device.upload(filled(0)["x"], stream)
        with device.driver.counting() as calls:
            for _ in range(50):
                state = session.run({"x": state}, to="device", stream=stream)["y"]
        assert (calls["upload"], calls["download"], calls["synchronize"]) == (0, 0, 0)
        assert (state.numpy() == 50).all()


@routes
@pytest.mark.parametrize("rows", [3, 8])
def test_device_and_host_inputs_mix_and_are_padded_and_sliced_on_the_device(device, graphs, rows):
    feed = {"a": floats(rows, 4), "b": floats(rows, 4, seed=1)}
    with open_session(MIXED, device, graphs=graphs, buckets={"n": [8]}) as session:
        session.warmup(feed)
        producer = device.stream()
        delay(producer)
        a = device.upload(feed["a"], producer)
        with device.driver.counting() as calls:
            results = session.run(feed | {"a": a}, to="device")
        assert (calls["upload"], calls["download"], calls["synchronize"]) == (1, 0, 1)
        assert all(tensor.ready.done() for tensor in results.values())
        assert_same(results, plain(MIXED, device)(feed))


@routes
@pytest.mark.parametrize("call", ["run", "submit", "map"])
def test_a_request_is_ordered_within_the_callers_stream_with_no_host_wait(device, graphs, call):
    with open_session(add_one(), device, graphs=graphs) as session:
        session.warmup(filled(0))
        stream = device.stream()
        x = device.upload(filled(0)["x"], stream)
        for slow in (stream, *lane_streams(session)):
            delay(slow)
        hr.copy(x, filled(1)["x"], stream=stream)
        x.ready = None  # as for a kernel of the caller's, of which only the stream knows
        before = session.stats()["host_waits"]
        y = {
            "run": lambda **how: session.run({"x": x}, **how),
            "submit": lambda **how: session.submit({"x": x}, **how).result(),
            "map": lambda **how: next(session.map([{"x": x}], **how)),
        }[call](to="device", stream=stream)["y"]
        assert session.stats()["host_waits"] == before
        y.ready = None
        device.driver.fill(x.address, b"\xff", x.nbytes, stream.handle)
        assert (device.download(y, stream) == 2).all()


@routes
def test_two_streams_share_one_lane_in_turn(device, graphs):
    with open_session(GEMM, device, graphs=graphs, lanes=1) as session:
        feeds, streams = [{"x": floats(2, 4, seed=seed)} for seed in range(12)], [device.stream(), device.stream()]
        session.warmup(feeds[0])
        delay(streams[0])
        results = [session.run(feed, to="device", stream=streams[n % 2]) for n, feed in enumerate(feeds)]
        for result, feed in reversed(list(zip(results, feeds, strict=True))):
            assert_same(result, plain(GEMM, device)(feed))


@routes
def test_an_output_dropped_early_by_a_consumer_on_a_third_stream_is_not_reused_under_it(device, graphs):
    with open_session(add_one(), device, graphs=graphs) as session:
        session.warmup(filled(0))
        third, seen = device.stream(), device.empty((2, 4), np.float32)
        y = session.run(filled(1), to="device")["y"]
        delay(third)
        hr.copy(seen, y, stream=third)
        del y
        for number in range(10, 20):
            session.run(filled(number), to="device")
        assert (seen.numpy() == 2).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_tensor_of_another_device_is_brought_over(seed):
    here, there = cpu_devices(2, "seeded", seed)
    with open_session(add_one(), here) as session:
        for number in range(4):
            assert (session.run({"x": there.upload(filled(number)["x"], there.stream())})["y"] == number + 1).all()
            session.warmup()
        with pytest.raises(hr.InputError, match="stream of cpu:1"):
            session.run(filled(0), stream=there.stream())
