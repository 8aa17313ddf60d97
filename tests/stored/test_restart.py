"""What a second session gets from the first."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest

import headrace as hr
from headrace.backends.ort.backend import OrtBackend
from headrace.buckets import prebuild, scheduler, studies
from headrace.buckets.builder import builder
from headrace.session import history
from headrace.stored import digests, identity
from tests.engines.migraphx.cases import DENSE
from tests.models import GEMM, assert_same, counted, floats, model, open_session, plain, repeat, x
from tests.state.sequences import ByHand, decoder
from tests.stored.cases import LOOKUP, MASKED, entries, external, masked, plan_for, rows

LENGTHS = {"buckets": {"t": [8, 16]}}


def first_route(session, source, feed):
    results = []
    counts = counted(session, lambda: results.append(session.run(feed)))
    assert_same(results[0], plain(source)(feed))
    return "replay" if counts["replays"] else "cold"


def test_a_restart_replays_its_first_request_with_no_clean_exit(start, monkeypatch):
    start(MASKED, masked(5), masked(11), **LENGTHS)
    monkeypatch.setattr(studies, "Experiment", None)
    session = start(MASKED, **LENGTHS)
    assert [first_route(session, MASKED, masked(length)) for length in (3, 13)] == ["replay"] * 2
    assert session.stats()["padded"] == session.stats()["builds"] == 2
    assert "Built ahead of any request: 2 shapes" in session.explain()


def test_a_warm_up_on_zeros_misleads_no_later_start(start):
    mean = model(
        "(float[n, t] x, float[n, t] mask) => (float[n, 1] y) { kept = Mul(x, mask)  y = ReduceMean(kept, last) }",
        last=np.array([1]),
    )
    start(mean, masked(5) | {"x": np.zeros((2, 5), np.float32)}, **LENGTHS)
    assert_same(start(mean, masked(5), **LENGTHS).run(masked(5)), plain(mean)(masked(5)))


@pytest.mark.parametrize("lossy", [False, True])
def test_a_bucket_built_ahead_is_sliced_only_if_its_outputs_fit(start, lossy):
    last_ten = model(
        "(float[n, t] x, float[n, t] mask) => (float[n, u] y) { kept = Mul(x, mask)  y = Slice(kept, a, b, t_axis) }",
        a=np.array([-10]),
        b=np.array([999]),
        t_axis=np.array([1]),
    )
    session = start(last_ten, plan=plan_for(last_ten, [{"x": (2, 13), "mask": (2, 13)}], lossy=lossy, **LENGTHS))
    session.warmup(masked(5))
    assert session.stats()["builds"] == 2
    assert_same(session.run(masked(13)), plain(last_ten)(masked(13)))


def test_traffic_alone_saves_its_shapes_and_no_value(start, folder):
    session, feed = start(GEMM, buckets=None), {"x": np.full((5, 4), 1234.5, np.float32)}
    session.run(rows(7))
    session.run(feed), session.run(feed), session.warmup()
    (entry,) = entries(folder)
    assert b"1234.5" not in entry.read_bytes() and feed["x"].tobytes()[:4] not in entry.read_bytes()
    assert entry.stat().st_size < 1000
    assert start(GEMM, buckets=None).stats()["builds"] == session.stats()["builds"] == 1


@pytest.mark.parametrize(
    "change",
    [{"pad": {"mask": 1}}, {"buckets": {"t": [8, 32]}}, {"lossy": True}, {"options": {"intra_op_num_threads": 2}}, {}],
    ids=["pad", "buckets", "lossy", "options", "library"],
)
def test_nothing_serves_other_keywords_or_libraries(start, monkeypatch, change):
    start(MASKED, masked(5), **LENGTHS)
    if not change:
        monkeypatch.setattr(identity, "_packages", lambda: {"onnxruntime": "9.9"})
    session = start(MASKED, **LENGTHS | change)
    assert session.stats()["builds"] == 0 and "awaits a request" in session.explain()


@pytest.mark.parametrize("remembered", [False, True])
def test_the_same_name_size_and_time_with_other_weights_is_another_model(
    start, tmp_path, folder, monkeypatch, remembered
):
    if remembered:
        monkeypatch.setattr(digests, "WORTH_REMEMBERING", 0)
        monkeypatch.setattr(digests, "SETTLED_NS", 0)
    path, weights = external(tmp_path / "model.onnx"), tmp_path / "weights"
    start(path, rows(2))
    assert start(path).stats()["builds"] == 1
    assert len(entries(folder, "digests")) == 2 * remembered
    before = weights.stat()
    weights.write_bytes((np.eye(4, dtype=np.float32) * 3).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    session = start(path)
    assert session.stats()["builds"] == 0
    assert_same(session.run(rows(2)), {"y": 3 * rows(2)["x"]})


def test_a_model_replaced_under_a_session_gets_none_of_its_buckets(start, tmp_path, folder):
    (path := tmp_path / "model.onnx").write_bytes(MASKED)
    session = start(path, **LENGTHS)
    path.write_bytes(MASKED.replace(b"Mul", b"Add"))
    session.warmup(masked(5))
    assert session.stats()["builds"] == 1 and not entries(folder, "shapes")
    assert_same(start(path, masked(5), **LENGTHS).run(masked(5)), plain(path.read_bytes())(masked(5)))


def test_hashing_is_off_the_callers_path_and_the_engines_own_call_touches_nothing(start, tmp_path, folder, monkeypatch):
    threads, hash_file = [], digests.hash_file
    monkeypatch.setattr(
        digests, "hash_file", lambda *a, **k: threads.append(threading.current_thread().name) or hash_file(*a, **k)
    )
    path = external(tmp_path / "model.onnx")
    with hr.Session(path, "cpu") as direct:
        direct.warmup(rows(2))
        assert [direct.run(rows(2))["y"].shape for _ in range(3)] == [(2, 4)] * 3
    assert not threads and not folder.exists()
    start(path, rows(2))
    session = start(path)
    assert set(threads) == {"headrace-builder"}
    session.router.scheduler.on_learning.append(lambda: threads.append("a save"))
    assert counted(session, lambda: [session.run(rows(2)) for _ in range(20)])["replays"] == 20
    assert "a save" not in threads


def test_integer_inputs_are_built_ahead(start):
    start(LOOKUP, feed := {"ids": np.array([[8, 2, 5]])})
    assert first_route(start(LOOKUP), LOOKUP, feed) == "replay"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_prompt_is_built_ahead_though_its_cache_is_empty(start, family):
    def feed(new, past):
        ids = {"input_ids": np.arange(new)[None], "position_ids": np.arange(past, past + new)[None]}
        cache = {name: floats(*each.shape[:2], past, each.shape[3]) for name, each in ByHand(source).state.items()}
        return ids | cache | {"attention_mask": np.ones((1, past + new), np.int64)}

    source = decoder(family)
    first = start(source, feed(1, 5), feed(1, 6), feed(15, 0))
    for length in (13, 14, 15):  # so that the prompts' bucket is the busiest
        first.run(feed(length, 0))
    first.close()
    session = start(source)
    assert [first_route(session, source, each) for each in (feed(14, 0), feed(1, 14))] == ["replay"] * 2


BLIND = model("(float[n, 4] x) => (float[n, 4] y) { less = Sub(x, k)  y = Relu(less) }", k=np.float32(50))
ONE_ROW = model("(int64[n] x) => (float[n, 4] y) { y = Gather(table, x) }", table=floats(1, 4))


@pytest.mark.parametrize(
    ("source", "feed", "why"),
    [(BLIND, {"x": 100 * floats(2, 4)}, "do not show"), (ONE_ROW, {"x": np.zeros(2, np.int64)}, "out of data bounds")],
    ids=["blind", "invalid"],
)
def test_a_shape_that_made_up_values_cannot_verify_is_built_by_its_first_request(start, source, feed, why):
    start(source, feed)
    session = start(source)
    assert session.stats()["builds"] == 0 and why in session.explain()
    assert [(b.failures, b.setbacks) for b in session.router.table.buckets.values()] == [(0, 0)]
    assert first_route(session, source, feed) == "cold"
    session.warmup()
    assert first_route(session, source, feed) == "replay"


@pytest.mark.parametrize("device", ["late"], indirect=True)
def test_a_graph_that_disagrees_on_other_integers_never_serves(start, device, monkeypatch):
    start(LOOKUP, {"ids": np.array([[8, 2, 5]])}, graphs="warmup")
    with open_session(LOOKUP, device, graphs="warmup") as session:
        engine = session.router.backend
        run = engine.run
        for call in ("rehearse", "run_on_cpu"):  # a graph may agree with either
            monkeypatch.setattr(engine, call, lambda feed, names: run({"ids": np.ones_like(feed["ids"])}, names))
        session.warmup()
        assert session.stats()["builds"] == 0 and "its graph gave another result" in session.explain()


@pytest.mark.parametrize("device", ["late"], indirect=True)
def test_integers_that_the_cpu_refuses_never_reach_a_lane(start, monkeypatch):
    shifted = model(
        "(int64[n] x) => (float[n, 4] y) { at = Sub(x, k)  y = Gather(table, at) }", k=np.int64(3), table=floats(2, 4)
    )
    start(shifted, {"x": np.array([3, 4])})
    monkeypatch.setattr(scheduler, "Build", None)
    assert "out of data bounds" in start(shifted).explain()


@pytest.mark.parametrize("graphs", [True, "warmup"])
def test_a_capture_waits_for_a_caller(start, device, graphs):
    start(GEMM, rows(2), graphs=graphs)
    with open_session(GEMM, device, graphs=graphs) as session:
        with builder._changed:
            assert builder._changed.wait_for(lambda: builder.offer or not session.stats()["building"], 30)
        assert (session.stats()["builds"], builder.offer) == (0, graphs is True)
        if graphs == "warmup":
            assert [first_route(session, GEMM, rows(2)) for _ in range(4)] == ["cold"] * 4
            assert not session.stats()["building"]
        session.warmup()
        assert first_route(session, GEMM, rows(2)) == "replay"


def test_shapes_that_fall_out_of_use_are_forgotten(start, monkeypatch):
    start(GEMM, rows(2), rows(3), buckets=None).close()
    later = history.time.time() + 15 * 24 * 3600
    monkeypatch.setattr(history.time, "time", lambda: later)
    with start(GEMM, buckets=None) as session:
        assert session.stats()["builds"] == 2
        session.run(rows(3))
    assert [key.shapes for key in start(GEMM, buckets=None).router.table.buckets] == [((3, 4),)]


@pytest.mark.parametrize("lossy", [False, True])
def test_the_drop_in_keeps_buckets_but_no_evidence(tmp_path, folder, lossy):
    keywords = {"graphs": True, "lossy": lossy, **LENGTHS}

    def client():
        return hr.InferenceSession(MASKED, headrace={"device": "cpu", **keywords}, cache_dir="own")

    client().warmup(masked(5))
    hr.install("cpu", cache_dir="own", **keywords)
    try:
        import onnxruntime

        (session := onnxruntime.InferenceSession(MASKED)).warmup()
    finally:
        hr.uninstall()
    assert session.stats()["builds"] == 1 and ("awaits a request" in session.explain()) == lossy
    assert len(entries(tmp_path / "own")) == 1 and not folder.exists()


def test_a_restart_compiles_nothing_and_programs_count_towards_the_cap(fake, folder, monkeypatch):
    def compiles():
        before = len(fake.deeds("compile"))
        with hr.Session(path, "cpu", graphs=True, options={"target": "ref"}) as session:
            session.warmup(rows(2))
            assert first_route(session, DENSE, rows(2)) == "replay"
        return len(fake.deeds("compile")) - before

    (path := folder.with_name("model.onnx")).write_bytes(DENSE)
    assert [compiles(), compiles(), len(entries(folder, "programs"))] == [1, 0, 1]
    monkeypatch.setenv("HEADRACE_CACHE_MIB", "0")
    assert compiles() and not entries(folder)


def test_where_builds_are_slow_the_largest_bucket_is_built_first(cpu, tmp_path, monkeypatch, caplog):
    (path := tmp_path / "model.onnx").write_bytes(GEMM)
    with open_session(path, cpu, cache_dir=tmp_path / "cache") as session:
        repeat(session, GEMM, [x(rows, 4) for rows in (5, 7, 31, 7, 7, 7, 7)])
    read = OrtBackend._read_traits
    monkeypatch.setattr(OrtBackend, "_read_traits", lambda *given: replace(read(*given), replans=True))
    monkeypatch.setattr(prebuild, "_AT_ONCE", 1)
    caplog.set_level("INFO", "headrace")
    with open_session(path, cpu, cache_dir=tmp_path / "cache") as session:
        session.warmup()
    assert caplog.messages[0].startswith("Built up to 'x' [32, 4]") and len(caplog.messages) > 1
