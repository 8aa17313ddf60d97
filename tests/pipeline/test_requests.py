"""Requests through pipelines on one device: their results, and what they cost."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace as hr
from tests.models import add_one, assert_same, counted, floats, model, open_session
from tests.pipeline.stages import DIAMOND, chained, dense, feeds, line, sessions
from tests.watched import cpu_devices, delay, stalled

GRAPHS = {"line": (line(3), "x3"), "diamond": (DIAMOND, "y")}


@pytest.fixture(params=GRAPHS)
def warm(request, device):
    """A warm pipeline, and the function that gives its plain result."""
    sources, output = GRAPHS[request.param]
    plain = chained(sources)
    pipeline = hr.Pipeline(sessions(sources, device))
    pipeline.warmup({"x0": floats(2, 4, seed=99)})
    return pipeline, lambda feed: plain(feed, output)


@pytest.mark.parametrize(
    ("sources", "output", "device_copies"), [(line(8), "x8", 7), (DIAMOND, "y", 7)], ids=["line", "diamond"]
)
def test_a_warm_request_is_one_upload_one_download_one_wait_and_no_allocation(device, sources, output, device_copies):
    pipeline, expected = hr.Pipeline(sessions(sources, device)), chained(sources)
    first, *others = feeds(4)
    pipeline.warmup(first)
    device.own_stream.synchronize()  # the late schedule has yet to reach the end of the warm-up's downloads
    for feed in others:
        wanted = expected(feed, output)
        with device.driver.counting() as calls:
            counts = counted(pipeline, lambda: assert_same(pipeline.run(feed), wanted))  # noqa: B023
        assert [calls[name] for name in ("upload", "download", "launch")] == [1, 1, len(sources)]
        assert calls["device_copy"] == device_copies
        assert not [name for name in calls if name.startswith(("allocate", "create_stream"))]
        assert [counts[name] for name in ("requests", "uploads", "downloads", "host_waits")] == [1] * 4
        assert (counts["replays"], counts["allocations"]) == (len(sources), 0)


def test_a_warm_line_records_one_event(device):
    pipeline, (feed,) = hr.Pipeline(sessions(line(3), device)), feeds(1)
    pipeline.warmup(feed)
    with device.driver.counting() as calls:
        pipeline.run(feed)
    assert [calls[name] for name in ("record", "wait_event", "synchronize")] == [1, 0, 1]


@pytest.mark.parametrize("graphs", ["auto", "warmup", False])
@pytest.mark.parametrize("name", GRAPHS)
def test_cold_eager_and_direct_stages(device, name, graphs):
    sources, output = GRAPHS[name]
    pipeline, expected = hr.Pipeline(sessions(sources, device, graphs=graphs)), chained(sources)
    for feed in [*feeds(3), *feeds(1, rows=0)]:
        assert_same(pipeline.run(feed), expected(feed, output))


def test_branches_run_on_streams_of_their_own(device):
    lines = hr.Pipeline(sessions(DIAMOND, device)).explain().splitlines()
    assert [line[-2] for line in lines if line.startswith("Stage")] == ["1", "1", "2", "1"]


@pytest.mark.parametrize("to", ["host", "device"])
def test_outputs_from_any_stage_come_in_the_order_asked_and_run_only_what_they_need(device, to):
    sources = [dense("x0", "a spare"), dense("a", "b", 1), dense("a b", "c d", 2)]
    pipeline, expected, (feed,) = hr.Pipeline(sessions(sources, device)), chained(sources), feeds(1)
    pipeline.warmup(feed)
    assert_same(pipeline.run(feed, to=to), expected(feed, "spare", "c", "d"))
    for names, stages in [(["d", "c"], 3), (["c", "a"], 3), (["b"], 2), (["b", "spare"], 2), (["a"], 1)]:
        before = pipeline.stats()["replays"]
        results = pipeline.run(feed, names, to=to)
        assert pipeline.stats()["replays"] - before == stages
        assert {type(value) for value in results.values()} == {np.ndarray if to == "host" else hr.Tensor}
        assert_same(results, expected(feed, *names))


def test_stages_pad_to_buckets_of_their_own(device):
    sources, sizes = line(3), ([4, 8], [3, 8], [6])
    stages = [open_session(source, device, buckets={"n": n}) for source, n in zip(sources, sizes, strict=True)]
    pipeline, expected = hr.Pipeline(stages), chained(sources)
    pipeline.warmup(*[{"x0": floats(rows, 4)} for rows in (3, 6)])
    for rows in [6, 1, 2, 3, 4, 5] * 2:
        feed = {"x0": floats(rows, 4, seed=rows)}
        assert_same(pipeline.run(feed), expected(feed, "x3"))
    assert pipeline.stats()["cold_runs"] == 0 and pipeline.stats()["padded"] > 20
    for rows in (0, 7, 20):
        assert_same(pipeline.run({"x0": floats(rows, 4)}), expected({"x0": floats(rows, 4)}, "x3"))


def test_a_later_stage_gets_its_own_fill_and_not_the_earlier_ones_padding(device):
    negate = model("(float[n, t] x) => (float[n, t] y) { y = Neg(x) }")
    total = model("(float[n, t] y) => (float[n] z) { z = ReduceSum<keepdims = 0>(y, axes) }", axes=[1])
    first = open_session(negate, device, buckets={"n": [4], "t": [6]}, pad={"x": 5})
    second = open_session(total, device, buckets={"n": [3], "t": [8]}, pad={"y": 2}, lossy=True)
    pipeline = hr.Pipeline([first, second])
    pipeline.warmup({"x": floats(2, 5)})
    for shape in [(3, 6), (2, 3), (1, 5)] * 2:
        assert_same(pipeline.run({"x": floats(*shape)}), {"z": 2 * (8 - shape[1]) - floats(*shape).sum(1)})
    assert pipeline.stats()["padded"] == 14


def test_a_function_between_sessions_gets_arrays_and_costs_one_more_wait(device):
    def flip(y):
        assert type(y) is np.ndarray
        return {"h": y[::-1]}

    pipeline = hr.Pipeline([open_session(add_one(), device), flip, open_session(add_one("h", "z"), device)])
    x = floats(3, 4)
    pipeline.warmup({"x": -x})
    counts = counted(pipeline, lambda: assert_same(pipeline.run({"x": x}), {"z": x[::-1] + 2}))
    assert [counts[name] for name in ("uploads", "downloads", "host_waits")] == [2, 2, 2]


def test_a_function_waits_only_for_its_own_inputs():
    (device,), launches = cpu_devices(), []
    launch = device.driver.inner.launch

    def logged_launch(graph, stream):
        launch(graph, stream)
        device.driver.enqueue(lambda: launches.append(graph), stream)

    first, second, beside = sessions([add_one(), add_one("y", "z"), add_one("x", "w")], device)
    pipeline = hr.Pipeline([first, second, beside, lambda y: {"ran": len(launches)}])
    pipeline.warmup({"x": floats(2, 4)})
    device.driver.inner.launch = logged_launch
    assert pipeline.run({"x": floats(2, 4)})["ran"] == 1 and len(launches) == 3


def test_tensors_go_in_and_out_with_no_host_copy(device, warm):
    (pipeline, expected), (feed,) = warm, feeds(1)
    tensor = device.upload(feed["x0"])
    with device.driver.counting() as calls:
        results = pipeline.run({"x0": tensor}, to="device")
    assert calls["upload"] == calls["download"] == 0
    assert all(result.ready.done() for result in results.values())
    assert_same(results, expected(feed))


def test_a_function_may_take_and_give_tensors(device):
    pipeline = hr.Pipeline([lambda raw: {"x": device.upload(-raw), "kept": raw}, open_session(add_one(), device)])
    x = floats(2, 4)
    for to in ("host", "device"):
        assert_same(pipeline.run({"raw": device.upload(x)}, to=to), {"kept": x, "y": 1 - x})


@pytest.mark.parametrize("call", ["run", "submit"])
@pytest.mark.parametrize("on_device", [False, True])
def test_the_callers_stream_is_ordered_both_ways_with_no_wait(device, warm, on_device, call):
    (pipeline, expected), (feed,), stream = warm, feeds(1), device.stream()
    source, landing = device.pinned((2, 4)), device.pinned((2, 4))
    source[:], tensor = feed["x0"], device.upload(np.zeros((2, 4), np.float32))
    tensor.ready.synchronize()
    # Copies by address leave no events on the tensors, so only the stream orders them.
    delay(stream, 0.02)
    device.driver.copy(tensor.address, source.ctypes.data, tensor.nbytes, stream.handle)
    before = pipeline.stats()["host_waits"]
    results = getattr(pipeline, call)({"x0": tensor} if on_device else feed, to="device", stream=stream)
    ((name, result),) = (results if call == "run" else results.result(60)).items()
    device.driver.copy(landing.ctypes.data, result.address, result.nbytes, stream.handle)
    assert pipeline.stats()["host_waits"] == before
    stream.synchronize()
    assert_same({name: landing}, expected(feed))


def test_map_and_submit_keep_the_order_and_read_inputs_at_once(warm):
    (pipeline, expected), buffer = warm, np.empty((2, 4), np.float32)
    wanted = feeds(40) + feeds(4, rows=1)

    def overwritten():
        for feed in wanted:
            x = buffer[: len(feed["x0"])]
            x[:] = feed["x0"]
            yield {"x0": x}
            x[:] = np.nan

    futures = [pipeline.submit(feed) for feed in overwritten()]
    for results in (pipeline.map(overwritten()), (future.result(60) for future in futures)):
        for result, feed in zip(results, wanted, strict=True):
            assert_same(result, expected(feed))


@pytest.mark.parametrize("with_a_function", [False, True])
def test_submit_returns_while_the_device_is_stalled(with_a_function):
    (device,) = cpu_devices(order="threads")
    stages = [*sessions([add_one(), add_one("y", "z")], device), *[lambda z: {"z": z}] * with_a_function]
    pipeline, x, stream = hr.Pipeline(stages), floats(2, 4), device.stream()
    pipeline.warmup({"x": x})
    with stalled(stream):
        stages[0].run({"x": x}, to="device", stream=stream)  # its lane is now behind the stall
        mine = x.copy()
        futures = [pipeline.submit({"x": mine}) for _ in range(3)]
        mine[:] = 0
        assert not any(future.done() for future in futures)
    for future in futures:
        assert_same(future.result(60), {"z": x + 2})


def test_threads_share_pipelines_that_share_sessions_in_opposite_orders(device):
    sources = [dense("a", "b"), dense("b", "a", 1)]
    there, back = sessions(sources, device)
    forward, backward = chained(sources), chained(sources[::-1])
    callers = [
        (hr.Pipeline([there, back]), "a", forward),
        (hr.Pipeline([back, there]), "b", backward),
        (hr.Pipeline([there, lambda b: {"b": b}, back]), "a", forward),
    ]
    callers[0][0].warmup({"a": floats(1, 4)}, {"a": floats(2, 4)})

    def work(thread):
        pipeline, name, expected = callers[thread % 3]
        for turn in range(20):
            feed = {name: floats(1 + thread % 4, 4, seed=100 * thread + turn)}
            assert_same(pipeline.submit(feed).result(60) if turn % 2 else pipeline.run(feed), expected(feed, name))

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    assert [pipeline.stats()["requests"] for pipeline, _, _ in callers] == [80] * 3


def test_a_busy_line_gains_lanes():
    (device,) = cpu_devices()
    stages, expected = sessions(line(2), device), chained(line(2))
    pipeline, many = hr.Pipeline(stages), feeds(30)
    pipeline.warmup(many[0])
    for _ in range(2):
        for result, feed in zip(pipeline.map(many), many, strict=True):
            assert_same(result, expected(feed, "x2"))
        for session in stages:
            session.warmup()
    assert min(session.stats()["lanes"] for session in stages) > 1
