import json
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import headrace as hr
from headrace.backends import open_backend
from headrace.cli.floor import Floor
from headrace.device.pool import Pools
from headrace.tune.timing import take_turns
from tests.models import DEPTHWISE, EXACT, assert_same, floats, model, plain

BENCH = ("bench", "gemm.onnx", "--seconds", "0.05", "--device", "cpu")
JOIN = model(
    "(float[n, 4] a, int64[n] ids) => (float[n, 12] y, int64[n] z) "
    "{ rows = Gather(table, ids)  y = Concat<axis = 1>(a, rows, a)  z = Add(ids, ids) }",
    table=floats(300, 4),
)


@pytest.mark.parametrize("source", [JOIN, DEPTHWISE], ids=["join", "convolution"])
def test_three_contenders_are_checked_and_timed(headrace, device_name, source):
    Path("gemm.onnx").write_bytes(source)
    report = headrace.json(*BENCH, "--device", device_name, "--graphs", "--shape", "n=3")
    assert (report["device"], report["route"], report["no_floor"]) == (device_name, "replay", None)
    assert report["difference"] < 1e-2
    assert min(report[name]["calls"] for name in ("onnxruntime", "headrace", "floor")) >= 4


def test_the_floor_computes_each_input(device):
    feeds = [{"a": floats(2, 4, seed=seed), "ids": np.int64([seed, 7])} for seed in range(3)]
    reference = plain(JOIN)
    with (
        closing(Pools(device, 1 << 30, 1 << 30)) as pools,
        closing(open_backend("auto", JOIN, device, pools, EXACT, instances=True)) as engine,
        closing(Floor(device.stream(), feeds[0], reference(feeds[0]))) as floor,
    ):
        floor.capture(engine, feeds[0])
        for feed in feeds:
            assert_same(floor.run(feed), reference(feed))


@pytest.mark.parametrize(
    ("graph", "flag", "reason"),
    [
        ("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }", "--graphs", "depends on values"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "--graphs", "not a tensor of ordinary numbers"),
        ("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }", "--graphs", "Results were not compared"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", "--no-graphs", "--no-graphs was given"),
    ],
)
def test_no_floor_is_invented(headrace, device_name, graph, flag, reason):
    Path("gemm.onnx").write_bytes(model(graph))
    text = headrace.text(*BENCH, "--device", device_name, flag)
    assert reason in text
    assert "There is no floor" in text
    assert "Floor" not in text


def test_the_cpu_has_no_floor_and_inputs_can_come_from_a_file(headrace):
    np.save("x.npy", floats(7, 4))
    report = headrace.json(*BENCH, "--inputs", "x.npy")
    assert (report["route"], report["floor"], report["inputs"]["x"]["shape"]) == ("plain", None, [7, 4])
    assert "on the CPU" in report["no_floor"]


def test_disagreement_is_an_error_and_nothing_is_drawn(headrace, monkeypatch):
    run = hr.Session.run
    monkeypatch.setattr(hr.Session, "run", lambda self, feed: {"y": run(self, feed)["y"] * np.float32(1.05)})
    assert "disagree on output 'y', by 0.05" in headrace.refusal(*BENCH, "--plot", "p.png", code=1)
    assert headrace.json(*BENCH, "--tolerance", "0.1")["difference"] == pytest.approx(0.05, abs=0.01)


def test_names_stay_text_in_the_table_and_the_plot(headrace):
    matplotlib = pytest.importorskip("matplotlib")
    name = r"[bold]$\frac$.onnx"
    Path("gemm.onnx").rename(name)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        text = headrace.text("bench", name, "--seconds", "0.05", "--device", "cpu", "--plot", "p.svg")
    assert text.startswith(f"{name} on cpu")
    assert {f"{name} on cpu (CPU)", "ONNX Runtime", "Headrace"} <= set(ElementTree.parse("p.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seconds 0", "more than 0"),
        ("--seconds nan", "more than 0"),
        ("--seconds soon", "'--seconds'"),
        ("--tolerance -1", "from 0 to 1"),
        ("--plot p.doc", ".png or .svg or .pdf"),
    ],
)
def test_bad_flags(headrace, flags, cause):
    assert cause in headrace.refusal("bench", "gemm.onnx", *flags.split())


def test_a_plot_without_matplotlib_names_the_extra(headrace, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`plot` extra" in headrace.refusal(*BENCH, "--plot", "p.png", code=1)


def test_contenders_take_turns():
    calls = []
    take_turns({name: lambda _, name=name: calls.append(name) for name in "ab"}, [None], 0, lambda _: None)
    assert "".join(calls) == "abababab"


def test_trace_shows_ten_calls_of_each_contender_and_none_races(headrace, device_name):
    assert ".json" in headrace.refusal(*BENCH, "--trace", "trace.txt")
    with hr.check():
        headrace.text(*BENCH, "--device", device_name, "--graphs", "--trace", "trace.json")
    names = [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert [names.count(name) for name in ("ONNX Runtime", "Headrace", "Floor", "replay")] == [10, 10, 10, 20]
