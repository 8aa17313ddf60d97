"""The latency quantiles in `stats()`, on a clock that the test moves."""

from concurrent.futures import Future

import pytest

import headrace as hr
from headrace.runtime.pending import OnThread, in_flight
from headrace.runtime.route import Route
from headrace.serving import latency
from tests.models import add_one, filled, open_session


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(latency, "perf_counter", lambda: now[0])
    return now


def taking(clock):
    """A feed is the seconds that its request takes, and what it wants is its route."""

    def start(seconds, route, *_):
        pending = OnThread(lambda: clock.__setitem__(0, clock[0] + seconds))
        pending.route = route
        return pending

    return latency.Latencies(start)


def timed_routes(session):
    return {key.split("_")[0] for key, value in session.stats().items() if key in latency.KEYS and value}


def test_quantiles_are_by_route(clock):
    latencies = taking(clock)
    for seconds, route in [(n, Route.REPLAY) for n in range(100, 0, -1)] + [(500, Route.COLD)]:
        latencies.start(seconds, route, None, True).finish()
    assert {key: value // 10**6 for key, value in latencies.quantiles().items() if value} == {
        **{"replay_p50_us": 50, "replay_p90_us": 90, "replay_p99_us": 99},
        **{"cold_p50_us": 500, "cold_p90_us": 500, "cold_p99_us": 500},
    }


def test_a_busy_route_is_sampled_and_forgets(clock):
    latencies, timed = taking(clock), 0
    for seconds in [9] * 2000 + [1] * 14_000:
        pending = latencies.start(seconds, Route.REPLAY, None, True)
        timed += not isinstance(pending, OnThread)
        pending.finish()
    assert latencies.quantiles()["replay_p99_us"] == 10**6 and timed < 2200


@pytest.mark.parametrize(("ends", "expected"), [(lambda f: f.set_result({}), 3 * 10**6), (Future.cancel, 0)])
def test_a_merged_request_is_timed_by_its_future(clock, ends, expected):
    latencies = latency.Latencies(lambda future, *_: in_flight(future, 0))
    latencies.start(future := Future(), None, None, False)
    clock[0] = 3
    ends(future)
    assert latencies.quantiles()["merged_p50_us"] == expected


@pytest.mark.parametrize(
    "call", [lambda s, f: s.run(f), lambda s, f: s.submit(f).result(), lambda s, f: list(s.map([f]))]
)
def test_each_way_to_call_is_timed_on_its_route(cpu, call):
    with open_session(add_one(), cpu) as session, hr.Session(add_one(), ["cpu", "cpu:1"]) as direct:
        assert not timed_routes(session)
        call(session, filled(1)), call(direct, filled(1))
        assert (timed_routes(session), timed_routes(direct)) == ({"cold"}, {"plain"})
        session.warmup(filled(1))
        call(session, filled(1))
        assert timed_routes(session) == {"cold", "replay"} and {type(v) for v in session.stats().values()} == {int}
