"""Buckets whose model is rewritten: masks, guards, the ladder, and what happens when a pass fails."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.backends.ort.backend import OrtBackend
from headrace.buckets import scheduler
from headrace.buckets.bucket import Compiled
from headrace.buckets.guards import MOST_VALUES
from headrace.models.onnx import rewriter
from tests.models import assert_same, counted, floats, model, open_session, plain, repeat
from tests.watched import open_device

LINE = model(
    """(float[1, 2, w] x) => (float[1, 3, u] y) {
        c = Conv<pads = [1, 1], strides = [2]>(x, k)  y = Softmax<axis = 2>(c)
    }""",
    k=floats(3, 2, 3),
)
BRANCH = """[branch] y = If<then_branch = a () => (float[n] p) { p = Neg(x) }, else_branch = b () => (float[n] q) { q = Exp(x) }>(c)"""  # noqa: E501


def line(width):
    return {"x": floats(1, 2, width, seed=width)}


def serve(session, source, feeds):
    """Checks each result, lets any build end, and returns what the requests added to the counts."""
    expected = plain(source)

    def run():
        for feed in feeds:
            assert_same(session.run(feed), expected(feed))
            session.warmup()

    return counted(session, run)


def built(session):
    return [(bucket.key.shapes[0][-1], bool(bucket.key.masked)) for bucket in session.router.table.built]


def test_one_shape_pays_for_no_masks(device):
    with open_session(LINE, device) as session:
        assert serve(session, LINE, [line(21)] * 10)["replays"] == 8
        assert built(session) == [(21, False)] and not session.router.table.studied


def test_widths_that_never_repeat_come_to_replay(device):
    with open_session(LINE, device) as session:
        serve(session, LINE, map(line, range(120, 110, -1)))
        counts = serve(session, LINE, map(line, range(110, 97, -1)))
        assert (counts["replays"], counts["padded"], counts["builds"]) == (13, 13, 0)
        assert built(session) == [(128, True)] and "'w' is padded" in session.explain()


def test_a_larger_bucket_serves_every_size_below_it_and_downloads_no_padding(device):
    with open_session(LINE, device, buckets={"w": [4, 64]}, graphs="warmup") as session:
        session.warmup(line(60))
        with device.driver.counting() as calls:
            counts = serve(session, LINE, map(line, range(1, 65)))
        assert (counts["replays"], counts["uploads"], counts["host_waits"]) == (64, 64, 64)
        assert calls["download_bytes"] == sum(3 * 4 * -(-width // 2) for width in range(1, 65))


def test_where_builds_are_slow_the_first_holds_all_requests_so_far(monkeypatch):
    read = OrtBackend._read_traits
    monkeypatch.setattr(OrtBackend, "_read_traits", lambda *given: dataclasses.replace(read(*given), replans=True))
    with open_session(LINE, open_device("late")) as session:
        serve(session, LINE, map(line, [120, 20, 40, 60, 30]))
        assert built(session) == [(128, True)]


def test_a_build_is_dropped_if_a_larger_bucket_came_while_it_waited():
    with open_session(LINE, open_device("late")) as session:
        serve(session, LINE, map(line, [3, 5]))
        go = threading.Event()
        session.router.scheduler.add_job(go.wait(60) and None for _ in range(1))
        for width in (120, 121, 20, 21):
            session.run(line(width))
        go.set()
        session.warmup()
        assert built(session) == [(128, True)]
        assert serve(session, LINE, [line(22)])["replays"] == 1


@pytest.mark.parametrize(("uses", "is_built"), [(10, True), (10_000, False)])
def test_a_seldom_cold_bucket_is_built_once_it_has_lost_enough_if_it_is_worth_its_memory(monkeypatch, uses, is_built):
    monkeypatch.setattr(Compiled, "seconds", 1e-3)
    with open_session(LINE, open_device("late")) as session:
        session.warmup(line(3), line(5))
        table, builds, values = session.router.table, session.router.scheduler, [line(100)["x"]]
        builds._build_seconds = 1
        monkeypatch.setattr(builds, "_device", SimpleNamespace(driver=SimpleNamespace(is_host=False)))
        monkeypatch.setattr(builds, "promote", lambda bucket, *_, **__: promoted.append(bucket))
        plan, promoted = session.router.plan_for(values), []
        for turn in range(100):
            assert turn > 12 or not promoted
            table.built[0].demand.uses, plan.wanted.demand.uses = uses, 2
            builds.consider(plan, plan.wanted, values, 0.02)
            table.age()
        assert bool(promoted) == is_built


def test_the_ladder_gets_finer_only_where_that_pays(monkeypatch):
    """Each replay is made to cost a microsecond a byte."""
    monkeypatch.setattr(Compiled, "seconds", property(lambda compiled: compiled.packing.size * 1e-6))
    monkeypatch.setattr(scheduler, "_PRICE", 0)
    with open_session(LINE, open_device("late")) as session:
        session.warmup(line(700), line(701))
        serve(session, LINE, map(line, [30, 760]))
        assert built(session) == [(768, True)]
        serve(session, LINE, [line(width) for width in range(513, 560)])
        assert built(session) == [(576, True), (768, True)]


def test_a_size_that_the_model_rejects_is_rejected_although_its_bucket_would_take_it(device):
    source = model("(float[n] x) => (float[m, 4] y) { y = Reshape(x, shape) }", shape=np.int64([-1, 4]))
    with open_session(source, device, buckets={"n": [16]}) as session:
        session.warmup({"x": floats(12)})
        with pytest.raises(hr.EngineError):
            session.run({"x": floats(10)})
        assert serve(session, source, [{"x": floats(size)} for size in (4, 8, 16)])["replays"] == 3


def test_sizes_of_zero_and_one_and_a_branch_on_the_length(device):
    source = model(f"(float[n] x) => (float[n] y) {{ s = Size(x)  c = Greater(s, five)  {BRANCH} }}", five=np.int64(5))
    with open_session(source, device, buckets={"n": [8]}) as session:
        session.warmup({"x": floats(7)})
        counts = serve(session, source, [{"x": floats(size)} for size in range(9)])
        assert (counts["replays"], counts["cold_runs"]) == (3, 6)


@pytest.mark.parametrize("on_device", [False, True])
def test_each_value_of_a_guard_has_its_own_graph(device, on_device):
    source = model(f"(float[n] x, bool c) => (float[n] y) {{ {BRANCH} }}")
    feeds, expected = [{"x": floats(4), "c": np.array(c)} for c in (True, False)], plain(source)
    with open_session(source, device) as session:
        session.warmup(*feeds)
        for feed in feeds * 2:
            sent = {name: device.upload(value) for name, value in feed.items()} if on_device else feed
            assert_same(session.run(sent), expected(feed))
        assert session.stats()["replays"] == 4 and "where 'c' is False" in session.explain()


def test_a_guard_that_keeps_changing_stops_being_one():
    source = model("(float[64] x, int64[1] k) => (float[m] y) { y, at = TopK(x, k) }")
    feeds = [{"x": floats(64), "k": np.int64([k])} for k in range(1, 65)]
    with open_session(source, open_device("late")) as session:
        assert serve(session, source, feeds[:1] * 4)["replays"] == 2
        serve(session, source, feeds[: 2 * MOST_VALUES])
        counts = serve(session, source, feeds * 2)
        assert (counts["builds"], counts["eager_runs"]) == (0, 128)
        assert "'k' took over 16 values" in session.explain() and "depends on values" in session.explain()


def test_an_operator_with_no_rule_leaves_its_axis_exact_and_is_named(device, caplog):
    source = model("(float[n, t, 1] x) => (float[n, t, 2] y) { y = DFT<axis = 1>(x) }")
    feeds = [{"x": floats(n, t, 1)} for n, t in [(5, 5), (7, 7)]]
    with open_session(source, device, buckets={"t": [8]}) as session:
        session.warmup(*feeds)
        assert serve(session, source, feeds)["padded"] == 0
        assert "'t' is not padded: DFT" in session.explain() and caplog.text.count("is not padded") == 1


@pytest.mark.parametrize("broken", ["study", "specialise", "find_guards"])
def test_a_pass_that_fails_costs_only_speed(monkeypatch, broken):
    monkeypatch.setattr(rewriter, broken, lambda *_: 1 / 0)
    with open_session(LINE, open_device("late")) as session:
        feeds = [line(width) for width in (5, 9, 17, 33)]
        session.warmup(*feeds)
        assert serve(session, LINE, feeds)["replays"] == 4
        assert broken == "find_guards" or "a pass failed with ZeroDivisionError" in session.explain()


@pytest.mark.parametrize("width", [21, 32], ids=["below the bucket", "filling it"])
def test_a_rewriting_with_a_missing_mask_never_serves(monkeypatch, width):
    specialise = rewriter.specialise

    def unmasked(*given):
        rewritten = specialise(*given)
        for node in [node for node in rewritten.model.graph if node.op_type == "Where"]:
            node.replace_input_with(2, node.inputs[1])
        return rewritten

    monkeypatch.setattr(rewriter, "specialise", unmasked)
    with open_session(LINE, open_device("late"), buckets={"w": [32]}) as session:
        session.warmup(line(width))
        assert serve(session, LINE, map(line, (19, 25)))["padded"] == 0
        assert "its rewriting gave another result for 'y'" in session.explain()


def test_a_branch_that_only_sees_an_empty_input_is_padded(cpu):
    """As the first step of a merged decoder does, whose cache is empty."""
    source = model(
        """(float[n] x, float[past] cache, bool[1] cached) => (float[] y) {
            [branch] y = If<then_branch = a () => (float[] p) { p = Concat<axis = 0>(cache, x) },
                            else_branch = b () => (float[] q) { q = Softmax(x) }>(cached)
        }"""
    )
    feeds = [{"x": floats(size), "cache": floats(0), "cached": np.array([False])} for size in range(25, 33)]
    with open_session(source, cpu) as session:
        repeat(session, source, feeds[:-1], times=1)
        assert serve(session, source, feeds[-1:])["replays"] == 1
