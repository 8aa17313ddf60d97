"""The memory that graphs allocate for themselves goes back to the driver."""

import pytest

import headrace as hr
from tests.models import add_one, filled, floats, model, open_session


def test_it_is_freed_by_close_and_by_trim_but_not_with_each_program(device):
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
        for bucket in session.router.table.built:
            bucket.programs[0].close()
        assert device.driver.calls["destroy_graph"] and not device.driver.calls["free_graph_memory"]
    assert device.driver.calls["free_graph_memory"] == 1
    device.trim()
    assert device.driver.calls["free_graph_memory"] == 2


@pytest.mark.gpu
def test_a_closed_session_leaves_none_reserved():
    from cuda.bindings import runtime

    def reserved():
        attribute = runtime.cudaGraphMemAttributeType.cudaGraphMemAttrReservedMemCurrent
        return int(runtime.cudaDeviceGetGraphMemAttribute(0, attribute)[1])

    text = "(float[n, 32, 1536] x) => (float[n, 32, 1536] y) { a = MatMul(x, v)  b = Tanh(a)  y = MatMul(b, w) }"
    hr.Device("cuda").trim()
    before, feeds = reserved(), [{"x": floats(n, 32, 1536)} for n in (1, 2)]
    with hr.Session(model(text, v=floats(1536, 384), w=floats(384, 1536)), "cuda", buckets=None) as session:
        session.warmup(*feeds)
        list(session.map(feeds))
        if reserved() == before:
            pytest.skip("this cuBLAS allocates nothing in a graph")
    assert reserved() <= before
