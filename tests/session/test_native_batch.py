"""Requests on a GPU whose driver nothing wraps, so that native code makes their calls."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod

import numpy as np
import pytest

import headrace as hr
from headrace.check.watch import watch
from headrace.device import native_batch, staging
from headrace.device.batch import Batch
from headrace.device.native_batch import NativeBatch, open_batch
from headrace.device.pool import Traffic
from headrace.runtime import prepared, program
from headrace.shapes.layout import Layout
from tests.engines.migraphx.library import LATEST, Fake
from tests.models import floats, model
from tests.watched import delay, open_device

pytestmark = pytest.mark.skipif(not staging.IS_NATIVE or bool(watch.observers), reason="every batch is direct")
RELU = model("(float[n, m] x) => (float[n, m] y) { y = Relu(x) }")
ON_HIP = [pytest.mark.hip, pytest.mark.standin]


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=ON_HIP)])
def bare(request, monkeypatch):
    if request.param == "hip":
        monkeypatch.setenv("MIGRAPHX_PATH", str(Fake(LATEST).prefix))
    return hr.Device(request.param)


@contextmanager
def warm(device, **keywords):
    """No request is timed, since those take the direct path."""
    with hr.Session(RELU, device, cold="device", lanes=1, buckets={"n": [8], "m": [1024]}, **keywords) as session:
        session.warmup({"x": floats(8, 1024)})
        for bucket in session.router.table.buckets.values():
            bucket.timings.countdown = 1 << 60
        yield session


def check(session, x, **keywords):
    np.testing.assert_array_equal(session.run({"x": x}, **keywords)["y"], np.maximum(x, 0))


def releases(work):
    """The places at which this thread gives up the GIL in the work, as a thread that always wants it sees them."""
    me, places, is_over, interval = threading.get_ident(), set(), False, sys.getswitchinterval()

    def rival():
        while not is_over:
            frames = [sys._current_frames()[me]]
            while frames[-1].f_back:
                frames.append(frames[-1].f_back)
            if any(frame.f_code is work.__code__ for frame in frames):
                places.add(tuple((frame.f_code.co_qualname, frame.f_lineno) for frame in frames))
            del frames  # which would keep the request alive
            time.sleep(0)

    sys.setswitchinterval(100)  # so that it is never taken by force
    thread = threading.Thread(target=rival)
    try:
        thread.start()
        for _ in range(200):
            work()
    finally:
        is_over = True
        thread.join()
        sys.setswitchinterval(interval)
    return sorted(place[0][0] for place in places)


@pytest.mark.parametrize("shape", [(8, 1024), (5, 999)], ids=["exact", "padded"])
@pytest.mark.parametrize("how", ["copied", "mapped"])
def test_a_warm_request_gives_up_the_gil_once(bare, monkeypatch, shape, how):
    monkeypatch.setattr(native_batch, "SPIN_NANOSECONDS", 10**10)
    with warm(bare, staging=how) as session:
        feed = {"x": floats(*shape)}
        for _ in range(3):
            check(session, feed["x"])
        before = session.stats()
        assert releases(lambda: session.run(feed)) == ["NativeBatch.submit"]
        assert [session.stats()[key] - before[key] for key in ("replays", "host_waits")] == [200, 200]
        monkeypatch.setattr(program, "open_batch", Batch)
        monkeypatch.setattr(prepared.Prepared, "run", lambda *_: None)
        assert len(releases(lambda: session.run(feed))) > 1


def test_a_build_times_its_graph_inside_one_batch(bare, monkeypatch):
    """Between calls from Python, a busy thread would add its own time to the graph's."""
    submit, batches = staging.submit, []

    def spy(*arguments):
        batches.append([step[0] for step in arguments[3]])
        return submit(*arguments)

    monkeypatch.setattr(staging, "submit", spy)
    with warm(bare) as session:
        timed = [native_batch._RECORD, *[native_batch._LAUNCH, native_batch._RECORD] * 3]
        assert [kinds[1:8] for kinds in batches].count(timed) == 1
        check(session, floats(8, 1024))
        assert session.stats()["replays"] == 1


def test_every_kind_of_request_is_right(bare):
    with warm(bare) as session, ThreadPoolExecutor(4) as threads:
        inputs = [floats(1 + seed % 8, 1024 - 37 * (seed % 3), seed=seed) for seed in range(24)]
        list(threads.map(lambda x: check(session, x), inputs))
        for x, results in zip(inputs, session.map({"x": x} for x in inputs), strict=True):
            np.testing.assert_array_equal(results["y"], np.maximum(x, 0))
        for x, stream in zip(inputs, [bare.stream(), bare.stream(), *bare.driver.default_streams], strict=False):
            y = session.run({"x": bare.upload(x)}, to="device", stream=stream)["y"]
            np.testing.assert_array_equal(y.numpy(), np.maximum(x, 0))
        assert session.stats()["replays"] == session.stats()["requests"]


def test_a_line_of_models_is_one_batch(bare, monkeypatch):
    second, submit, batches = model("(float[n, m] y) => (float[n, m] z) { z = Add(y, y) }"), NativeBatch.submit, []
    with warm(bare) as first, hr.Session(second, bare, cold="device", buckets={"n": [16], "m": [1024]}) as last:
        last.warmup({"y": floats(16, 1024)})
        with hr.Pipeline([first, last]) as pipeline:
            for _ in range(3):
                pipeline.run({"x": floats(5, 999)})
            monkeypatch.setattr(NativeBatch, "submit", lambda *arguments: batches.append(1) or submit(*arguments))
            x = floats(5, 999, seed=1)
            np.testing.assert_array_equal(pipeline.run({"x": x})["z"], 2 * np.maximum(x, 0))
    assert len(batches) == 1


def test_a_request_follows_a_slow_producer_for_longer_than_it_spins(bare):
    with warm(bare) as session:
        check(session, x := floats(8, 1024))
        for producer in (bare.stream(), bare.stream()):  # one may share the lane's hardware queue
            source, tensor = bare.upload(x), bare.upload(-x)
            tensor.ready.synchronize()
            delay(producer)
            hr.copy(tensor, source, stream=producer)
            np.testing.assert_array_equal(session.run({"x": tensor})["y"], np.maximum(x, 0))


def test_a_request_that_fails_before_its_calls_leaves_the_lane_in_order(bare, monkeypatch):
    with warm(bare) as session:
        (lane,) = session.router.scheduler.lanes
        feed, first = {"x": floats(8, 1024)}, bare.stream()
        delay(first)
        y = session.run(feed, to="device", stream=first)["y"]
        monkeypatch.setattr(NativeBatch, "launch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            session.run(feed, stream=bare.stream())
        assert lane.on is first and lane.last is y.ready


@pytest.mark.parametrize("pattern", [b"\7\7", b"\1\2\3\4"])
def test_fills_and_pitched_copies_match_the_direct_ones(bare, pattern):
    def made(batch):
        source, target = bare.upload(np.arange(251, dtype="u1")), bare.upload(np.zeros(400, "u1"))
        batch.wait(source.ready)
        batch.wait(target.ready)
        batch.fill(target.address + 4, pattern, 60)
        batch.copy_rows(target.address + 9, 31, source.address + 3, 17, 13, 11)
        batch.copy(target.address + 390, source.address + 1, 7)
        batch.submit(blocks=True).synchronize()
        return target.numpy()

    native = open_batch(bare.stream())
    assert isinstance(native, NativeBatch)
    np.testing.assert_array_equal(made(native), made(Batch(bare.stream())))


def test_a_large_gather_is_uploaded_in_chunks(bare):
    x, traffic, batch = floats(1 << 20), Traffic(), open_batch(bare.stream())
    pinned, target = bare.pinned(x.shape), bare.empty(x.shape)
    batch.gather(pinned.ctypes.data, [x], Layout([x.shape], [x.dtype]).table(), 1, target.address, traffic)
    target.ready = batch.submit()
    np.testing.assert_array_equal(target.numpy(), x)
    assert traffic.uploads > 1


def test_a_refused_call_is_a_typed_error_and_ends_the_batch(bare):
    tensor, batch = bare.upload(np.zeros(64, "u1")), open_batch(bare.stream())
    batch.wait(tensor.ready)
    batch.copy_rows(tensor.address, 2, tensor.address + 32, 2, 8, 2)  # wider than its pitch
    batch.fill(tensor.address, b"\1", 64)
    with pytest.raises(hr.DeviceError, match=r"Memcpy2DAsync\w* failed on \w+:0 with \w+"):
        batch.submit()
    batch.stream.synchronize()
    assert not batch.is_behind() and not tensor.numpy().any()


@pytest.mark.hip
@pytest.mark.standin
def test_the_callers_device_stays_current():
    device, current = hr.Device("hip:1"), ctypes.c_int(-1)
    tensor, batch = device.empty(8, "u1"), open_batch(device.stream())
    batch.fill(tensor.address, b"\5", 8)
    tensor.ready = batch.submit()
    device.driver._rocm.library.hipGetDevice(ctypes.byref(current))
    assert current.value == 0 and (tensor.numpy() == 5).all()


def test_a_driver_that_is_watched_gets_each_call():
    assert type(open_batch(open_device("late").stream())) is Batch


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (4, 5, 6)])
def test_a_clone_is_a_contiguous_copy(shape):
    whole = np.arange(prod(shape), dtype="i2").reshape(shape)
    for view in (whole, whole.T, whole[(..., *(slice(3) for _ in shape))]):
        clone = staging.clone(view)
        np.testing.assert_array_equal(clone, view, strict=True)
        assert clone.flags.c_contiguous and clone.flags.owndata and clone.flags.writeable
