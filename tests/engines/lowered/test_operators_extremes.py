"""Values at the ends of a type's range, which the request that a program is checked on may not have."""

import numpy as np
import onnxruntime as ort
import pytest

from tests.engines.lowered.reference import DEVICES, assert_as_engine, assert_capturable, one_node

INFINITE = np.float32([-np.inf, -1, 2, np.inf])
ZERO = np.float32(0)
STRIPES = np.tile(np.uint8([0, 0, 255, 255]), (1, 1, 4, 2))
SCALES = np.float32([1, 1, 2, 2])
CASES = {
    "clip from below": one_node("Clip", [INFINITE, ZERO]),
    "clip from above, by a fed bound": one_node("Clip", [INFINITE, None, ZERO], fed=(0, 2)),
    "clip with no bound": one_node("Clip", [INFINITE]),
    "clip by an attribute": one_node("Clip", [INFINITE], opset=9, max=0.0),
    "pool of black pixels": one_node("MaxPool", [STRIPES], 2, kernel_shape=[2, 2], pads=[1, 1, 1, 1]),
    "linear antialias": one_node("Resize", [STRIPES, None, SCALES], mode="linear", antialias=1),
    "cubic antialias, which overshoots": one_node("Resize", [STRIPES, None, SCALES], mode="cubic", antialias=1),
}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_an_extreme_value_gives_the_engines_answer(name, where):
    proto, feed = CASES[name]
    expected = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feed)
    assert_as_engine(proto, feed, expected, where)
    assert_capturable(proto, feed, expected)
