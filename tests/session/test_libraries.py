"""Sessions between real PyTorch, CuPy and JAX work. Each control drops the order and must see stale values."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import headrace as hr
from tests.libraries import ONES, SIZE, late_ones, slow_jax_fill
from tests.models import lane_streams, model, open_session
from tests.watched import delay

pytestmark = pytest.mark.gpu

DOUBLE = model("(float[n] x) => (float[n] y) { y = Add(x, x) }")


@pytest.fixture(params=[True, False], ids=["graph", "eager"])
def session(request, gpu):
    """Warm, since an allocation can wait for the device. Of three lanes, one at least has a hardware queue apart."""
    with open_session(DOUBLE, gpu, graphs=request.param, lanes=3) as session:
        session.warmup({"x": ONES})
        spares = [session.run({"x": 0 * ONES}, to=to) for to in ("host", "device") * 6]
        list(session.map([{"x": 0 * ONES}] * 12))
        del spares
        yield session


def test_a_request_follows_a_slow_producer(session, library):
    source = late_ones(library)
    bare = {"data": (library.address(source), False), "shape": (SIZE,), "typestr": "<f4"}
    unordered = list(session.map([{"x": SimpleNamespace(__cuda_array_interface__=bare)}] * 3))
    assert not all((results["y"] == 2).all() for results in unordered)
    assert (session.run({"x": late_ones(library)})["y"] == 2).all()


@pytest.mark.parametrize("form", ["object", "protocol", "handle"])
def test_on_the_callers_stream_nothing_waits_on_the_host(gpu, session, library, form):
    handle = getattr(library.stream, "cuda_stream", None) or library.stream.ptr
    stream = {"object": library.stream, "protocol": SimpleNamespace(__cuda_stream__=lambda: (0, handle))}
    source, seen = late_ones(library), library.zeros(SIZE)
    with gpu.driver.counting() as calls:
        y = session.run({"x": source}, to="device", stream=stream.get(form, handle))["y"]
    assert not y.ready.done() and (calls["synchronize"], calls["upload"], calls["download"]) == (0, 0, 0)
    library.fill(source, 5)
    library.assign(seen, library.from_dlpack(y))
    assert (library.numpy(seen) == 2).all()


def test_a_producer_that_overwrites_its_input_after_submit_is_ordered_after_our_read(session, library):
    source = late_ones(library)
    for stream in lane_streams(session):
        delay(stream, 0.3)
    future = session.submit({"x": source}, stream=library.stream)
    library.fill(source, 5)
    assert (future.result()["y"] == 2).all()


def test_a_consumer_on_another_stream_follows_our_slow_one(gpu, session, library):
    seen = library.zeros(SIZE)

    def is_right(number, ordered):
        delay(stream := gpu.stream(), 0.3)
        y = session.run({"x": number * ONES}, to="device", stream=stream)["y"]
        y.ready = y.ready if ordered else None
        library.assign(seen, library.from_dlpack(y))
        right = (library.numpy(seen) == 2 * number).all()
        stream.synchronize()
        return right

    assert is_right(3, True) and not all(is_right(number, False) for number in (4, 5, 6))


def test_a_slow_jax_producer_and_a_jax_consumer(session, jax):
    slowly = slow_jax_fill(jax)
    for value in (1.0, 2.0, 3.0):
        y = session.run({"x": slowly(value)}, to="device")["y"]
        assert (np.asarray(jax.numpy.from_dlpack(y)) == 2 * value).all()


def test_an_ort_value_goes_in(session):
    assert (session.run({"x": ort.OrtValue.ortvalue_from_numpy(ONES, "cuda")})["y"] == 2).all()


def test_an_offset_tensor_is_read_and_a_strided_one_is_refused(session, library):
    grid = library.zeros((4, SIZE))
    library.fill(grid[2], 1)
    assert (session.run({"x": grid[2]})["y"] == 2).all()
    with pytest.raises(hr.InputError, match=r"'x'.*not contiguous"):
        session.run({"x": grid[:, 0]})
