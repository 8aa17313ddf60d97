"""Models that plain ONNX Runtime runs although their signature is unusual."""

import ml_dtypes
import numpy as np
import onnxruntime as ort

from tests.models import assert_same, counted, floats, model, open_session, plain


def test_an_output_shape_that_was_declared_wrongly_still_replays(device):
    source = model("(float[n, 4] x) => (float[1, 3] y) { y = MatMul(x, w) }", w=floats(4, 3))
    feed = {"x": floats(6, 4)}
    with open_session(source, device) as session:
        session.warmup(feed)
        assert counted(session, lambda: session.run(feed))["replays"] == 1
        assert_same(session.run(feed), plain(source, device)(feed))


def test_bfloat16_goes_in_beside_strings(device):
    source = model("(bfloat16[2] x, string[1] s) => (float[2] y, string[1] t) { y = Cast<to = 1>(x) t = Identity(s) }")
    with open_session(source, device) as session:
        results = session.run({"x": np.array([1, 2], ml_dtypes.bfloat16), "s": ["a"]})
    assert {name: array.tolist() for name, array in results.items()} == {"y": [1, 2], "t": ["a"]}


def test_bfloat16_comes_out_of_a_type_that_only_the_engines_values_hold(device):
    source = model("(float8e4m3fn[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }", opset=19)
    array = np.array([1, 2], ml_dtypes.float8_e4m3fn)
    with open_session(source, device) as session:
        results = session.run({"x": ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, 17)})
    np.testing.assert_array_equal(results["y"], array.astype(ml_dtypes.bfloat16), strict=True)
