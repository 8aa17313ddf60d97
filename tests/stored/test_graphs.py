"""Specialised graphs in the cache and in bundles."""

import base64
import shutil
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.models.onnx import rewriter, saved
from headrace.stored.cache import Cache, open_cache
from tests.engines.migraphx.cases import WIDE, columns
from tests.models import assert_same, floats, model, plain
from tests.stored.cases import entries

GRAPH = """(float[n, t] x) => (float[n, 200] y) {
    by = Mul(small, small)  scaled = Mul(x, by)  shifted = Add(scaled, bias)
    mean = ReduceMean(shifted, last)  y = MatMul(mean, large) }"""
WEIGHTS = {"small": floats(1), "bias": floats(1, seed=1), "large": floats(1, 200), "last": np.array([1])}
SIZES = {"buckets": {"t": [16]}}
REF = {"options": {"target": "ref"}}
COMPILE = ("compile", "model.onnx", "-o", "out.headrace", "--device", "cpu", "--seconds", "0", "--bucket", "t=16")


def write(graph=GRAPH, **weights):
    Path("model.onnx").write_bytes(model(graph, **WEIGHTS | weights))


def rewrite_entry(change):
    """With a checksum to match."""
    cache = open_cache()
    (name,) = cache.names("programs")
    body = cache.get("programs", name)
    change(proto := onnx.load_from_string(base64.b64decode(body["graph"])))
    cache.put("programs", name, body | {"graph": base64.b64encode(proto.SerializeToString()).decode()})


def unmask(proto):
    (node,) = (node for node in proto.graph.node if node.op_type == "Where")
    node.input[2] = node.input[1]


@pytest.fixture
def calls(monkeypatch):
    made, specialise = [], rewriter.specialise
    monkeypatch.setattr(rewriter, "specialise", lambda *arguments: made.append(1) or specialise(*arguments))
    write()
    return made


@pytest.fixture
def specialises(start, calls):
    """How often a new session has to, before it replays a padded request with the right answer."""

    def specialises(source="model.onnx", feed=None, **keywords):
        calls.clear()
        feed = feed or columns(2, 11)
        with start(source, feed, **SIZES | keywords) as session:
            assert_same(session.run(feed), plain(Path("model.onnx").read_bytes())(feed))
            assert session.stats()["replays"] == session.stats()["padded"] == 1, session.explain()
        return len(calls)

    return specialises


def test_a_restart_specialises_nothing(specialises, folder, headrace):
    assert [specialises(), specialises(), specialises(feed=columns(2, 3))] == [1, 0, 0]
    assert "specialised for one bucket" in headrace.text("cache")
    headrace.text("cache", "clear")
    assert not entries(folder) and specialises() == 1


@pytest.mark.parametrize("as_constant", [False, True])
def test_an_entry_refers_to_the_weights_and_so_serves_other_large_ones(calls, as_constant):
    """On MIGraphX the passes see the graph as it was exported, which may hold its weights in nodes."""
    for seed in range(2):
        weights = WEIGHTS | {"large": floats(1, 200, seed=seed)}
        proto = onnx.load_from_string(model(GRAPH, **weights))
        if as_constant:
            (large,) = (tensor for tensor in proto.graph.initializer if tensor.name == "large")
            proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["large"], value=large))
            proto.graph.initializer.remove(large)
        (kept := rewriter.Rewriter(partial(ir.from_proto, proto))).keep_in([cache := open_cache()])
        specialised, _ = kept.rewrite({"x": (2, 16)}, [("x", 1)], {}, {"x": (2, 11)})
        held = [tensor.numpy().tobytes() for tensor, _ in saved.tensors_in(specialised.model)]
        content = base64.b64decode(cache.get("programs", *cache.names("programs"))["graph"])
        for name in ("bias", "large"):
            assert weights[name].tobytes() in held and weights[name].tobytes() not in content
    assert len(calls) == 1


@pytest.mark.parametrize("change", ["a small weight", "an operator", "sizes", "axes", "optimisation", "passes"])
def test_an_entry_serves_only_what_it_was_made_from(specialises, monkeypatch, folder, change):
    specialises()
    shutil.rmtree(folder / "shapes")
    keywords = {
        "sizes": {"buckets": {"t": [12]}},
        "axes": {"buckets": {"n": [2], "t": [16]}},
        "optimisation": {"options": {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL}},
    }.get(change, {})
    if change == "a small weight":
        write(small=floats(1, seed=7))
    elif change == "an operator":
        write(GRAPH.replace("ReduceMean", "ReduceMax"))
    elif change == "passes":
        monkeypatch.setattr(saved, "PASSES", "later")
    assert specialises(**keywords) == 1 and len(entries(folder, "programs")) == 2


def test_each_value_of_a_guard_has_its_own(specialises):
    write("""(float[n, t] x, bool flag) => (float[n, 1] y) { y = If(flag) <
        then_branch = a () => (float[n, 1] p) { p = ReduceMean(x, last) },
        else_branch = b () => (float[n, 1] q) { q = ReduceMax(x, last) }> }""")
    feeds = [columns(2, 11) | {"flag": np.array(flag)} for flag in (True, False)]
    assert [specialises(feed=feed) for feed in feeds * 2] == [1, 1, 0, 0]


def test_one_that_was_made_for_another_branch_is_made_again(specialises, folder):
    write(
        """(float[n, t] x) => (float[n, 1] y) { size = Shape<start = 1>(x)  is_long = Greater(size, eight)
        y = If(is_long) <then_branch = a () => (float[n, 1] p) { p = ReduceMean(x, last) },
                         else_branch = b () => (float[n, 1] q) { q = ReduceMax(x, last) }> }""",
        eight=np.array([8]),
    )
    counts = []
    for width in (11, 5, 6):
        counts.append(specialises(feed=columns(2, width)))
        shutil.rmtree(folder / "shapes")
    assert counts == [1, 1, 0]


def name_a_file(proto):
    """With the right values in it, so that only the rule keeps it from serving."""
    tensor = next(tensor for tensor in proto.graph.initializer if tensor.raw_data)
    Path("values").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "values")
    tensor.ClearField("raw_data")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-99]),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"masks": 1', b'"masks": 0')),
        lambda path: open_cache().put("programs", path.stem, ["foreign"]),
        lambda path: open_cache().put("programs", path.stem, {"graph": "AAAA", "sizes": {}}),
        lambda _: rewrite_entry(name_a_file),
        lambda _: rewrite_entry(lambda proto: setattr(proto.graph.node[-1], "op_type", "Unknown")),
    ],
    ids=["cut", "flipped", "foreign", "no graph", "names a file", "cannot be captured"],
)
def test_a_damaged_entry_is_never_loaded_and_is_replaced(specialises, folder, monkeypatch, damage):
    specialises()
    damage(*entries(folder, "programs"))
    monkeypatch.setattr(rewriter.Rewriter, "discard", lambda *_: False)
    assert [specialises(), specialises()] == [1, 0]


@pytest.mark.parametrize("is_built_ahead", [False, True])
@pytest.mark.parametrize(
    "change", [unmask, lambda proto: setattr(proto.graph.node[-1], "op_type", "Relu")], ids=["wrong", "invalid"]
)
def test_one_that_fails_its_check_is_replaced_at_once(specialises, folder, change, is_built_ahead):
    specialises()
    rewrite_entry(change)
    if not is_built_ahead:
        shutil.rmtree(folder / "shapes")
    assert [specialises(), specialises()] == [1, 0]


def test_a_wrong_one_in_a_read_only_cache_costs_only_the_work(specialises, monkeypatch):
    specialises()
    rewrite_entry(unmask)
    monkeypatch.setattr(Cache, "put", lambda *_: None)
    assert [specialises(), specialises()] == [1, 1]


def test_nothing_is_kept_of_bytes_or_without_a_cache_or_above_its_cap(specialises, folder, monkeypatch):
    assert [specialises(cache_dir=False) for _ in range(2)] == [1, 1] and not folder.exists()
    assert [specialises(Path("model.onnx").read_bytes()) for _ in range(2)] == [1, 1]
    assert entries(folder) == entries(folder, "shapes")
    monkeypatch.setenv("HEADRACE_CACHE_MIB", "0")
    assert specialises() == 1 and not entries(folder)


def test_the_drop_in_keeps_them(calls):
    for _ in range(2):
        session = hr.InferenceSession("model.onnx", headrace={"device": "cpu", "graphs": True, **SIZES})
        session.warmup(feed := columns(2, 11))
        assert_same({"y": session.run(None, feed)[0]}, plain("model.onnx")(feed))
        assert session.stats()["replays"] == len(calls) == 1


@pytest.mark.parametrize("device", ["late"], indirect=True)
def test_a_bundle_has_them_and_the_cache_takes_any_others(specialises, headrace, folder, caplog):
    headrace.text(*COMPILE, "--shape", "n=2", "--shape", "t=11")
    with ZipFile("out.headrace") as archive:
        assert sum(name.startswith("programs/") for name in archive.namelist()) == 1 and not folder.exists()
    assert [specialises("out.headrace", cache_dir=False), specialises("out.headrace")] == [0, 0]
    assert [specialises("out.headrace", columns(3, 11)) for _ in range(2)] == [1, 0]
    assert len(entries(folder, "programs")) == 1 and not caplog.text


@pytest.mark.parametrize("source", ["model.onnx", "out.headrace"])
def test_a_loaded_graph_finds_the_program_that_migraphx_compiled_from_the_new_one(fake, headrace, calls, source):
    Path("model.onnx").write_bytes(WIDE)
    if source == "out.headrace":
        headrace.text(*COMPILE, "--option", "target=ref", "--shape", "n=2", "--shape", "t=11")
    for _ in range(2):
        with hr.Session(source, "cpu", **SIZES, **REF) as session:
            session.warmup(columns(2, 11))
            assert_same(session.run(columns(2, 7)), plain(WIDE)(columns(2, 7)))
            assert session.stats()["replays"] == len(calls) == len(fake.deeds("compile")) == 1
