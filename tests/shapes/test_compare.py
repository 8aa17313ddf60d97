import ml_dtypes
import numpy as np
import pytest

from headrace.shapes.compare import agree, variant
from headrace.shapes.specs import Spec

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "same"),
    [
        ([1000.01, 0.01], [1000, 0], True),
        ([1001, 0], [1000, 0], False),
        ([NAN, INF, 1.00001], [NAN, INF, 1], True),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([-INF], [INF], False),
        ([1e-6], [0], False),
        ([1, 1], [1], False),
        ([], [], True),
    ],
)
def test_floats_agree_up_to_rounding(actual, expected, same):
    assert agree(np.float32(actual), np.float32(expected)) == same


def test_integers_agree_only_exactly():
    assert agree(np.int64([2**60]), np.int64([2**60]))
    assert not agree(np.int64([2**60 + 1]), np.int64([2**60]))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("values", [3, [0, 2, 5]])
def test_a_variant_is_another_array_of_the_same_kind(values, dtype):
    array = np.array(values).astype(dtype)
    other = variant(array)
    assert (type(other), other.shape, other.dtype) == (np.ndarray, array.shape, array.dtype)
    assert not agree(other, array)


def test_a_spec_admits_by_rank_and_fixed_sizes():
    spec = Spec("x", np.dtype("f4"), ("batch", 3, None))
    assert [spec.admits(shape) for shape in [(0, 3, 9), (1, 4, 9), (1, 3)]] == [True, False, False]
    assert str(spec) == "float32 [batch, 3, ?]"
