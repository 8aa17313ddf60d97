"""Models that MIGraphX takes only in part."""

import numpy as np
import pytest

from headrace.backends.lowered import loading
from tests.engines.migraphx.cases import WEIGHTS, on_standin, rows
from tests.engines.migraphx.test_mistakes import on_cpu, warnings
from tests.models import assert_same, floats, model, plain

DENSE = "h = MatMul(x, w)  r = Relu(h)"
REFUSED = {
    "a selection": f"(float[n, 4] x) => (int64[2, k] y) {{ {DENSE}  y = NonZero(r) }}",
    "noise": f"(float[n, 4] x) => (float[n, 3] y) {{ {DENSE}  e = RandomUniformLike<high = 1e-9>(r)  y = Add(r, e) }}",
    "a loop": """(float[n, 4] x) => (float[n, 4] y) {
        y = Loop(three, , x) <body = b (int64 i, bool c, float[n, 4] v) => (bool d, float[n, 4] u) {
            d = Identity(c)  u = MatMul(v, square) }> }""",
}
CONSTANTS = {"w": WEIGHTS, "three": np.int64(3), "square": floats(4, 4) / 2}


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_of_the_model_replays_on_migraphx(start, fake, caplog, name):
    source = model(REFUSED[name], **CONSTANTS)
    session = start(source, buckets=None)
    session.warmup(rows(5))
    for seed in range(4):
        assert_same(session.run(rows(5, seed)), plain(source)(rows(5, seed)))
    assert session.stats()["replays"] == 4 and fake.counts("compile") == [1], session.explain()
    assert ["cut into pieces" in warning for warning in warnings(caplog)] == [True]


@on_standin
def test_no_count_of_selected_rows_waits_for_a_compile(start, fake):
    source = model(REFUSED["a selection"], **CONSTANTS)
    session = start(source, cold="auto", graphs="warmup")
    for count in (3, 0, 9, 5):
        assert_same(session.run(rows(count)), plain(source)(rows(count)))
    assert not fake.deeds("start_compile")


@on_cpu
def test_pytorch_runs_an_operator_that_migraphx_lacks_between_its_pieces(start, fake, monkeypatch, caplog):
    pytest.importorskip("torch")
    monkeypatch.setattr(loading, "may_use_a_gpu", lambda: True)
    graph = f"(float[n, 4] x) => (float[n, 4] y) {{ {DENSE}  c = Cos(r)  y = MatMul(c, back) }}"
    source = model(graph, w=WEIGHTS, back=floats(3, 4))
    session = start(source, buckets=None)
    session.warmup(rows(5))
    assert_same(session.run(rows(5)), plain(source)(rows(5)))
    assert session.stats()["replays"] == 1 and fake.counts("compile") == [2], session.explain()
    assert ["'Cos'" in warning and "PyTorch's kernels" in warning for warning in warnings(caplog)] == [True]
