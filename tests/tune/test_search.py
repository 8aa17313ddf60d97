"""The search's decisions, with a worker whose measurements and clock are given."""

from pathlib import Path

import pytest

from headrace.tune import search
from headrace.tune.bench import Job, Outcome
from headrace.tune.score import Score
from headrace.tune.space import Change
from headrace.tune.worker import LostError

HANG = object()


@pytest.fixture
def run(monkeypatch):
    """Starting a worker and each trial take a second. The default's ratio comes first, and the second timing last."""

    def run(ratios, count, seconds=100, free=()):
        clock, answers, levels = [0], iter(ratios), iter(free)

        class Worker:
            facts = None

            def __init__(self, *_):
                clock[0] += 1

            def attempt(self, keywords, tolerance, timing, timeout):
                ratio = next(answers)
                clock[0] += timeout if ratio is HANG else 1
                if ratio is HANG:
                    raise LostError("it did not finish")
                return Outcome(Score(100 * ratio, ratio, 0.02, 0), None, next(levels, 7))

            def close(self):
                pass

        monkeypatch.setattr(search, "Worker", Worker)
        monkeypatch.setattr(search, "perf_counter", lambda: clock[0])
        searching = search.Search(Job(b"", "cpu", [], "latency", {}), Path(), seconds, None, lambda *_: None)
        searching.start()
        found = searching.run([Change(name, {"options": {name: 1}}) for name in "abcdefgh"[:count]])
        return "".join(found.get("options", ())), {row["name"]: row["verdict"] for row in searching.rows}, clock[0]

    return run


def test_gains_add_up(run):
    found, verdicts, _ = run([1, 0.8, 0.79, 1.2, 0.6, 0.62], 4)
    assert found == "ad"
    assert verdicts == {
        "default": "bettered",
        "a": "bettered",
        "a, b": "no gain beyond the noise",
        "a, c": "slower",
        "a, d": "best of the search",
        "a, d (again)": "chosen",
    }


@pytest.mark.parametrize("again", [0.99, 1.3, HANG])
def test_a_winner_that_does_not_win_again_gives_way_to_the_default(run, again):
    found, verdicts, _ = run([1, 0.8, again], 1)
    assert (found, verdicts["default"]) == ("", "chosen")


@pytest.mark.parametrize(("after", "workers"), [(1000, 1), (995, 1), (900, 2)])
def test_a_candidate_that_keeps_memory_leaves_the_next_a_new_worker(run, after, workers):
    assert run([1, 1, 1], 2, free=[1000, after, 1000])[2] == 3 + workers


def test_what_the_default_differs_from_itself_is_noise(run):
    assert run([0.9, 0.92], 1)[0] == ""


@pytest.mark.parametrize("seconds", [4, 6, 9])
@pytest.mark.parametrize("third", [0.9, HANG])
def test_the_budget_holds_the_second_timing_too(run, seconds, third):
    found, verdicts, spent = run([1, 0.5, *([third] if seconds > 4 else []), *[0.5] * 8], 8, seconds)
    assert found == "a" and spent <= seconds
    assert "not tried: the budget ran out" in verdicts.values()


def test_a_hang_leaves_time_for_the_rest(run):
    assert run([1, HANG, 0.5, 0.5], 2)[0] == "b"
