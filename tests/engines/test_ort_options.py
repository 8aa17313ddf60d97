"""The options that Headrace adds to ONNX Runtime's own."""

import numpy as np
import onnx
import pytest

import headrace as hr
from headrace.shapes.compare import difference
from tests.models import EXACT, GEMM, assert_same, floats, model, open_session, plain

FLATTEN = model("(float[n, m] x, float[k] b) => (float[j] y) { s = Shape(x) p = ReduceProd(s) f = Reshape(x, p) y = Add(f, b) }")  # fmt: skip  # noqa: E501


def lane_inputs(session):
    programs = [program for bucket in session.router.table.built for program in bucket.programs]
    return sorted([value.shape for value in program.instance.session.get_inputs()] for program in programs)


@pytest.mark.parametrize("staging", ["copied", "mapped"])
def test_each_lane_is_fixed_to_its_own_shape_and_other_shapes_still_run(device, staging):
    feeds = [{"x": floats(n, 3, seed=n), "b": floats(1)} for n in (2, 5, 7)]
    options = {"fixed_dimensions": True, **EXACT}
    with open_session(FLATTEN, device, options=options, staging=staging, buckets=None) as session:
        session.warmup(*feeds[:2])
        assert lane_inputs(session) == [[[2, 3], [1]], [[5, 3], [1]]]
        for feed in feeds:
            assert_same(session.run(feed), plain(FLATTEN, device)(feed))
        assert session.stats()["replays"] == 2


def test_a_name_may_stand_for_two_sizes(device):
    source = model("(float[n, m] x, float[n, m] b) => (float[n, m] y) { y = Add(x, b) }")
    feed = {"x": floats(2, 3), "b": floats(1, 3)}
    with hr.Session(source, device, options={"fixed_dimensions": True}) as session:
        session.warmup(feed)
        assert lane_inputs(session) == [[[2, 3], [1, 3]]]
        assert_same(session.run(feed), {"y": feed["x"] + feed["b"]})


@pytest.mark.parametrize("external", [False, True])
def test_fp16_rounds_more_and_keeps_the_types(device, external, tmp_path):
    path, feed = tmp_path / "gemm.onnx", {"x": floats(8, 4)}
    onnx.save(onnx.load_from_string(GEMM), path, save_as_external_data=external, size_threshold=0)
    with open_session(path, device, options={"fp16": True}) as session:
        session.warmup(feed)
        result = session.run(feed)["y"]
        assert (session.stats()["replays"], result.dtype) == (1, np.float32)
    assert 1e-5 < difference(result, plain(GEMM)(feed)["y"]) < 1e-2


@pytest.mark.parametrize("key", ["fp16", "fixed_dimensions"])
def test_a_switch_is_true_or_false(key):
    with pytest.raises(hr.InputError, match=f"{key}.*True or False"):
        hr.Session(GEMM, "cpu", options={key: "yes"})
