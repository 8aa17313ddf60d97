"""A run that is meant for one release of ONNX Runtime really imports it. See `make test-oldest`."""

import os

import onnxruntime
import pytest


@pytest.mark.skipif("EXPECTED_ONNXRUNTIME" not in os.environ, reason="no release was asked for")
def test_the_engine_is_the_release_that_was_asked_for():
    assert onnxruntime.__version__.split(".")[:2] == os.environ["EXPECTED_ONNXRUNTIME"].split(".")
