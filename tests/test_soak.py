"""The soak passes on the product, and trips on each kind of planted fault."""

import json
import mmap

import numpy as np
import pytest

import headrace as hr
from benchmarks import soak, soak_loads
from benchmarks.results import Result

LEAK = 512 << 10


def touched():
    memory = mmap.mmap(-1, LEAK)
    np.frombuffer(memory, np.uint8)[:] = 1
    return memory


PLANTS = {
    None: lambda session, results: None,
    "host growth": lambda session, results: touched(),
    "pinned growth": lambda session, results: session.device.pinned(LEAK, np.uint8),
    "device growth": lambda session, results: session.device.empty(LEAK, np.uint8),
    "wrong answers": lambda session, results: isinstance(results["y"], np.ndarray) and results["y"].fill(2),
}


def missed_by_a_short_soak(monkeypatch, tmp_path):
    # So short a run is still building at its end. Its few buckets are too small to need that excuse.
    sample = soak.take_sample
    monkeypatch.setattr(soak, "take_sample", lambda *given: sample(*given)._replace(built=None, is_building=False))
    for name, few in {"BATCHES": range(1, 3), "LENGTHS": (5, 7), "PROMPTS": (2,), "MOST_STEPS": 8}.items():
        monkeypatch.setattr(soak_loads, name, few)
    monkeypatch.setattr(soak, "SAMPLES", 30)
    hr.Device("cpu").trim()  # or a leak would be fed from what earlier tests left in the pools
    path = tmp_path / "soak.json"
    code = soak.main(["--requests", "1500", "--threads", "2", "--device", "cpu", "--no-fused", "--json", str(path)])
    (row,) = json.loads(path.read_text())["rows"]
    missed = [figure["name"] for figure in row["figures"] if figure["met"] is False]
    assert (code, row["errors"]) == (bool(missed), [])
    return missed


@pytest.mark.parametrize("tripped", PLANTS)
def test_the_soak_trips_on_what_is_planted_and_on_nothing_else(tripped, monkeypatch, tmp_path):
    run, leaked = hr.Session.run, []

    def faulty(session, *arguments, **keywords):
        results = run(session, *arguments, **keywords)
        leaked.append(PLANTS[tripped](session, results))
        return results

    monkeypatch.setattr(hr.Session, "run", faulty)
    assert missed_by_a_short_soak(monkeypatch, tmp_path) == [tripped] * bool(tripped)


def test_the_soak_names_each_feature_that_never_ran(monkeypatch, tmp_path):
    monkeypatch.setattr(soak, "loads", lambda _: soak_loads.loads(fuses=True))
    monkeypatch.setattr(soak, "open_session", lambda load, _: hr.Session(load.traffic.model, "cpu"))  # with no graphs
    names = [load.name for load in soak_loads.loads(fuses=True)]
    assert missed_by_a_short_soak(monkeypatch, tmp_path) == ["replays before the swap", *names]


@pytest.mark.parametrize(
    ("memory", "built", "swap", "missed"),
    [
        (lambda at: 500 * (at >= 60), lambda at: 0, 60, []),
        (lambda at: 70 * (at >= 90), lambda at: at >= 90, 10, []),
        (lambda at: 70 * (at >= 90), lambda at: at >= 80, 10, ["device growth"]),
        (lambda at: at, lambda at: at // 10, 60, ["device growth"]),
        (lambda at: at, lambda at: at, 10, ["of its end, free of builds"]),
        (lambda at: 0, lambda at: 0, 80, ["too little of the run was left to judge its memory; make it longer"]),
    ],
)
def test_only_a_build_or_the_swap_excuses_growth(memory, built, swap, missed):
    samples = [soak.Sample(at / 100, {"device": memory(at)}, built(at), False, at >= swap) for at in range(101)]
    soak.judge_memory(result := Result("soak", ""), samples)
    assert [figure.name for figure in result.figures if figure.met is False] + result.errors == missed
