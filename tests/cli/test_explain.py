from pathlib import Path

from tests.models import model

SOFTMAX = model("(float[n, width] x) => (float[n, width] y) { y = Softmax(x) }")


def test_it_says_which_axes_are_padded_and_why_not(headrace, device_name):
    Path("m.onnx").write_bytes(SOFTMAX)
    text = headrace.text("explain", "m.onnx", "--device", device_name)
    assert "'n' is padded" in text
    assert "Axis 'width' can be padded only if --bucket names it: Softmax" in text
    assert "replay" in text
    assert ("the CPU's times" in text) == (device_name == "cpu")


def test_a_named_axis_is_put_to_the_test(headrace):
    Path("m.onnx").write_bytes(SOFTMAX)
    command = ("explain", "m.onnx", "--device", "cpu", "--bucket", "width=100")
    assert "'width' is not padded" in headrace.json(*command)["explain"]
    assert headrace.json(*command, "--lossy")["stats"]["padded"] > 0


def test_it_says_why_nothing_is_captured(headrace, device_name):
    Path("m.onnx").write_bytes(model("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
    report = headrace.json("explain", "m.onnx", "--device", device_name)
    assert "NonZero" in report["capture_obstacle"]
    assert report["inputs"] == {"x": {"dtype": "float32", "dims": ["n"]}}
    assert report["stats"]["replays"] == 0
