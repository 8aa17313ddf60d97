"""Errors in stages, and the end of a pipeline's life."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import headrace as hr
from tests.models import add_one, assert_same, floats, model, open_session
from tests.pipeline.stages import DIAMOND, chained, feeds, line, sessions
from tests.watched import cpu_devices

TABLE = floats(5, 4)
LOOKUP = model("(int64[n] ids) => (float[n, 4] x) { x = Gather(table, ids) }", table=TABLE)
GOOD, BAD = {"ids": np.int64([1, 3])}, {"ids": np.int64([1, 99])}
EXPECTED = {"z": TABLE[[1, 3]] + 2}
CALLS = {
    "run": lambda pipeline, feed: pipeline.run(feed),
    "submit": lambda pipeline, feed: pipeline.submit(feed).result(60),
    "map": lambda pipeline, feed: next(pipeline.map([feed])),
    "stream": lambda pipeline, feed: {
        "z": pipeline.run(feed, to="device", stream=pipeline.device.stream())["z"].numpy()
    },
}


def lookup_pipeline(order, layout):
    """On the CPU, where an index out of range fails while the stream runs. A GPU reads zeros instead."""
    devices = cpu_devices(2, order)
    places = [devices[0], devices[layout == "two devices"], devices[0]]
    stages = list(map(open_session, [LOOKUP, add_one(), add_one("y", "z")], places))

    def checked(y):
        assert np.allclose(y, TABLE[[1, 3]] + 1), "a function was given what a failed stage left behind"
        return {"y": y}

    stages[2:2] = [checked] * (layout == "function")
    pipeline = hr.Pipeline(stages)
    pipeline.warmup(GOOD)
    pipeline.run(GOOD)
    return pipeline


@pytest.mark.parametrize("layout", ["line", "two devices", "function"])
@pytest.mark.parametrize("order", ["late", "seeded", "threads"])
def test_a_queued_failure_in_the_first_stage_reaches_its_caller_only(order, layout):
    pipeline = lookup_pipeline(order, layout)
    for call in CALLS.values():
        call(pipeline, GOOD)
        with pytest.raises(hr.EngineError, match="Gather") as caught:
            call(pipeline, BAD)
        assert layout == "line" or str(caught.value).startswith("stage 1 ")
        assert not isinstance(caught.value.__cause__, hr.HeadraceError)
        assert_same(call(pipeline, GOOD), EXPECTED)


@pytest.mark.parametrize("layout", ["line", "two devices"])
def test_failures_do_not_cross_between_threads(layout):
    pipeline = lookup_pipeline("threads", layout)

    def outcome(turn):
        try:
            assert_same(pipeline.run(BAD if turn % 3 == 0 else GOOD), EXPECTED)
        except hr.EngineError:
            return "failed"
        return "right"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(outcome, range(90))) == ["failed", "right", "right"] * 30


def test_a_functions_error_keeps_its_type_and_names_the_stage(device):
    def picky(y):
        if y[0, 0] < 0:
            raise KeyError("negative")
        return {"y": y}

    pipeline = hr.Pipeline([open_session(add_one(), device), picky, open_session(add_one("y", "z"), device)])
    good, bad = ({"x": np.full((1, 4), value, np.float32)} for value in (1, -5))
    for call in CALLS.values():
        with pytest.raises(KeyError, match=r"in stage 2 \(picky\)"):
            call(pipeline, bad)
        assert_same(call(pipeline, good), {"z": good["x"] + 2})
    results = pipeline.map([good, bad, good])
    assert_same(next(results), {"z": good["x"] + 2})
    with pytest.raises(KeyError):
        next(results)


@pytest.mark.parametrize(("sources", "output"), [(line(3), "x3"), (DIAMOND, "y")], ids=["line", "diamond"])
def test_any_driver_call_may_fail_and_the_next_request_works(device, sources, output):
    pipeline, expected, (first, second) = hr.Pipeline(sessions(sources, device)), chained(sources), feeds(2)
    pipeline.warmup(first)
    for nth in count(1):
        try:
            with device.driver.failing(nth) as failed:
                pipeline.run(first)
        except hr.DeviceError:
            assert_same(pipeline.run(second), expected(second, output))
        else:
            assert not failed and nth > 2 * len(sources)
            break


def test_close_finishes_requests_and_leaves_the_sessions_open(device):
    stages, expected, many = sessions(line(2), device), chained(line(2)), feeds(10)
    with hr.Pipeline(stages) as pipeline:
        pipeline.warmup(many[0])
        futures = [pipeline.submit(feed) for feed in many]
    pipeline.close()
    for future, feed in zip(futures, many, strict=True):
        assert_same(future.result(0), expected(feed, "x2"))
    for call in (pipeline.run, pipeline.submit, pipeline.warmup):
        with pytest.raises(hr.ClosedError):
            call(many[0])
    assert_same(stages[0].run(many[0]), expected(many[0], "x1"))


def test_a_closed_session_is_named_and_gives_back_its_memory(device):
    stages, (feed,) = sessions(line(2), device), feeds(1)
    pipeline = hr.Pipeline(stages)
    pipeline.warmup(feed)
    pipeline.run(feed)
    stages[1].close()
    with pytest.raises(hr.ClosedError, match="stage 2 "):
        pipeline.submit(feed)
    stages[0].close()
    device.trim()
    assert not device.driver.blocks
