"""The choice of a way for requests with no graph, on a clock that only the ways advance."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.runtime import fallback
from headrace.runtime.request import Want

WANT = Want(("y",), ("y",), ())


class Machine:
    """`costs` gives each way's seconds as a function of the request's bytes, or an error."""

    def __init__(self, monkeypatch, replans=False, **costs):
        self.costs, self.now, self.calls, self.jobs = costs, 0.0, Counter(), []
        monkeypatch.setattr(fallback, "perf_counter", lambda: self.now)
        backend = SimpleNamespace(
            traits=SimpleNamespace(replans=replans, builds_each_shape=False),
            run_on_cpu=self.way("cpu"),
            run=self.way("own"),
            other_calls=lambda: {"other": self.way("other")} if "other" in costs else {},
        )
        self.fallback = fallback.Fallback(backend, lambda: not self.jobs, self.jobs.append)

    def way(self, name):
        def call(feed, names):
            self.now += self.costs[name](feed["x"].nbytes)
            self.calls[name] += 1
            return [name]

        return call

    def serve(self, count, nbytes=1000):
        """How many of the requests each way answered."""
        answers, feed = Counter(), {"x": np.zeros(nbytes, np.uint8)}
        for _ in range(count):
            results = self.fallback.run(feed, WANT, nbytes, lambda: {"y": self.way("staged")(feed, ())[0]}, False)
            answers[results["y"]] += 1
            while self.jobs:
                list(self.jobs.pop())
        return answers


def fixed(seconds):
    return lambda _: seconds


@pytest.mark.parametrize("best", ["staged", "own", "cpu", "other"])
@pytest.mark.parametrize("replans", [False, True])
def test_the_quickest_way_takes_nearly_all_requests(monkeypatch, best, replans):
    costs = dict.fromkeys(["staged", "own", "cpu", "other"], fixed(0.004)) | {best: fixed(0.002)}
    machine = Machine(monkeypatch, replans, **costs)
    machine.serve(1000)
    assert machine.serve(1000)[best] >= 900


def test_no_request_waits_for_a_cliff(monkeypatch):
    machine = Machine(monkeypatch, True, staged=fixed(3), own=fixed(3), cpu=fixed(0.08), other=fixed(0.2))
    assert machine.serve(1000) == {"cpu": 1000}
    assert machine.calls["own"] == 2


def test_the_cliff_is_tried_after_the_way_round_it(monkeypatch):
    machine = Machine(monkeypatch, True, staged=fixed(3), own=fixed(3), cpu=fixed(0.08), other=fixed(0.2))
    machine.serve(10)
    assert list(machine.calls) == ["cpu", "other", "own"]
    assert "in the background took 6.4 s" in machine.fallback.explain()


@pytest.mark.parametrize("other", [0.11, 0.2, 1])
def test_a_way_that_loses_narrowly_is_tried_as_sparingly_as_any(monkeypatch, other):
    machine = Machine(monkeypatch, True, staged=fixed(3), own=fixed(3), cpu=fixed(0.08), other=fixed(other))
    machine.serve(100)
    machine.calls.clear()
    assert machine.serve(2000) == {"cpu": 2000}
    assert 0 < machine.calls["other"] * other <= 0.025 * 2000 * 0.08


def test_a_choice_that_has_become_wrong_is_made_again(monkeypatch):
    machine = Machine(monkeypatch, staged=fixed(0.002), own=fixed(0.003), cpu=fixed(0.004))
    machine.serve(1000)
    machine.costs["cpu"] = fixed(0.001)
    machine.serve(1000)
    assert machine.serve(200)["cpu"] >= 180


def test_each_size_has_its_own_best_way(monkeypatch):
    machine = Machine(monkeypatch, staged=fixed(0.003), own=fixed(0.004), cpu=lambda nbytes: nbytes * 1e-6)
    for nbytes in (1000, 10_000) * 2:
        machine.serve(1000, nbytes)
    assert machine.serve(200, 1000)["cpu"] >= 180 and machine.serve(200, 10_000)["staged"] >= 180


def test_a_session_that_is_seldom_cold_tries_nothing_else(monkeypatch):
    machine = Machine(monkeypatch, staged=fixed(0.002), own=fixed(0.001), cpu=fixed(0.001))
    assert machine.serve(100) == machine.calls == {"staged": 100}


def test_a_bad_request_does_not_rule_a_way_out_but_a_model_that_fails_there_does(monkeypatch):
    def fail(_):
        raise hr.EngineError("no")

    machine = Machine(monkeypatch, True, staged=fail, own=fixed(3), cpu=fail)
    with pytest.raises(hr.EngineError):
        machine.serve(1)
    machine.costs.update(staged=fixed(3), cpu=fixed(0.01))
    assert machine.serve(3) == {"cpu": 3}
    machine.costs["cpu"] = fail
    assert machine.serve(3) == {"staged": 3}
