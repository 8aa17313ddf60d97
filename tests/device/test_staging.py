"""The native module against its NumPy reference."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.device import numpy_staging
from headrace.device.staging import cpu_allowance
from headrace.shapes.layout import Layout
from headrace.shapes.padding import Fill

native = pytest.importorskip("headrace.device._staging", reason="installed without a C compiler")
both = pytest.mark.parametrize("module", [native, numpy_staging], ids=["native", "numpy"])

GUARD = 64
FLOAT = np.dtype(np.float32)
DTYPES = st.sampled_from([np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int64]).map(np.dtype)
NOISE = np.random.default_rng(0).integers(0, 256, 12 << 20, np.uint8)


def noise(shape, dtype):
    return np.ndarray(shape, dtype, NOISE)


def staged(size, write):
    """The guarded block after `write(address, send)`, and the ranges sent; each must be final when it is sent."""
    block, sent = np.full(size + 2 * GUARD, 0xAB, np.uint8), []
    inside = block[GUARD:]
    write(inside.ctypes.data, lambda offset, size: sent.append((offset, inside[offset : offset + size].tobytes())))
    assert all(inside[offset : offset + len(seen)].tobytes() == seen for offset, seen in sent)
    ranges = [(offset, offset + len(seen)) for offset, seen in sent]
    assert all(first[1] == second[0] for first, second in pairwise(ranges))
    return block, ranges


def check_gather(arrays, layout, fills, threads):
    table = layout.table(fills)
    block, ranges = staged(layout.size, lambda to, send: native.gather(to, arrays, table, threads, send))
    expected, whole = staged(layout.size, lambda to, send: numpy_staging.gather(to, arrays, table, 1, send))
    assert np.array_equal(block, expected)
    assert ([(ranges[0][0], ranges[-1][1])] if ranges else []) == whole
    return ranges


@st.composite
def inputs(draw, longest):
    """An array or None, its padded shape, its type and its fill."""
    shape = draw(st.lists(st.integers(0 if longest < 9 else 1, 5), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(longest // 4, longest)))
    shape, dtype = tuple(shape[draw(st.integers(0, 1)) :]), draw(DTYPES)
    padded = tuple(size and size + draw(st.sampled_from([0, 0, 1, 3])) for size in shape)
    axes = frozenset(axis for axis in range(len(shape)) if draw(st.booleans()))
    fill = Fill(axes, bytes(range(1, dtype.itemsize + 1)))
    return noise(shape, dtype) if draw(st.integers(0, 9)) < 9 else None, padded, dtype, fill


@pytest.mark.parametrize("longest", [5, 9001])
@settings(max_examples=150)
@given(data=st.data(), threads=st.integers(1, 4))
def test_gather_matches_numpy(longest, data, threads):
    arrays, shapes, dtypes, fills = zip(*data.draw(st.lists(inputs(longest), min_size=1, max_size=4)), strict=True)
    check_gather(list(arrays), Layout(shapes, dtypes), fills, threads)


def test_2000_tiny_inputs_travel_as_one():
    arrays = [noise((index % 7 + 1,), ["u1", "f2", "i8"][index % 3]) for index in range(2000)]
    layout = Layout([array.shape for array in arrays], [array.dtype for array in arrays])
    assert len(check_gather(arrays, layout, None, 4)) == 1


def test_a_16_byte_type_is_gathered_and_repeated():
    assert check_gather([noise((3, 2), "c16")], Layout([(5, 2)], [np.dtype("c16")]), None, 1) == [(0, 160)]


@both
@pytest.mark.parametrize("shape", [(5, 4), (4,), (0, 4)])
def test_an_array_that_does_not_fit_is_refused_unwritten(module, shape):
    block = np.zeros(4096, np.uint8)
    with pytest.raises(ValueError):
        module.gather(block.ctypes.data, [np.ones(shape, FLOAT)], Layout([(4, 4)], [FLOAT]).table(), 1, None)
    assert not block.any()


@pytest.mark.parametrize("threads", [1, 3, 99])
@pytest.mark.parametrize("size", [0, 1, (128 << 10) - 1, 128 << 10, (1 << 20) + 63, (9 << 20) + 1])
def test_copy_at_odd_sizes_and_addresses(size, threads):
    source = NOISE[3 : 3 + size]
    block, _ = staged(size + 1, lambda to, send: native.copy(to + 1, source.ctypes.data, size, threads, None))
    assert np.array_equal(block, np.pad(source, (GUARD + 1, GUARD), constant_values=0xAB))
    _, ranges = staged(size, lambda to, send: native.copy(to, source.ctypes.data, size, threads, send))
    assert sum(end - start for start, end in ranges) == size


def test_a_large_copy_is_sent_in_chunks():
    _, ranges = staged(NOISE.size, lambda to, send: native.copy(to, NOISE.ctypes.data, NOISE.size, 1, send))
    assert 8 <= len(ranges) <= 17


def copies_right(start=0, threads=3):
    source = NOISE[start : start + (2 << 20)]
    target = np.zeros_like(source)
    native.copy(target.ctypes.data, source.ctypes.data, source.size, threads, None)
    return np.array_equal(target, source)


def test_a_failed_send_is_raised_once_and_the_next_copy_works():
    target, calls = np.empty_like(NOISE), []
    with pytest.raises(ZeroDivisionError):
        native.copy(target.ctypes.data, NOISE.ctypes.data, NOISE.size, 3, lambda *sent: calls.append(sent) or 1 / 0)
    assert len(calls) == 1 and copies_right()


def test_callers_on_many_threads_do_not_mix():
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(copies_right, range(60)))


HELPERS = """
import os, time
from pathlib import Path
import numpy as np
from headrace.device._staging import copy

def threads():
    return set(Path("/proc/self/task").iterdir())

def helpers_of_a_copy():
    before, source, target = threads(), np.ones(1 << 20), np.zeros(1 << 20)
    copy(target.ctypes.data, source.ctypes.data, source.nbytes, 4, None)
    assert target.all()
    return threads() - before

helpers = helpers_of_a_copy()
assert len(helpers) == 3 and not helpers_of_a_copy()
while any("sleeping" not in (helper / "status").read_text() for helper in helpers):
    time.sleep(0.01)
if not os.fork():
    os._exit(len(helpers_of_a_copy()))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_helpers_start_once_sleep_when_idle_and_start_afresh_after_a_fork():
    result = subprocess.run([sys.executable, "-c", HELPERS], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


def test_inspect_gives_the_same_key_and_the_arrays_in_order():
    feed = {"b": np.ones((), "i8"), "c": np.ones((0, 2), "q"), "a": np.ones((2, 3), FLOAT)}
    arguments = feed, ("a", "b", "c"), (FLOAT, np.dtype("l"), np.dtype("l"))
    (key, arrays), (same_key, _) = native.inspect(*arguments), numpy_staging.inspect(*arguments)
    assert key == same_key and [id(array) for array in arrays] == [id(feed[name]) for name in "abc"]


@both
@pytest.mark.parametrize(
    "feed",
    [
        {},
        [("x", np.ones(4, FLOAT))],
        {"y": np.ones(4, FLOAT)},
        {"x": np.ones(4, FLOAT), "y": np.ones(4, FLOAT)},
        {"x": [1.0]},
        {"x": np.ones(4)},
        {"x": np.ones(4, ">f4")},
        {"x": np.ones(4, FLOAT)[::2]},
        {"x": np.ndarray(4, FLOAT, NOISE, 1)},
        {"x": np.ma.ones(4, FLOAT)},
    ],
)
def test_inspect_declines_what_cannot_be_copied_as_it_is(module, feed):
    assert module.inspect(feed, ("x",), (FLOAT,)) is None


@both
def test_inspect_declines_an_input_that_is_not_a_tensor(module):
    assert module.inspect({"x": np.ones(1)}, ("x",), (None,)) is None


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_allowance_is_the_lesser_of_affinity_and_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert cpu_allowance(tmp_path) == cores
