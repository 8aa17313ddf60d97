import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.shapes.padding import corner, corner_copies, pad, repeat_copies

DTYPES = st.sampled_from([np.uint8, np.int16, np.int64])
# Often no growth, because whole axes are the ones that fold together.
GROWTH = st.sampled_from([0, 0, 0, 1, 2, 6])


def numbered(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) % 251 + 1).astype(dtype).reshape(shape)


def grown(data, shape):
    return tuple(size + data.draw(GROWTH) for size in shape)


def shapes(least):
    return st.lists(st.integers(least, 4), max_size=4).map(tuple)


def axes_of(data, shape):
    return {axis for axis in range(len(shape)) if data.draw(st.booleans())}


def perform(copies, target, source):
    """As strict as a GPU: a row fits its pitch, and one copy never reads what it writes."""
    to, start = (array.reshape(-1).view(np.uint8) for array in (target, source))
    for copy in copies:
        assert 0 < copy.width <= min(copy.target_pitch, copy.source_pitch) and copy.rows > 0
        rows, columns = np.ogrid[: copy.rows, : copy.width]
        written = copy.target + rows * copy.target_pitch + columns
        read = copy.source + rows * copy.source_pitch + columns
        assert target is not source or not np.intersect1d(written, read).size
        to[written] = start[read]


@given(shapes(1), DTYPES, st.data())
def test_pad_is_the_constant_past_a_constant_axis_and_else_the_nearest_value(shape, dtype, data):
    array, padded, axes = numbered(shape, dtype), grown(data, shape), axes_of(data, shape)
    result = pad(array, padded, axes, 0)
    assert (result.shape, result.dtype) == (padded, dtype)
    for index in np.ndindex(padded):
        nearest = tuple(min(at, size - 1) for at, size in zip(index, shape, strict=True))
        assert result[index] == (0 if any(index[axis] >= shape[axis] for axis in axes) else array[nearest])
    assert np.array_equal(array, numbered(shape, dtype))


@settings(max_examples=300)
@given(shapes(0), DTYPES, st.data())
def test_corner_copies_copy_the_corner_and_nothing_else(region, dtype, data):
    source, target = numbered(grown(data, region), dtype), np.zeros(grown(data, region), dtype)
    expected = target.copy()
    expected[corner(region)] = source[corner(region)]
    perform(corner_copies(region, target.shape, source.shape, source.itemsize), target, source)
    assert np.array_equal(target, expected)


@settings(max_examples=300)
@given(shapes(1), DTYPES, st.data())
def test_repeat_copies_finish_what_pad_does(shape, dtype, data):
    array, padded, axes = numbered(shape, dtype), grown(data, shape), axes_of(data, shape)
    block = np.zeros(padded, dtype)
    block[corner(shape)] = array
    perform(repeat_copies(shape, padded, array.itemsize, axes), block, block)
    assert np.array_equal(block, pad(array, padded, axes, 0))


def test_common_paddings_take_few_copies():
    assert len(list(corner_copies((5, 3, 48, 320), (8, 3, 48, 320), (5, 3, 48, 320), 4))) == 1
    assert len(list(corner_copies((5, 3, 48, 300), (8, 3, 48, 320), (5, 3, 48, 300), 4))) == 1
    assert len(list(corner_copies((5, 50, 384), (5, 50, 384), (8, 64, 384), 4))) == 1
    assert len(list(repeat_copies((1, 16), (1024, 16), 4, set()))) == 10
