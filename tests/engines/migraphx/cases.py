"""Models that the test library can run."""

import numpy as np
import pytest

from tests.models import floats, model

WEIGHTS = floats(4, 3)
DENSE_GRAPH = "(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }"
DENSE = model(DENSE_GRAPH, w=WEIGHTS, b=np.ones(3, np.float32))
WIDE_GRAPH = """(float[n, t] x) => (float[n, n] products, float mean, float[n, t] centred) {
    shifted = Add(x, k)  turned = Transpose(shifted)  products = MatMul(shifted, turned)
    mean = ReduceMean<keepdims = 0>(shifted)  centred = Add(x, mean) }"""
WIDE = model(WIDE_GRAPH, k=np.ones(1, np.float32))
"""No value of padding leaves its results as they are."""


def columns(count, width):
    return {"x": floats(count, width, seed=width)}


def rows(count, seed=0):
    return {"x": floats(count, 4, seed=seed)}


def on_standin(test):
    """For a test with the `device` fixture that means nothing on the CPU."""
    return pytest.mark.parametrize("device", ["hip"], indirect=True)(pytest.mark.hip(pytest.mark.standin(test)))
