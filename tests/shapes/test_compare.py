import ml_dtypes
import numpy as np
import pytest

from headrace.shapes.compare import OTHER_KERNELS, agree, difference, poison, variant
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


@pytest.mark.parametrize("sentinel", [-1e9, -1e4, -65504, np.finfo(np.float32).min, -INF])
@pytest.mark.parametrize("hidden", [1, 30])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_sentinel_does_not_widen_the_tolerance(sentinel, hidden, is_added):
    logits = np.random.default_rng(0).standard_normal(32, np.float32)

    def masked(values):
        return np.where(np.arange(32) < hidden, np.float32(sentinel) + values * is_added, values)

    assert agree(masked(logits * np.float32(1 + 1e-6)), masked(logits))
    assert not agree(masked(logits + np.float32(0.2)), masked(logits), OTHER_KERNELS)


def test_a_sentinel_beside_nothing_but_zeros():
    assert not agree(np.float32([-1e9, 0.5, 0.5]), np.float32([-1e9, 0, 0]), OTHER_KERNELS)


def test_large_coordinates_do_not_hide_small_scores():
    expected = np.random.default_rng(0).random((50, 5), np.float32) * np.float32([640, 640, 640, 640, 1])
    rounded = expected * np.float32(1.001)
    assert agree(rounded, expected, OTHER_KERNELS)
    assert not agree(rounded + np.float32([0, 0, 0, 0, 0.3]), expected, OTHER_KERNELS)


@pytest.mark.parametrize(
    "values", [[True, False], np.int8([-1, 0]), np.uint64([2**64 - 1]), np.float32([NAN, 0, INF]), np.float16(NAN)]
)
def test_poison_differs_from_every_value(values):
    array = np.asarray(values)
    poisoned = poison(array)
    assert (poisoned.shape, poisoned.dtype) == (array.shape, array.dtype)
    assert not any(agree(np.asarray(a), np.asarray(b)) for a, b in zip(poisoned.flat, array.flat, strict=True))


def test_the_short_cut_for_plain_values_changes_no_verdict():
    random, verdicts = np.random.default_rng(0), set()
    for _ in range(2000):
        expected = np.float32(random.standard_normal((9, 9)) * 10 ** random.uniform(-3, 2, (9, 1)))
        expected *= np.float32(10 ** random.uniform(-3, 1))
        actual = np.float32(expected + random.standard_normal((9, 9)) * 10 ** random.uniform(-8, -2))
        (actual if random.random() < 0.5 else expected)[0, 0] += random.choice([0, 0, 0, NAN, INF])
        verdicts.add(verdict := agree(actual, expected))
        assert verdict == (difference(actual, expected) <= 1e-4)
    assert verdicts == {True, False}
