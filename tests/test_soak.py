"""The soak passes on the product, and trips on each kind of planted fault."""

import json
import mmap

import numpy as np
import pytest

import headrace as hr
from benchmarks import soak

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


@pytest.mark.parametrize("tripped", PLANTS)
def test_the_soak_trips_on_what_is_planted_and_on_nothing_else(tripped, monkeypatch, tmp_path):
    run, leaked = hr.Session.run, []

    def faulty(session, *arguments, **keywords):
        results = run(session, *arguments, **keywords)
        leaked.append(PLANTS[tripped](session, results))
        return results

    monkeypatch.setattr(hr.Session, "run", faulty)
    # So short a run would otherwise still be building buckets at its end, and their memory would count as growth.
    monkeypatch.setattr(soak, "BATCHES", range(1, 3))
    monkeypatch.setattr(soak, "LENGTHS", (2, 3))
    hr.Device("cpu").trim()  # or a leak would be fed from what earlier tests left in the pools
    path = tmp_path / "soak.json"
    code = soak.main(["--requests", "1000", "--threads", "2", "--device", "cpu", "--json", str(path)])
    (row,) = json.loads(path.read_text())["rows"]
    missed = [figure["name"] for figure in row["figures"] if figure["met"] is False]
    assert (code, missed, row["errors"]) == ((1, [tripped], []) if tripped else (0, [], []))
