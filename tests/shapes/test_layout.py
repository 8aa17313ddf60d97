from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.shapes.layout import ALIGNMENT, Layout, read_table, shape_key
from headrace.shapes.padding import Fill

SHAPES = st.lists(st.integers(0, 9), max_size=3).map(tuple)
TENSORS = st.lists(st.tuples(SHAPES, st.sampled_from(["?", "f2", "f4", "i8"]).map(np.dtype)), max_size=12)


def layout_of(tensors):
    return Layout([shape for shape, _ in tensors], [dtype for _, dtype in tensors])


@given(TENSORS)
def test_places_are_aligned_apart_tight_and_smallest_first(tensors):
    layout = layout_of(tensors)
    assert [place.nbytes for place in layout.places] == [np.empty(*tensor).nbytes for tensor in tensors]
    assert all(place.offset % ALIGNMENT == 0 for place in layout.places)
    assert layout.size == max((place.offset + place.nbytes for place in layout.places), default=0)
    assert sorted(layout.order) == list(range(len(tensors)))
    for first, second in pairwise(layout.places[index] for index in layout.order):
        assert first.nbytes <= second.nbytes
        assert 0 <= second.offset - (first.offset + first.nbytes) < ALIGNMENT


@given(TENSORS)
def test_a_table_reads_back(tensors):
    layout = layout_of(tensors)
    fills = [Fill(frozenset(range(0, len(shape), 2)), np.ones(1, dtype).tobytes()) for shape, dtype in tensors]
    assert list(read_table(layout.table(fills))) == [
        (i, layout.places[i].offset, fills[i].constant.ljust(8, b"\0"), fills[i].axes, tensors[i][0])
        for i in layout.order
    ]


def test_the_key_tells_apart_shapes_with_the_same_sizes():
    feeds = [[(1, 2), (3,)], [(1,), (2, 3)], [(1, 2, 3), ()], [(), (1, 2, 3)], [(1, 2, 3)]]
    assert len({shape_key(shapes) for shapes in feeds}) == len(feeds)
