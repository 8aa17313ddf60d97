"""Buckets, padding and graphs."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.ort.instance import OrtInstance
from tests.models import (
    DEPTHWISE,
    GEMM,
    add_one,
    assert_same,
    counted,
    floats,
    lane_streams,
    model,
    open_session,
    plain,
)
from tests.watched import open_device

AXIS_0, AXIS_1 = np.int64([0]), np.int64([1])
MIXERS = {
    "mean": model("(float[n, 4] x) => (float[n, 4] y) { m = ReduceMean(x, axes) y = Sub(x, m) }", axes=AXIS_0),
    "softmax": model("(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }"),
    "top-k": model("(float[n, 4] x) => (float[2, 4] y) { y, i = TopK<axis = 0>(x, k) }", k=np.int64([2])),
    "size": model(
        "(float[n, 4] x) => (float[n, 4] y) { s = Shape<end = 1>(x) f = Cast<to = 1>(s) y = Div(x, f) }",
    ),
    "recurrent": model(
        "(float[n, 4] x) => (float[1, 1, 2] y) { s = Unsqueeze(x, axes) all, y = RNN<hidden_size = 2>(s, w, r) }",
        axes=AXIS_1,
        w=floats(1, 2, 4),
        r=floats(1, 2, 2),
    ),
}
MASKED_MEAN = model(
    """(float[n, t] x, int64[n, t] attention_mask) => (float[n, 1] mean, float[n, t] y) {
        m = Cast<to = 1>(attention_mask)
        y = Mul(x, m)
        total = ReduceSum(y, axes)
        count = ReduceSum(m, axes)
        mean = Div(total, count)
    }""",
    axes=AXIS_1,
)


@pytest.mark.parametrize("order", [[1, 2, 4, 8, 32], [32, 8, 4, 2, 1], [4, 32, 1, 8, 2]], ids=str)
@pytest.mark.parametrize(("source", "row"), [(GEMM, [4]), (DEPTHWISE, [4, 8, 8])], ids=["gemm", "depthwise"])
def test_buckets_built_in_any_order_replay_rightly(device, source, row, order):
    session, expected = open_session(source, device), plain(source)
    for size in order:
        session.warmup({"x": floats(size, *row)})
    for seed, size in enumerate(order * 2, 1):
        feed = {"x": floats(size, *row, seed=seed)}
        assert_same(session.run(feed), expected(feed))
    assert session.stats()["replays"] == 10 and session.stats()["builds"] == 5


def test_a_repeated_shape_comes_to_replay_and_one_seen_once_is_not_built(device):
    session = open_session(GEMM, device, buckets=None)
    for size in range(2, 12):
        session.run({"x": floats(size, 4)})
    session.warmup()
    assert session.stats()["builds"] == 0
    for _ in range(3):
        session.run({"x": floats(1, 4)})
    session.warmup()
    assert counted(session, lambda: [session.run({"x": floats(1, 4)}) for _ in range(100)])["replays"] == 100
    text = session.explain()
    assert "replay" in text and text.count("has not repeated") == 4 and text.endswith("and 6 rarer shapes.")


@pytest.mark.parametrize("on_device", [False, True])
def test_padding_is_rewritten_after_a_batch_of_nan(device, on_device):
    session = open_session(MASKED_MEAN, device, buckets={"n": [4], "t": [8]})
    session.warmup({"x": floats(3, 5), "attention_mask": np.ones((3, 5), np.int64)})
    session.run({"x": np.full((4, 8), np.nan, np.float32), "attention_mask": np.ones((4, 8), np.int64)})
    feed = {"x": floats(2, 3), "attention_mask": np.int64([[1, 1, 0], [1, 1, 1]])}
    sent = {name: device.upload(value) for name, value in feed.items()} if on_device else feed
    assert_same(session.run(sent, to="device" if on_device else "host"), plain(MASKED_MEAN)(feed))
    assert session.stats()["replays"] == 2 and session.stats()["padded"] == 1


@pytest.mark.parametrize("buckets", ["auto", {"n": [8]}], ids=["auto", "named"])
@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_rows_is_padded_with_the_exact_result(device, name, buckets):
    session, feeds = open_session(MIXERS[name], device, buckets=buckets), [{"x": floats(n, 4)} for n in (3, 5, 7)]
    session.warmup(*feeds)
    for feed in feeds:
        assert_same(session.run(feed), plain(MIXERS[name])(feed))
    assert (session.stats()["replays"], session.stats()["padded"]) == (3, 2 if buckets == "auto" else 3)
    assert "masks keep the result exact" in session.explain()


def test_lossy_pads_all_the_same_and_shows_the_difference(device):
    session, x = open_session(MIXERS["mean"], device, buckets={"n": [8]}, lossy=True, pad={"x": 2}), floats(5, 4)
    session.warmup({"x": x})
    assert_same(session.run({"x": x}), {"y": x - (x.sum(0) + 3 * 2) / 8})
    assert "lossy" in session.explain() and "changed a result by 0.56" in session.explain()


def test_a_fixed_size_that_equals_the_batch_or_the_bucket_is_left_alone(device):
    source = model(
        "(float[n, 3] x, float[3, 4] w) => (float[n, 4] y, float[4, 3] t) { y = MatMul(x, w) t = Transpose(w) }"
    )
    session, feed = open_session(source, device, buckets={"n": [4]}), {"x": floats(3, 3), "w": floats(3, 4)}
    session.warmup(feed)
    assert_same(session.run(feed), plain(source)(feed))
    assert session.stats()["padded"] == 1


@pytest.mark.parametrize("to", ["host", "device"])
def test_sizes_around_each_edge_and_above_the_largest_bucket(device, to):
    session, expected = open_session(GEMM, device, buckets={"n": [2, 8]}), plain(GEMM)
    session.warmup({"x": floats(2, 4)}, {"x": floats(8, 4)})
    for size in (0, 1, 2, 3, 7, 8, 9, 16, 17, 100):
        feed = {"x": floats(size, 4, seed=size)}
        assert_same(session.run(feed, to=to), expected(feed))
    assert session.stats()["replays"] == (5 + 2 + 2 + 3 + 13 if to == "host" else 5)


def test_any_sequence_of_shapes_and_masks_gives_the_plain_result():
    session = open_session(MASKED_MEAN, open_device("seeded"), buckets={"n": "auto", "t": [4, 9]})
    expected = plain(MASKED_MEAN)

    @given(st.integers(0, 9), st.integers(1, 12), st.integers(0, 99), st.booleans())
    def check(rows, length, seed, builds):
        mask = np.random.default_rng(seed).integers(2, size=(rows, length))
        feed = {"x": floats(rows, length, seed=seed), "attention_mask": mask}
        if builds and rows:
            session.warmup(feed)
        assert_same(session.run(feed), expected(feed))

    check()
    assert session.stats()["padded"] > 0


@pytest.mark.parametrize(
    ("graph", "feeds", "reason"),
    [
        (
            "(float[4] x) => (int64[1, m] y) { y = NonZero(x) }",
            [{"x": np.float32(x)} for x in ([1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0])],
            "depends on values",
        ),
        (
            """(float[1, 2, 4] boxes, float[1, 1, 2] scores) => (int64[m, 3] y) <int64[1] most = {2}> {
                y = NonMaxSuppression(boxes, scores, most)
            }""",
            [{"boxes": np.float32([[[0, 0, 1, 1], [a, a, 3, 3]]]), "scores": np.float32([[[2, 1]]])} for a in (0, 2)],
            "depends on values",
        ),
        (
            """(float[20] x) => (float[20] y) <float zero = {0}> {
                total = ReduceSum<keepdims = 0>(x)
                c = Greater(total, zero)
                [branch] y = If<then_branch = a () => (float[20] p) { p = Neg(x) },
                       else_branch = b () => (float[20] q) { q = Exp(x) }>(c)
            }""",
            [{"x": np.full(20, value, np.float32)} for value in (1, -1)],
            "decides at run time",
        ),
        (
            """(int64 times, float[2] x) => (float[2] y) {
                y = Loop<body = b (int64 i, bool go, float[2] p) => (bool on, float[2] q) {
                    on = Identity(go)
                    q = Add(p, p)
                }>(times, "", x)
            }""",
            [{"times": np.array(times), "x": floats(2)} for times in (1, 3)],
            "decides at run time",
        ),
    ],
    ids=["NonZero", "NonMaxSuppression", "If", "Loop"],
)
def test_what_values_decide_is_never_frozen(device, graph, feeds, reason):
    session, expected = open_session(model(graph), device), plain(model(graph))
    session.warmup(feeds[0])
    for feed in feeds * 3:
        assert_same(session.run(feed), expected(feed))
    assert session.stats()["replays"] == 0 and reason in session.explain()


def test_noise_is_not_frozen(device):
    session = open_session(model("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"), device)
    session.warmup({"x": floats(8)})
    assert len({session.run({"x": floats(8)})["y"].tobytes() for _ in range(10)}) == 10
    assert "draws random numbers" in session.explain()


@pytest.mark.gpu
def test_an_operator_that_runs_only_on_the_cpu_is_not_captured():
    source = model("(float[2, 2] x) => (float y) { a = Neg(x) d = Det(a) y = Neg(d) }")
    session = open_session(source, open_device("cuda"))
    session.warmup({"x": floats(2, 2)})
    for seed in range(5):
        assert_same(session.run(feed := {"x": floats(2, 2, seed=seed)}), plain(source)(feed))
    assert session.stats()["replays"] == 0 and "on the CPU" in session.explain()


def test_requests_are_answered_during_a_slow_build(device, monkeypatch):
    session, warm, cold = open_session(add_one(), device, buckets=None), floats(1, 4), floats(2, 4)
    session.warmup({"x": warm})
    engine, started, release = session.router.backend, threading.Event(), threading.Event()
    make = engine.instance
    monkeypatch.setattr(engine, "instance", lambda *given: (started.set(), release.wait(), make(*given))[-1])
    try:
        for _ in range(3):
            session.run({"x": cold})
        assert started.wait(30)
        for x in (warm, cold) * 10:
            assert_same(session.run({"x": x}), {"y": x + 1}, 0)
        assert session.stats()["replays"] == 10 and session.stats()["building"] == 1
    finally:
        release.set()


def test_graphs_warmup_captures_nowhere_else(device):
    session = open_session(GEMM, device, graphs="warmup", buckets=None)
    session.warmup({"x": floats(1, 4)})
    for size in (1, 2) * 20:
        session.run({"x": floats(size, 4)})
    session.warmup()
    assert device.driver.calls["capture"] == 1 and session.stats()["replays"] == 20


def test_the_least_used_buckets_give_way_within_the_memory_limit(monkeypatch):
    monkeypatch.setattr(OrtInstance, "graph_bytes", lambda _: 1 << 20)
    device = open_device("late")
    session = open_session(add_one(), device, buckets=None, memory_limit="16MiB")
    for index, rows in enumerate(range(60_000, 60_008)):
        x = floats(rows, 4)
        for _ in range(10 * 2 ** max(0, index - 2)):
            assert np.array_equal(session.run({"x": x})["y"], x + 1)
            session.warmup()
        stats = session.stats()
        assert stats["device_bytes"] + stats["pinned_bytes"] <= 16 << 20
    assert stats["builds"] > stats["buckets"] > 0 and "evicted" in session.explain()
    assert counted(session, lambda: session.run({"x": x}))["replays"] == 1
    session.close()
    assert not device.driver.blocks


def test_buckets_share_their_lane_and_its_arena(device):
    with open_session(add_one(), device, buckets=None) as session:
        session.warmup({"x": floats(60_000, 4)})
        streams, blocks = lane_streams(session, built=True), dict(device.driver.on_device)
        feeds = [{"x": floats(rows, 4)} for rows in range(50_000, 50_010)]
        session.warmup(*feeds)
        assert session.stats()["buckets"] == 11 and lane_streams(session, built=True) == streams
        assert device.driver.on_device == blocks
        for feed, results in zip(feeds, session.map(feeds), strict=True):
            assert_same(results, {"y": feed["x"] + 1})


def test_ten_thousand_shapes_are_planned_once_each_and_many_more_do_not_pile_up(cpu):
    with open_session(add_one(), cpu, graphs="warmup", buckets=None) as session:
        router = session.router

        def plans(count):
            return [router.plan_for([np.broadcast_to(np.float32(0), (rows, 4))]) for rows in range(1, count + 1)]

        plans(2)  # The first sign that an axis varies drops all plans.
        assert plans(10_000) == plans(10_000)
        plans(50_000)
        assert len(router.table.plans) < 20_000 and len(router.table.buckets) < 40_000
