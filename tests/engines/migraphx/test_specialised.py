"""Masks and guards, against ONNX Runtime on the model as it is."""

import numpy as np
import onnx
import pytest

from headrace.backends.migraphx.model import Model
from tests.engines.migraphx.cases import DENSE, WIDE, WIDE_GRAPH, columns, rows
from tests.models import assert_same, floats, model, plain

BRANCHING = model(
    """(float[n, 4] x, int64 rate) => (float[n, 4] y) {
        is_high = Equal(rate, high)
        y = If(is_high) <then_branch = a () => (float[n, 4] p) { p = Relu(x) },
                         else_branch = b () => (float[n, 4] q) { q = Mul(x, x) }> }""",
    high=np.array(16000),
)


@pytest.mark.parametrize("version", [2015000, 2016000])
def test_one_masked_program_serves_every_size(start, install, device, version):
    fake = install(version)
    session = start(WIDE, buckets={"n": [4], "t": [16]}, lanes=2)
    session.warmup(columns(3, 11))
    feeds = [columns(count, width) for count in range(1, 5) for width in range(16, 0, -1)]
    for feed in feeds:
        assert_same(session.run(feed), plain(WIDE)(feed))
    route = "replays" if version >= 2016000 or device.driver.is_host else "eager_runs"
    assert [session.stats()[key] for key in (route, "buckets")] == [len(feeds), 1], session.explain()
    assert fake.counts("compile") == [1] and "masks keep the result exact" in session.explain()


def test_a_guards_if_is_resolved(start, fake):
    """The test library cannot parse an If, so any program at all shows that it is gone."""
    session = start(BRANCHING)
    feeds = [rows(2, seed) | {"rate": np.array(rate)} for seed, rate in enumerate((16000, 8000, 8000, 16000))]
    session.warmup(*feeds[:2])
    for feed in feeds:
        assert_same(session.run(feed), plain(BRANCHING)(feed))
    assert session.stats()["replays"] == 4 and fake.counts("compile") == [2]


def test_a_padded_bucket_that_needs_no_mask_shares_the_originals_program(start, fake, tmp_path):
    start(DENSE, {"mxr_dir": tmp_path}, buckets=None).warmup(rows(4))
    session = start(DENSE, {"mxr_dir": tmp_path}, buckets={"n": [4]})
    session.warmup(rows(3))
    assert_same(session.run(rows(3)), plain(DENSE)(rows(3)))
    assert session.stats()["padded"] == session.stats()["replays"] == 1 and fake.counts("compile") == [1]


def test_the_passes_read_external_weights_from_beside_the_model(start, tmp_path, monkeypatch):
    """The working directory has other weights under the same name."""
    graph = WIDE_GRAPH.replace("shifted = Add(x, k)", "twice = Add(k, k)  shifted = Add(x, twice)")
    for name in ("own", "other"):
        (tmp_path / name).mkdir()
        proto = onnx.load_from_string(model(graph, k=floats(1, seed=len(name))))
        onnx.save(proto, tmp_path / name / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    monkeypatch.chdir(tmp_path / "other")
    session = start(path := str(tmp_path / "own/m.onnx"), buckets={"t": [16]})
    session.warmup(columns(2, 11))
    assert_same(session.run(columns(2, 5)), plain(path)(columns(2, 5)))
    assert session.stats()["padded"] == session.stats()["replays"] == 1, session.explain()


def test_an_operator_that_only_the_masks_need_costs_only_the_padding(start, monkeypatch):
    session = start(WIDE, buckets={"t": [16]})
    monkeypatch.setattr(Model, "lack", lambda _: "it lacks the operator 'Where'")
    session.warmup(columns(2, 11))
    assert_same(session.run(columns(2, 11)), plain(WIDE)(columns(2, 11)))
    assert [session.stats()[key] for key in ("replays", "padded")] == [1, 0] and "'Where'" in session.explain()


@pytest.mark.parametrize("device", ["late"], indirect=True)
@pytest.mark.parametrize("is_warmed", [True, False])
def test_a_few_programs_serve_all_widths_of_a_line_of_text(start, fake, is_warmed):
    """A recogniser in small: strided convolutions, a mean over the whole line, and a Softmax for each column."""
    graph = """(float[1, 1, 4, width] x) => (float[1, 3, 1, columns] y) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, first)  b = Relu(a)
        mean = ReduceMean(b)  c = Add(b, mean)  d = Conv<pads = [0, 1, 0, 1]>(c, second)  y = Softmax<axis = 1>(d) }"""
    source = model(graph, first=floats(2, 1, 3, 3), second=floats(3, 2, 2, 3))
    session, expected = start(source), plain(source)
    lines = [{"x": floats(1, 1, 4, width)} for width in np.random.default_rng(0).permutation(range(40, 200))]
    session.warmup(*lines * is_warmed)
    for line in lines:
        assert_same(session.run(line), expected(line))
    assert session.stats()["cold_runs"] == (not is_warmed) and len(fake.deeds("compile")) <= 6, session.explain()
