"""The standard's node tests: each one that can be lowered gives ONNX Runtime's result, run and traced."""

import onnx
import onnx_ir as ir
import pytest

from headrace.backends.lowered.supported import missing
from tests.engines.lowered.reference import (
    DEVICES,
    OTHER,
    assert_capturable,
    assert_close,
    lower,
    results,
    tolerance_for,
    traced_results,
)
from tests.engines.node_cases import Plain, collect


def check(proto, model, feed, expected, where, traces):
    lowered, tolerance = lower(model, where), tolerance_for(proto, where)
    assert_close(results(lowered, feed, where), expected, tolerance)
    if lowered.obstacle is None and where == "cpu":
        assert_capturable(model, feed, expected)
    if traces and lowered.obstacle is None:
        results(lowered := lower(model, where, OTHER), feed, where)
        actual = traced_results(lowered, feed, where)
        assert where != "cpu" or not actual.pop()
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("where", DEVICES)
def test_node_cases(where, capsys):
    runs, lowered, wrong = 0, 0, []
    for case in collect():
        try:
            expected = list(Plain(case.model)(case.feed).values())
        except Exception:
            continue
        proto = onnx.load_model_from_string(case.model)
        model, runs = ir.from_proto(proto), runs + 1
        if missing(model) is None:
            lowered += 1
            try:
                check(proto, model, case.feed, expected, where, "_expanded" not in case.name)
            except Exception as error:
                wrong.append(f"{case.name}: {' '.join(str(error).split()):.300}")
    with capsys.disabled():
        print(f"\n{lowered} of the {runs} node tests that ONNX Runtime runs are lowered")
    assert not wrong, "\n".join(wrong)
    assert lowered >= 0.85 * runs
