"""Requests that finish later. A stalled stream stands for a device that is far behind."""

import asyncio
import gc
import itertools
import threading
import weakref
from concurrent.futures import CancelledError, Future, as_completed, wait

import numpy as np
import pytest

import headrace as hr
from headrace.serving.futures import MOST_IN_FLIGHT
from tests.models import add_one, counted, filled, lane_streams, open_session
from tests.watched import delay, open_device, stalled


@pytest.fixture
def session():
    with open_session(add_one(), open_device("threads"), lanes=1) as session:
        session.warmup(filled(0))
        yield session


def value(results):
    (number,) = np.unique(results["y"])
    return number


@pytest.mark.parametrize("route", ["graph", "eager", "cold", "pinned"])
def test_an_input_may_be_overwritten_as_soon_as_it_is_submitted(device, route):
    with open_session(add_one(), device, graphs=route != "eager") as session:
        x = device.pinned((32768, 4), np.float32) if route == "pinned" else np.empty((2, 4), np.float32)
        x[:] = 0
        if route != "cold":
            session.warmup({"x": x})
        for stream in lane_streams(session):
            delay(stream)
        futures = []
        for number in range(2 * MOST_IN_FLIGHT):
            x[:] = number
            futures.append(session.submit({"x": x}))
            x[:] = np.nan
        assert [value(future.result()) for future in futures] == list(range(1, 2 * MOST_IN_FLIGHT + 1))


def test_submit_blocks_when_every_slot_is_taken_and_events_alone_free_them(session):
    futures = []
    caller = threading.Thread(target=lambda: futures.extend(session.submit(filled(n)) for n in range(200)))
    with stalled(*lane_streams(session)):
        caller.start()
        while len(futures) < MOST_IN_FLIGHT:
            caller.join(0.01)
        caller.join(0.1)
        assert len(futures) == MOST_IN_FLIGHT and not any(future.done() for future in futures)
    caller.join()
    assert [value(future.result()) for future in futures] == list(range(1, 201))


def test_a_future_times_out_and_then_gives_its_result(session):
    with stalled(*lane_streams(session)):
        future = session.submit(filled(1))
        with pytest.raises(TimeoutError):
            future.result(0.01)
    assert value(future.result()) == 2


def test_cancelled_and_dropped_futures_give_their_memory_back(session):
    def abandon():
        with stalled(*lane_streams(session)):
            futures = [session.submit(filled(n)) for n in range(20)]
            assert all(future.cancel() for future in futures[::2])
            with pytest.raises(CancelledError):
                futures[0].result()
            references = [weakref.ref(future) for future in futures]
            del futures
        assert value(session.submit(filled(5)).result()) == 6
        gc.collect()
        assert not any(reference() for reference in references)

    abandon()
    assert counted(session, lambda: [abandon() for _ in range(5)])["allocations"] <= 2  # those of the last request


def test_a_callback_may_raise_submit_and_wait(session):
    seen, finished = [], threading.Event()

    def chain(future):
        seen.append(value(session.submit({"x": future.result()["y"]}).result()))
        finished.set()

    with stalled(*lane_streams(session)):
        future = session.submit(filled(1))
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(chain)
    assert finished.wait(30) and seen == [3]


def test_a_future_can_be_awaited_and_its_task_cancelled(session):
    async def serve():
        with stalled(*lane_streams(session)), pytest.raises(TimeoutError):
            await asyncio.wait_for(session.submit(filled(0)), 0.01)
        return await asyncio.gather(*(session.submit(filled(n)) for n in range(10)))

    assert [value(results) for results in asyncio.run(serve())] == list(range(1, 11))


def test_a_future_is_a_whole_standard_one(session):
    with stalled(*lane_streams(session)):
        futures = [session.submit(filled(n)) for n in range(4)]
        assert vars(futures[0]).keys() >= vars(Future()).keys() and "pending" in repr(futures[0])
        assert not wait(futures, 0.01).done
    assert sorted(value(future.result()) for future in as_completed(futures)) == [1, 2, 3, 4]


def test_cancelling_a_future_cancels_the_task_that_awaits_it(session):
    async def wait_for_it():
        with stalled(*lane_streams(session)):
            future = session.submit(filled(0))
            asyncio.get_running_loop().call_soon(future.cancel)
            return await future

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(wait_for_it())
    assert value(session.submit(filled(1)).result()) == 2


def test_a_loop_that_closes_before_its_result_is_delivered_is_not_kept(session):
    async def abandon(future):
        waiting = future.__await__()
        next(waiting)

    loop = asyncio.new_event_loop()
    with stalled(*lane_streams(session)):
        loop.run_until_complete(abandon(session.submit(filled(0))))
    assert value(session.submit(filled(1)).result()) == 2
    loop.close()
    loop = weakref.ref(loop)
    gc.collect()
    assert loop() is None


def test_map_keeps_the_order_over_changing_shapes(device):
    rows = np.random.default_rng(0).integers(1, 9, 300)
    with open_session(add_one(), device) as session:
        results = list(session.map(filled(n, size) for n, size in enumerate(rows)))
    assert [(value(r), len(r["y"])) for r in results] == list(enumerate(rows, 1))


def test_map_reads_an_endless_source_a_bounded_way_ahead(device):
    numbers = itertools.count()
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
        results = session.map(filled(n) for n in numbers)
        assert [value(r) for r in itertools.islice(results, 500)] == list(range(1, 501))
        assert next(numbers) <= 500 + MOST_IN_FLIGHT


def test_map_raises_in_the_bad_requests_turn(session):
    results = session.map([filled(0), filled(1), {"x": np.zeros(3, np.float32)}, filled(3)])
    assert [value(next(results)), value(next(results))] == [1, 2]
    with pytest.raises(hr.InputError, match="'x'"):
        next(results)


def test_map_does_not_take_a_stages_stop_iteration_for_the_end_of_its_feeds():
    with hr.Pipeline([lambda x: next(iter(()))]) as pipeline, pytest.raises(RuntimeError, match="StopIteration"):
        list(pipeline.map([filled(0)], stream=pipeline.device.stream()))


def test_lanes_run_side_by_side():
    with open_session(add_one(), open_device("threads"), lanes=2) as session:
        session.warmup(filled(0))
        (bucket,) = session.router.table.built
        with stalled(bucket.programs[0].lane.stream):
            held_up = session.submit(filled(1))
            assert value(session.run(filled(2))) == 3 and not held_up.done()
        assert value(held_up.result()) == 2 and session.stats()["lanes"] == 2


def test_lanes_are_added_for_concurrency_and_not_for_one_caller(device):
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
        for number in range(50):
            session.run(filled(number))
        session.warmup()
        assert session.stats()["lanes"] == 1
        delay(*lane_streams(session, built=True))
        results = list(session.map(filled(n) for n in range(30)))
        session.warmup()
        assert session.stats()["lanes"] > 1 and [value(r) for r in results] == list(range(1, 31))


def test_crowded_buckets_get_further_lanes_within_a_bound(monkeypatch):
    monkeypatch.setattr("headrace.buckets.eviction.MOST_EXTRA_PROGRAMS", 2)
    with open_session(add_one(), open_device("late"), buckets=None) as session:
        session.warmup(*(filled(0, rows) for rows in range(1, 6)))
        for rows, count in [(1, 20), (2, 20), (3, 20), (4, 20), (5, 200)]:
            for _ in range(count // 20):
                assert [value(r) for r in session.map(filled(n, rows) for n in range(20))] == list(range(1, 21))
                session.warmup()
        widths = [len(bucket.programs) for bucket in session.router.table.built]
        assert sum(widths) == 5 + 2 and widths[-1] > 1


def test_shapes_that_are_busy_in_turn_do_not_pass_a_lane_round(monkeypatch):
    monkeypatch.setattr("headrace.buckets.eviction.MOST_EXTRA_PROGRAMS", 1)
    with open_session(add_one(), open_device("late"), buckets=None) as session:
        session.warmup(filled(0, 1), filled(0, 2))

        def widths_after_a_rush_of(rows):
            for _ in range(8):
                session.router.table.age()
            for _ in range(4):
                assert len(list(session.map(filled(n, rows) for n in range(20)))) == 20
                session.warmup()
            return [len(bucket.programs) for bucket in session.router.table.built]

        assert [widths_after_a_rush_of(rows) for rows in (1, 2, 1)] == [[2, 1], [1, 2], [1, 2]]
        monkeypatch.setattr("headrace.buckets.eviction.REQUESTS_TO_REGAIN_A_LANE", 100)
        assert widths_after_a_rush_of(1) == [2, 1]
