"""The ONNX standard's node tests, with their axes made dynamic."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from headrace.models.onnx.specialise import Unsupported, find_guards, study
from tests.engines.node_cases import collect
from tests.specialise.oracle import REFUSALS, Bucket, assert_same, open_session, run, shapes_of

RANDOM = ("bernoulli", "training_dropout", "random")


def is_plain(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.dtype.isbuiltin == 1


def made_dynamic(case):
    """The model with every axis dynamic but those of guards, and the guards' values."""
    proto = onnx.load_model_from_string(case.model)
    guards = {name: case.feed[name] for name in find_guards(ir.from_proto(proto))}
    for value in proto.graph.input:
        for dim in value.type.tensor_type.shape.dim if value.name not in guards else ():
            if dim.dim_value > 1:
                dim.Clear()
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    del proto.graph.value_info[:]
    return proto, guards


def attempt(session, feed):
    try:
        return run(session, feed)
    except (*REFUSALS, RuntimeError):
        return None


def check(case, counts):
    proto, guards = made_dynamic(case)
    try:
        original = open_session(proto)
    except REFUSALS:
        return
    if (expected := attempt(original, case.feed)) is None or not all(map(is_plain, expected.values())):
        return
    model, shapes = ir.from_proto(proto), shapes_of(case.feed)
    assert_same(Bucket(model, shapes, [], guards).run(case.feed), expected)
    counts["exact"] += 1
    free = [axis.inputs for axis in study(model, shapes, guards).axes if axis.no_rule is None]
    # All that can be padded together, or else one at a time.
    for groups in [free, *([group] for group in free)] if free else []:
        padded = [member for group in groups for member in group]
        larger = {name: tuple(n * (1 + ((name, a) in padded)) for a, n in enumerate(s)) for name, s in shapes.items()}
        try:
            bucket = Bucket(model, larger, padded, guards, shapes)
        except Unsupported:
            counts["unsupported"] += 1
            continue
        for flavour in (0, 1):
            assert_same(bucket.run(case.feed, flavour), expected, 1e-3)
        counts["padded"] += 1
        if groups is free:
            break


@pytest.mark.timeout(120)
def test_the_standards_cases_are_right_when_padded():
    counts, failures = Counter(), []
    for case in collect():
        is_long = len(case.model) > 4000  # the larger expansions of functions, which repeat each other
        if all(map(is_plain, case.feed.values())) and not is_long and not any(word in case.name for word in RANDOM):
            try:
                check(case, counts)
            except Exception as error:
                failures.append(f"{case.name}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    assert counts["exact"] > 1000
    assert counts["padded"] > 800
    assert counts["unsupported"] < 30, counts
