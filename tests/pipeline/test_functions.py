"""Functions with state, buffers and side effects give one answer on every route."""

import threading
import time

import numpy as np
import pytest

import headrace as hr
from tests.models import add_one, filled, open_session

ROUTES = {
    "run": lambda pipeline, feeds: [pipeline.run(feed) for feed in feeds],
    "submit": lambda pipeline, feeds: [future.result(60) for future in [pipeline.submit(feed) for feed in feeds]],
    "map": lambda pipeline, feeds: list(pipeline.map(feeds)),
}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@routes
@pytest.mark.parametrize("graphs", [True, "auto"])
def test_a_function_may_count_and_reuse_its_buffer(device, route, graphs):
    def reusing(into, calls):
        canvas = filled(0)["x"]

        def call(value):
            canvas[:] = value
            time.sleep(0.002 * (len(calls) % 3 == 0))
            calls.append(int(canvas[0, 0]))
            return {into: canvas}

        return call

    before, after = reusing("x", first := []), reusing("z", second := [])
    with open_session(add_one(), device, graphs=graphs) as session:
        results = route(hr.Pipeline([before, session, lambda y: after(y)]), [{"value": n} for n in range(12)])
    assert first == list(range(12))
    assert second == [result["z"][0, 0] for result in results] == list(range(1, 13))


@routes
def test_a_function_may_write_to_its_arguments(device, route):
    def spoil(x, y, notes):
        x[:] = y[:] = -1
        notes.append("seen")
        return {"count": len(notes)}

    feed = filled(3) | {"notes": []}
    with open_session(add_one(), device) as session:
        pipeline = hr.Pipeline([session, spoil, lambda x, y: {"sum": x + y}])
        assert [(each["count"], each["sum"][0, 0]) for each in route(pipeline, [feed] * 3)] == [(1, 7)] * 3
    assert (feed["x"] == 3).all() and not feed["notes"]


@routes
def test_a_function_may_reuse_a_tensor(device, route):
    tensor = device.empty((1,))

    def fill(value):
        hr.copy(tensor, np.float32([value]))
        return {"x": tensor}

    with hr.Pipeline([fill, lambda value: time.sleep(0.002) or {}]) as pipeline:
        assert [each["x"][0] for each in route(pipeline, [{"value": n} for n in range(6)])] == list(range(6))


@routes
def test_a_function_in_two_stages_finishes_one_request_first(route):
    calls = []

    def note(x):
        time.sleep(0.001)
        calls.append(x)
        return {"x": x}

    with hr.Pipeline([note, note]) as pipeline:
        route(pipeline, [{"x": n} for n in range(6)])
    assert calls == sorted([*range(6)] * 2)


def test_later_requests_reach_the_device_while_a_function_is_busy(device):
    all_came = threading.Event()

    def slow(y):
        assert all_came.wait(30)
        return {"y": y}

    with open_session(add_one(), device) as session, hr.Pipeline([session, slow]) as pipeline:
        futures = [pipeline.submit(filled(n)) for n in range(3)]
        deadline = time.monotonic() + 30
        while session.stats()["requests"] < 3 and time.monotonic() < deadline:
            time.sleep(0.001)
        assert session.stats()["requests"] == 3
        all_came.set()
        assert [future.result(60)["y"][0, 0] for future in futures] == [1, 2, 3]


@pytest.mark.timeout(60)
def test_failed_and_cancelled_requests_give_up_their_turn_and_run_waits_for_its_own():
    may_start, seen = threading.Event(), []

    def first(x):
        assert may_start.wait(30)
        return {"y": 1 / (x - 2), "x": x}

    with hr.Pipeline([first, lambda x: seen.append(x) or {}]) as pipeline:
        futures = [pipeline.submit({"x": n}) for n in range(8)]
        assert futures[6].cancel()
        may_start.set()
        pipeline.run({"x": 8})
        assert seen == [0, 1, 3, 4, 5, 7, 8] and isinstance(futures[2].exception(), ZeroDivisionError)


@routes
@pytest.mark.timeout(60)
def test_a_function_may_run_its_own_pipeline(route):
    def factorial(n):
        return n * pipeline.run({"n": n - 1})["factorial"] if n else 1

    with hr.Pipeline([factorial]) as pipeline:
        assert [each["factorial"] for each in route(pipeline, [{"n": n} for n in range(5)])] == [1, 1, 2, 6, 24]
