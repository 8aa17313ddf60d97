"""Which value each stage reads, and the pipelines and feeds that are refused."""

import numpy as np
import pytest

import headrace as hr
from tests.models import GEMM, add_one, assert_same, floats, model, open_session
from tests.pipeline.stages import dense

X = floats(2, 4)


def on_cpu(*steps):
    return [hr.Session(step, "cpu") if isinstance(step, bytes) else step for step in steps]


def test_connect_renames_an_input(device):
    first, second = open_session(add_one("x", "y"), device), open_session(add_one("hidden", "z"), device)
    pipeline = hr.Pipeline([first, second], connect={"hidden": "y"})
    assert [spec.name for spec in pipeline.inputs] == ["x"]
    assert_same(pipeline.run({"x": X}), {"z": X + 2})
    pipeline.warmup({"x": X})
    assert_same(pipeline.run({"x": -X}), {"z": 2 - X})


def test_one_session_as_several_stages(device):
    pipeline = hr.Pipeline([open_session(add_one(), device)] * 3, connect={"x": "y"})
    assert_same(pipeline.run({"x": X}), {"y": X + 3})
    pipeline.warmup({"x": X})
    assert_same(pipeline.run({"x": -X}), {"y": 3 - X})


def test_a_function_may_feed_a_repeated_session():
    (session,) = on_cpu(add_one())
    pipeline = hr.Pipeline([lambda raw: {"x": -raw}, session, session], connect={"x": "y"})
    assert_same(pipeline.run({"raw": X}), {"y": 2 - X})


def test_a_function_names_its_value_or_replaces_an_earlier_one():
    def doubled(y, factor=2):
        return y * factor

    pipeline = hr.Pipeline(on_cpu(add_one(), lambda y: {"y": -y}, doubled, add_one("h", "z")), {"h": "doubled"})
    assert_same(pipeline.run({"x": X}), {"z": 1 - 2 * (X + 1)})
    assert_same(pipeline.run({"x": X, "factor": 3}, ["doubled", "y"]), {"doubled": -3 * (X + 1), "y": -(X + 1)})


def test_a_stage_of_strings_runs_beside_a_device_stage(device):
    parse = model("(string[n, 4] text) => (float[n, 4] x) { x = Cast<to = 1>(text) }")
    show = model("(float[n, 4] y) => (string[n, 4] shown) { shown = Cast<to = 8>(y) }")
    pipeline = hr.Pipeline([open_session(source, device) for source in (parse, add_one(), show)])
    assert pipeline.run({"text": [["1", "2", "3", "4"]]})["shown"].tolist() == [["2", "3", "4", "5"]]
    places = [line.split(" runs on ")[1] for line in pipeline.explain().splitlines() if line.startswith("Stage")]
    assert places == ["the host.", "stream 1.", "the host."]


def test_the_feed_may_override_a_later_stages_initializer(device):
    shift = model("(float[n, 4] y, float[4] b) => (float[n, 4] z) { z = Add(y, b) }", b=np.ones(4, "f"))
    pipeline = hr.Pipeline([open_session(source, device) for source in (add_one(), shift, add_one("z", "w"))])
    pipeline.warmup({"x": X})
    for feed, shifted in [({"x": X}, 1), ({"x": X, "b": X[0]}, X[0]), ({"x": X}, 1)]:
        assert_same(pipeline.run(feed), {"w": X + 2 + shifted})


INTEGERS = model("(int64[n, 4] y) => (int64[n, 4] z) { z = Neg(y) }")
FLAT = model("(float[n] y) => (float[n] z) { z = Neg(y) }")
REFUSED = {
    "empty": ([], {}, "at least one stage"),
    "a path": ([add_one(), "b.onnx"], {}, "stage 2 is a str"),
    "no parameters": ([lambda **values: values], {}, r"stage 1 \(<lambda>\) has no named parameters"),
    "no signature": ([dict], {}, r"stage 1 \(dict\) has no named parameters"),
    "cycle": ([add_one(), add_one("y", "z")], {"x": "z"}, "'x' of stage 1 .*'z' of stage 2 .*cycle"),
    "own output": ([add_one()], {"x": "y"}, "'x' of stage 1 .*'y' of stage 1 .*cycle"),
    "order": ([add_one("h", "z"), add_one()], {"h": "y"}, "'h' of stage 1 .*stage 2 .*put that stage first"),
    "unconnected": ([add_one(), add_one("h", "z")], {}, "'h' of stage 2 .*unconnected.*stage 1 .*connect="),
    "unknown source": ([add_one(), add_one("h", "z")], {"h": "q"}, "stage 2 .*gives 'q'; stage 1 .*gives 'y'"),
    "unknown input": ([add_one(), add_one("y", "z")], {"q": "y"}, "input 'q'.*stage 1 .*takes 'x'; stage 2"),
    "type": ([add_one(), INTEGERS], {}, "stage 1 .*float32.*stage 2 .*int64"),
    "size": ([GEMM, add_one("y", "z")], {}, r"stage 1 .*\[n, 3\].*stage 2 .*\[n, 4\]"),
    "rank": ([add_one(), FLAT], {}, r"stage 1 .*\[n, 4\].*stage 2 .*\[n\]"),
    "shared input": ([add_one("y", "w"), INTEGERS], {}, "stage 1 .*wants 'y' as float32.*stage 2 .*int64"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_pipeline_is_refused_when_made(name):
    steps, connect, message = REFUSED[name]
    with pytest.raises(hr.InputError, match=message):
        hr.Pipeline(on_cpu(*steps), connect)


def test_bad_requests_are_named_and_leave_the_pipeline_working(device):
    pipeline = hr.Pipeline([open_session(source, device) for source in (add_one(), dense("y b", "z"))])
    good = {"x": X, "b": X}
    expected = pipeline.run(good)
    for feed, outputs, message in [
        ({"x": X}, None, "lacks 'b'"),
        (good | {"y": X}, None, "no input 'y'; the inputs are 'x', 'b'"),
        ([X], None, "a feed is a dict"),
        (good | {"b": X.astype(np.float64)}, None, "stage 2 .*'b'.*float64"),
        (good, ["q"], "no output 'q'; the outputs are 'y', 'z'"),
    ]:
        with pytest.raises(hr.InputError, match=message):
            pipeline.run(feed, outputs)
        assert_same(pipeline.run(good), expected)


@pytest.mark.parametrize(
    ("function", "outputs", "message"),
    [
        (lambda raw: raw, None, r"stage 1 \(<lambda>\): it returned a ndarray"),
        (lambda raw: {"ex": raw}, None, "stage 2 .*nothing gave its input 'x'; the values are 'raw', 'ex'"),
        (lambda raw: {"x": raw}, ["q"], "no output 'q'"),
    ],
)
def test_what_a_function_fails_to_give_is_named(function, outputs, message):
    with pytest.raises(hr.InputError, match=message):
        hr.Pipeline(on_cpu(function, add_one())).run({"raw": X}, outputs)
