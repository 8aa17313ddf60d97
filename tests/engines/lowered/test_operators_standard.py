"""The standard's node tests: each one that can be lowered gives ONNX Runtime's result."""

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
    optimised,
    results,
    tolerance_for,
    traced_results,
)
from tests.engines.node_cases import Plain, collect

TRACED = 3
"""One case in so many is traced too. An operator's cases come one after another, so few operators are left out."""


def check(proto, model, feed, expected, where, is_thorough):
    lowered, tolerance = lower(model, where), tolerance_for(proto, where)
    assert_close(results(lowered, feed, where), expected, tolerance)
    if is_thorough and lowered.obstacle is None:
        assert_capturable(model, feed, expected)
        results(lowered := lower(model, where, OTHER), feed, where)
        actual = traced_results(lowered, feed, where)
        assert where != "cpu" or not actual.pop()
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("where", DEVICES)
def test_node_cases(where, capsys, tmp_path):
    runs, lowered, wrong = 0, 0, []
    for case in collect():
        try:
            expected = list(Plain(case.model)(case.feed).values())
        except Exception:
            continue
        proto = onnx.load_model_from_string(case.model)
        model, runs = ir.from_proto(proto), runs + 1
        if missing(model) is not None:  # The engine spells out the operators that it has no kernel for.
            model = optimised(proto, tmp_path)
        if missing(model) is None:
            lowered += 1
            try:
                check(proto, model, case.feed, expected, where, "_expanded" not in case.name and lowered % TRACED == 0)
            except Exception as error:
                wrong.append(f"{case.name}: {' '.join(str(error).split()):.300}")
    with capsys.disabled():
        print(f"\n{lowered} of the {runs} node tests that ONNX Runtime runs are lowered")
    assert not wrong, "\n".join(wrong)
    assert lowered >= 0.85 * runs
