"""The standard's node tests give the same outcome through a promoted session as through plain ONNX Runtime."""

import os

import numpy as np
import pytest

from tests.engines.node_cases import LOWERED, Case
from tests.engines.onnx_standard import DIFFERENT, FATAL, count_routes, report, run
from tests.models import add_one, floats


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.timeout(600)
def test_every_node_test_has_the_engines_outcome(device_name, capsys):
    outcomes = run(device_name, jobs=min(12, len(os.sched_getaffinity(0))))
    with capsys.disabled():
        print(f"\n{report(outcomes)}")
    counts = count_routes(outcomes)
    assert not counts[DIFFERENT], report(outcomes)
    # Agreement would mean little if most cases were refused, or never left the engine's own call.
    assert counts["replay"] > len(outcomes) / 4
    assert counts["replay"] + counts["eager"] > len(outcomes) * 2 / 3


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.timeout(600)
def test_every_node_test_has_that_outcome_on_pytorchs_kernels(device_name, capsys):
    outcomes = run(device_name, jobs=min(12, len(os.sched_getaffinity(0))), engine="torch")
    counts = count_routes(outcomes)
    with capsys.disabled():
        print(f"\n{report(outcomes)}")
    assert not counts[DIFFERENT], report(outcomes)
    lowered = sum(count for route, count in counts.items() if route.endswith(LOWERED))
    assert lowered >= 0.8 * (len(outcomes) - counts["refused by both"] - counts[FATAL])


class EndsItsProcess:
    def __reduce__(self):
        return os._exit, (7,)


def test_a_crash_is_laid_to_its_case_and_the_rest_still_run():
    cases = [
        Case("crashes", add_one(), {"x": EndsItsProcess()}),
        Case("refused", add_one(), {"x": np.zeros(3, np.float32)}),
        Case("fine", add_one(), {"x": floats(2, 4)}),
    ]
    outcomes = run("cpu", 1, lambda: cases)
    assert [outcome.route for outcome in outcomes.values()] == [FATAL, "refused by both", "replay"]
    assert "exit code 7" in outcomes["crashes"].detail
