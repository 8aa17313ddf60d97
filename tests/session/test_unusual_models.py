"""Padding, merging and guards, where the model or the request is not of the usual kind."""

import ctypes
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import headrace as hr
from headrace.models.onnx.specialise import find_guards
from tests.models import assert_same, counted, floats, model, open_session, plain, repeat, x
from tests.watched import delay

ANY_RANK = model("(float[] x) => (float[] y) { y = Softmax<axis = -1>(x) }")
BROADCAST = model("(float[n, 4] x, float[m, 4] z) => (float[k, 4] y) { y = Add(x, z) }")


def pair(n, m, seed=0):
    return {"x": floats(n, 4, seed=seed), "z": floats(m, 4, seed=9)}


@pytest.mark.parametrize(
    ("source", "first", "feeds"),
    [
        pytest.param(ANY_RANK, x(2, 3), [x(3, seed=seed) for seed in range(4)], id="rank"),
        pytest.param(BROADCAST, pair(2, 1), [pair(1, 2, seed) for seed in range(3)], id="broadcast"),
    ],
)
def test_requests_unlike_the_studied_one_are_not_merged_wrongly(cpu, source, first, feeds):
    with open_session(source, cpu, buckets=None, merge={"longest_wait": 0.05}) as session:
        session.warmup(first)
        for _ in range(3):
            for feed, future in zip(feeds, [session.submit(feed) for feed in feeds], strict=True):
                assert_same(future.result(), plain(source)(feed))


@pytest.mark.parametrize("size", [1, 2])
def test_an_input_that_was_broadcast_in_the_study_is_not_left_out_of_a_split(cpu, size):
    with open_session(BROADCAST, cpu, buckets={"n": [size]}) as session:
        repeat(session, BROADCAST, [pair(3, 1), pair(3, 3)])


def test_an_input_of_unknown_rank_may_lose_an_axis(cpu):
    with open_session(ANY_RANK, cpu) as session:
        repeat(session, ANY_RANK, [x(2, 3), x(3, 3), x(4)])


def test_a_guard_on_the_device_is_read_in_the_order_of_the_callers_stream(cpu):
    text = "(float[8] x, int64[1] k) => (float[2] y) { end = Add(k, two)  y = Slice(x, k, end) }"
    values, stream, k = np.arange(8, dtype=np.float32), cpu.stream(), cpu.upload(np.array([1]))
    with open_session(model(text, two=np.array([2])), cpu) as session:
        session.warmup({"x": values, "k": np.array([1])})
        np.from_dlpack(k)  # as a library does, before its own kernel writes there
        delay(stream, 0.1)
        cpu.driver.enqueue(lambda: ctypes.memmove(k.address, np.array([4]).tobytes(), 8), stream.handle)
        assert session.run({"x": values, "k": k}, stream=stream)["y"].tolist() == [4, 5]


@pytest.mark.parametrize("to", ["host", "device"])
def test_a_padded_feature_map_is_not_cut_one_channel_at_a_time(cpu, to):
    text = "(float[1, 3, h, w] x) => (float[1, 512, h, w] y, float[1, 3, h, w] z) { y = Conv(x, k) z = Neg(x) }"
    source, feed = model(text, k=floats(512, 3, 1, 1)), x(1, 3, 10, 11)
    with open_session(source, cpu, buckets={"h": [16], "w": [16]}) as session:
        session.warmup(feed)
        for _ in range(3):
            with cpu.driver.counting() as calls:
                results = session.run(feed, to=to)
            assert_same({name: y if to == "host" else y.numpy() for name, y in results.items()}, plain(source)(feed))
        assert session.stats()["padded"] == 3
    assert calls["copy"] + calls["copy_rows"] <= 8


def test_a_model_that_returns_a_large_weight_is_padded(cpu):
    source = model("(float[n, 4] x) => (float[n, 300] y, float[4, 300] w) { y = MatMul(x, w) }", w=floats(4, 300))
    with open_session(source, cpu, buckets={"n": [8]}) as session:
        session.warmup(x(5, 4))
        assert_same(session.run(x(7, 4)), plain(source)(x(7, 4)))
        assert session.stats()["replays"] == 1


def test_guards_are_found_in_linear_memory():
    def peak(count):
        inputs = ", ".join(f"float[1] x{n}" for n in range(count))
        sums = " ".join(f"s{n} = Add(s{n - 1}, x{n})" for n in range(1, count))
        source = model(f"({inputs}) => (float[1] s{count - 1}) {{ s0 = Relu(x0) {sums} }}")
        graph = ir.from_proto(onnx.load_from_string(source))
        tracemalloc.start()
        try:
            find_guards(graph)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) < 8 * peak(200)


def test_a_bad_first_request_does_not_end_the_padding_of_one_axis_among_several(cpu):
    source = model("(float[n, 4] x, float[n, 4] z, float[m] u) => (float[n, 4] y, float[m] v) {y=Add(x, z) v=Relu(u)}")
    with open_session(source, cpu, buckets={"n": [8]}) as session:
        with pytest.raises(hr.InputError):
            session.run(pair(3, 2) | {"u": floats(2)})
        session.warmup()
        repeat(session, source, [pair(n, n) | {"u": floats(2)} for n in (3, 4, 5)])
        assert session.stats()["padded"]


def test_requests_that_are_too_small_for_a_pool_do_not_end_its_padding(cpu):
    text = "(float[1, 1, w] x) => (float[1, 1, v] y) { y = MaxPool<kernel_shape = [16], strides = [16]>(x) }"
    with open_session(source := model(text), cpu) as session:
        repeat(session, source, [x(1, 1, width) for width in (2, 3, 4, 6, 8, 12, 60)])
        assert counted(session, lambda: repeat(session, source, [x(1, 1, 50), x(1, 1, 55)], 1))["replays"] == 2


@pytest.mark.parametrize("to", ["host", "device"])
def test_a_prompt_is_padded_although_its_cache_is_empty(cpu, to):
    text = """(float[b, s, 4] x, float[b, p, 4] past) => (float[b, s, 4] y, float[b, t, 4] present) {
        present = Concat<axis = 1>(past, x)  keys = Transpose<perm = [0, 2, 1]>(present)
        scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, present) }"""
    source = model(text)

    def feed(rows, new, past):
        return x(rows, new, 4, seed=new) | {"past": floats(rows, past, 4)}

    def serve(*sizes):
        for each in sizes:
            results = session.run(feed(*each), to=to)
            assert_same({n: y if to == "host" else y.numpy() for n, y in results.items()}, plain(source)(feed(*each)))

    with open_session(source, cpu) as session:
        repeat(session, source, [feed(1, 1, 5), feed(2, 1, 6), feed(1, 30, 0), feed(2, 31, 0), feed(2, 1, 30)])
        counts = counted(session, lambda: serve((1, 25, 0), (1, 29, 0), (2, 27, 0), (2, 1, 26), (1, 1, 27)))
        assert (counts["replays"], counts["padded"]) == (5, 5), session.explain()
        serve((1, 0, 0), (0, 3, 0), (2, 0, 4), (3, 9, 0))
