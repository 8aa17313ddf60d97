from pathlib import Path

from tests.models import model

SOFTMAX = model("(float[n, width] x) => (float[n, width] y) { y = Softmax(x) }")
THREE_AXES = model(
    "(float[n, w] x, float[1, t, 1] z) => (float[n, w] y, float[1, t, 2] f) { y = Softmax(x)  f = DFT<axis = 1>(z) }"
)


def test_it_says_which_axes_are_padded_and_why_not(headrace, device_name):
    Path("m.onnx").write_bytes(THREE_AXES)
    text = headrace.text("explain", "m.onnx", "--device", device_name)
    assert (
        "Axis 'w' can be padded with masks, which it needs because Softmax" in text
        and "Axis 'n' has independent rows" in text
    )
    assert "Axis 't' cannot be padded without changing results: DFT" in text
    assert "replay" in text or device_name != "cpu"  # a GPU may lack DFT
    assert ("the CPU's times" in text) == (device_name == "cpu")


def test_a_named_axis_is_put_to_the_test(headrace):
    Path("m.onnx").write_bytes(SOFTMAX)
    command = ("explain", "m.onnx", "--device", "cpu", "--bucket", "width=100")
    assert "'width' is padded to 100: masks" in headrace.json(*command)["explain"]
    assert headrace.json(*command, "--lossy")["stats"]["padded"] > 0


def test_it_says_why_nothing_is_captured(headrace, device_name):
    Path("m.onnx").write_bytes(model("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
    report = headrace.json("explain", "m.onnx", "--device", device_name)
    assert "NonZero" in report["capture_obstacle"]
    assert report["inputs"] == {"x": {"dtype": "float32", "dims": ["n"]}}
    assert report["stats"]["replays"] == 0
