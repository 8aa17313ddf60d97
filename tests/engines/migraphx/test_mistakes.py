"""What MIGraphX 2.15 gets wrong. The test library makes the same mistakes."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.backends.lowered import loading
from headrace.backends.migraphx import model as migraphx_model
from headrace.backends.migraphx.check import Check, Leeway
from headrace.backends.migraphx.library import load
from headrace.backends.migraphx.narrowing import narrowing
from headrace.models.onnx.load import read
from headrace.models.onnx.suit_migraphx import suit
from tests.engines.migraphx.cases import on_standin, rows
from tests.models import assert_same, floats, model, plain

on_cpu = pytest.mark.parametrize("device", ["late"], indirect=True)
ONES = {"w33": np.ones((1, 1, 3, 3), "f"), "w2": np.ones((1, 1, 2), "f"), "w3": np.ones((1, 1, 3), "f")}


def case(nodes, x, opset=18, **weights):
    x = np.float32(x)
    weights |= {name: array for name, array in ONES.items() if name in nodes}
    sizes, unknown = ", ".join(map(str, x.shape)), ", ".join("abcd"[: x.ndim])
    return model(f"(float[{sizes}] x) => (float[{unknown}] y) {{ {nodes} }}", opset, **weights), {"x": x}


MISTAKES = {
    "a Pad before a Conv with pads": (
        *case("p = Pad(x, by)  y = Conv<pads = [1, 1, 1, 1]>(p, w33)", [[[[1, 2], [3, 4]]]], by=[0, 0, 1, 1] * 2),
        "the shape",
    ),
    "a Pad's value before a Conv": (
        *case("p = Pad(x, by, five)  y = Conv(p, w2)", [[[1, 2]]], by=[0, 0, 1] * 2, five=np.float32(5)),
        "other values",
    ),
    "output padding": (
        *case("y = ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(x, w3)", [[[1, 2]]]),
        "other values",
    ),
    "an old Softmax": (*case("y = Softmax<axis = 1>(x)", np.zeros((1, 2, 2)), 11), "other values"),
    "an old Clip": (*case("y = Clip<min = 0.0>(x)", [-1, 1], 10), "other values"),
    "an old Resize": (*case('y = Resize<mode = "linear">(x, by)', [[0, 4]], 10, by=np.float32([1, 2])), "other values"),
    "a negative pad": (*case("y = Pad(x, by)", [1, 2, 3, 4], by=[-1, 1]), None),
}
SINE = model("(float[n, 4] x) => (float[n, 4] y) { y = Sin(x) }")
"""The test library drops the sign of its input, and Headrace has no rule for that."""


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_is_respelled_and_the_model_stays_on_migraphx(start, fake, caplog, name):
    source, feed, _ = MISTAKES[name]
    session = start(source)
    for _ in range(2):
        assert_same(session.run(feed), plain(source)(feed))
        session.warmup(feed)
    assert session.stats()["replays"] == 1 and fake.counts("compile") == [1] and not warnings(caplog)


@on_cpu
@pytest.mark.parametrize("name", MISTAKES)
def test_without_the_respelling_it_is_caught(start, monkeypatch, caplog, name):
    source, feed, complaint = MISTAKES[name]
    monkeypatch.setattr(migraphx_model, "suit", lambda proto: proto)
    if complaint is None:
        with pytest.raises(hr.EngineError, match=r"crashed \(Aborted\)"):
            start(source).run(feed)
    else:
        assert_same(start(source).run(feed), plain(source)(feed))
        assert [complaint in warning for warning in warnings(caplog)] == [True]


@pytest.mark.parametrize("first", ["request", "tensor", "warmup", "padded warmup"])
def test_an_unknown_mistake_never_serves_and_warns_once(start, fake, device, caplog, first):
    """The first request has no negative number, so it does not show the mistake itself."""
    session, harmless = start(SINE, buckets={"n": [4]} if "padded" in first else None), {"x": np.ones((3, 4), "f")}
    if "warmup" in first:
        session.warmup(harmless)
    else:
        session.run({"x": device.upload(harmless["x"])} if first == "tensor" else harmless)
    compiles = fake.counts("compile")
    for count in (3, 3, 3, 2, 4, 3):
        assert_same(session.run(rows(count)), plain(SINE)(rows(count)))
        assert_same(session.run({"x": device.upload(rows(count)["x"])}, to="device"), plain(SINE)(rows(count)))
        session.warmup(rows(count))
    [warning] = warnings(caplog)
    assert "other values for 'y'" in warning and "runs on the CPU" in warning and warning in session.explain()
    assert fake.counts("compile") == compiles and not session.stats()["replays"]


@on_standin
def test_an_answer_does_not_change_once_its_bucket_is_due(start, caplog):
    session = start(SINE, cold="auto")
    for _ in range(6):
        assert_same(session.run(rows(3)), plain(SINE)(rows(3)))
        session.warmup()
    assert session.stats()["cpu_runs"] == 6 and "PyTorch's ROCm build" in "".join(warnings(caplog))


def test_a_wrong_program_takes_those_that_had_passed_with_it(start):
    """One number is too few for the check to try others."""
    source, one = model("(float[n] x) => (float[n] y) { y = Sin(x) }"), np.ones(1, "f")
    session = start(source, buckets=None)
    session.warmup({"x": one})
    assert session.stats()["buckets"] == 1
    session.warmup({"x": floats(4)})
    assert_same(session.run({"x": -one}), plain(source)({"x": -one}))
    assert session.stats()["buckets"] == 0


@on_cpu
def test_a_saved_program_is_checked_again_by_each_session(start, fake, tmp_path, caplog):
    for _ in range(2):
        assert_same(start(SINE, {"mxr_dir": tmp_path}).run(rows(2)), plain(SINE)(rows(2)))
    assert fake.counts("compile") == [1] and len(warnings(caplog)) == 2


@on_cpu
def test_a_padded_program_of_the_wrong_shape_is_not_sliced_to_fit(start, monkeypatch):
    graph = "(float[n, 1, 9] x) => (float[n, 1, u] y) { p = Pad(x, by)  y = Conv<pads = [1, 1]>(p, w3) }"
    source, feed = model(graph, by=[0, 0, 0, 0, 0, 1], w3=ONES["w3"]), {"x": floats(1, 1, 9)}
    monkeypatch.setattr(migraphx_model, "suit", lambda proto: proto)
    session = start(source, buckets={"n": [4]})
    session.warmup(feed)
    assert_same(session.run(feed), plain(source)(feed))
    assert "the shape" in session.explain() and not session.stats()["replays"]


@on_cpu
@pytest.mark.parametrize("buckets", [None, {"n": [4]}])
@pytest.mark.parametrize("operator", ["Sin", "Cos"], ids=["wrong", "lacking"])
def test_pytorch_takes_over_where_it_is_installed(start, device, monkeypatch, caplog, operator, buckets):
    pytest.importorskip("torch")
    monkeypatch.setattr(loading, "may_use_a_gpu", lambda: True)
    source = model(f"(float[n, 4] x) => (float[n, 4] y) {{ y = {operator}(x) }}")
    session = start(source, buckets=buckets)
    for _ in range(2):
        assert_same(session.run({"x": device.upload(rows(3)["x"])}), plain(source)(rows(3)))
        session.warmup(rows(3))
    is_early = operator == "Sin" and buckets is not None  # The first request waits for its bucket.
    [warning] = warnings(caplog)
    assert "runs on PyTorch's kernels" in warning and warning in session.explain()
    assert [session.stats()[key] for key in ("replays", "padded")] == [1 + is_early, (1 + is_early) * bool(buckets)], (
        session.explain()
    )


def test_rounding_that_the_model_magnifies_is_no_mistake():
    def chaotic(error):
        return lambda feed: {"y": np.sin(feed["x"].astype(float) * 1e6 * (1 + error)).astype("f")}

    assert Check(chaotic(0), {"x": floats(64)}, (), Leeway()).fault(chaotic(1e-7)) is None
    assert Check(dict, {"x": floats(64)}, (), Leeway()).fault(lambda feed: {"x": feed["x"] * 1.1})


def test_a_quantised_model_gets_more_leeway(fake):
    for nodes, quantises in (("y = Relu(x)", False), ("q, y, zero = DynamicQuantizeLinear(x)", True)):
        assert migraphx_model.Model(load(), *read(case(nodes, [1])[0])).quantises == quantises
    rough, fine = (Check(dict, {"x": floats(64)}, (), Leeway(is_rough)) for is_rough in (True, False))
    assert [bool(check.fault(lambda feed: {"x": feed["x"] * 1.05})) for check in (rough, fine)] == [False, True]


def test_a_rare_label_may_flip_but_not_many():
    def labels(flipped):
        return lambda _: {"y": (np.arange(4000) < flipped).astype(np.int64)}

    check = Check(labels(0), {"x": floats(4)}, (), Leeway())
    assert check.fault(labels(2)) is None and check.fault(labels(20))


def assert_suited_the_same(source, feed):
    suited = suit(onnx.load_from_string(source))
    assert_same(plain(suited.SerializeToString())(feed), plain(source)(feed))
    return suited


@settings(max_examples=25)
@given(st.lists(st.integers(-1, 2), min_size=4, max_size=4), st.sampled_from(["constant", "edge"]), st.data())
def test_a_pad_is_respelled_with_the_same_result(pads, mode, data):
    nodes = data.draw(st.sampled_from(["by = Identity(given)", "by = Constant<value = int64[4] {%d, %d, %d, %d}>()"]))
    nodes = nodes % tuple(pads) if "%" in nodes else nodes
    rest = data.draw(st.sampled_from(["", ", , axes"]))
    source, feed = case(f'{nodes}  y = Pad<mode = "{mode}">(x, by{rest})', floats(4, 5), given=pads, axes=[-1, 0])
    operators = [node.op_type for node in assert_suited_the_same(source, feed).graph.node]
    assert ("Slice" in operators) == (min(pads) < 0 or "Identity" in nodes)


def test_a_cut_may_reach_into_the_padding():
    assert_suited_the_same(*case("y = Pad(x, by)", [1, 2], by=[-3, 2]))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_output_padding_is_respelled_with_the_same_result(numbers):
    nodes = f"y = ConvTranspose<strides = [3, 3], pads = {numbers[:4]}, output_padding = {numbers[4:]}>(x, k, b)"
    assert_suited_the_same(*case(nodes, floats(1, 2, 3, 4), k=floats(2, 3, 3, 3), b=floats(3)))


@pytest.mark.parametrize(
    ("nodes", "opset", "by"),
    [
        ("y = LogSoftmax(x)", 9, None),
        ("y = Hardmax<axis = 2>(x)", 12, None),
        ("s = Softmax<axis = 0>(x)  y = Clip<max = 0.01>(s)", 7, None),
        ('y = Upsample<mode = "linear">(x, by)', 9, [1, 1, 2, 1.5]),
        ("y = Upsample<scales = [1.0, 1.0, 3.0, 1.5]>(x)", 7, None),
        ("y = Resize(x, by)", 10, [1, 1, 0.6, 0.7]),
        ("p = Pad<pads = [0, 0, 1, -1, 0, 0, 1, 1]>(x)  y = MaxPool<kernel_shape = [2, 2]>(p)", 9, None),
    ],
)
def test_an_old_operator_is_respelled_with_the_same_result(nodes, opset, by):
    source, feed = case(nodes, floats(1, 2, 5, 6), opset, **({"by": np.float32(by)} if by else {}))
    assert assert_suited_the_same(source, feed).SerializeToString() != source


def test_what_needs_no_respelling_keeps_its_saved_programs():
    nodes = "p = Pad(x, by)  c = Conv(p, w3)  s = Shape(c)  r = Reshape(c, s)  y = Softmax<axis = 2>(r)"
    proto = onnx.load_from_string(case(nodes, floats(1, 1, 4), 11, by=[0, 0, 1] * 2)[0])
    assert suit(proto) is proto


BRANCH = "g () => (int64[n] r) { r = Identity(x) }"


def on_integers(nodes, kind):
    weights = {"one": np.int64(1), "big": np.int64(2**40), "table": floats(9), "axis": np.int64(0)}
    weights |= {"start": np.int64([0]), "end": np.int64([2**63 - 1])}
    inputs = "int64[n] x, int64[n] z, uint8[n, n] pixels, int16[n] samples"
    return ir.from_proto(onnx.load_from_string(model(f"({inputs}) => ({kind}[m] y) {{ {nodes} }}", **weights)))


@pytest.mark.parametrize(
    ("nodes", "kind", "before_2_16", "since"),
    [
        ("y = Gather(table, x)", "float", False, False),
        ("s = Slice(x, start, end)  m = Sub(one, s)  y = Cast<to = 1>(m)", "float", False, False),
        ("e = Equal(x, one)  m = Cast<to = 7>(e)  y = CumSum(m, axis)", "int64", False, False),
        ("c = CumSum(x, axis)  y = Gather(table, c)", "float", False, False),
        ("f = Gather(table, x)  y = ArgMax(f)", "int64", False, False),
        ("s = Shape(x)  p = Mul(s, s)  q = Mul(p, p)  y = Div(q, s)", "int64", False, False),
        ("y = Identity(x)", "int64", False, False),
        ("e = Equal(x, one)  m = Cast<to = 7>(e)  y = ReduceSum(m)", "int64", False, False),
        ("m = Cast<to = 7>(pixels)  y = ReduceSum(m, start)", "int64", False, False),
        ("m = Cast<to = 7>(pixels)  y = ReduceSum(m)", "int64", True, False),
        ("m = Cast<to = 7>(samples)  y = CumSum(m, axis)", "int64", True, True),
        ("y = Add(x, one)", "int64", True, False),
        ("y = Slice(x, start, end)", "int64", True, False),
        ("h = Mod(x, one)  y = Gather(table, h)", "float", True, False),
        ("d = Sub(x, z)  y = Cast<to = 1>(d)", "float", True, False),
        ("y = Equal(x, big)", "bool", True, False),
        ("e = Equal(x, one)  m = Cast<to = 7>(e)  y = Mul(m, big)", "int64", True, False),
        ("d = Cast<to = 11>(x)  e = Sqrt(d)  y = Cast<to = 1>(e)", "float", True, False),
        (
            f"c = Cast<to = 9>(one)  b = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>  y = Neg(b)",
            "int64",
            True,
            False,
        ),
        ("y = CumSum(x, axis)", "int64", True, True),
        ("y = ArgMax(x)", "int64", True, True),
        ("d = Cast<to = 11>(x)  y = MatMul(d, d)", "double", True, True),
    ],
)
def test_which_models_would_lose_digits(nodes, kind, before_2_16, since):
    assert [bool(narrowing(on_integers(nodes, kind), keeps)) for keeps in (False, True)] == [before_2_16, since]


@on_standin
@pytest.mark.parametrize("version", [2015000, 2016000])
def test_large_integers_are_right_although_the_first_ones_were_small(start, install, caplog, version):
    fake = install(version)
    session = start(model("(int64[n] x) => (int64[n] y) { y = Add(x, one) }", one=np.int64(1)))
    for x in (np.int64([1, 2]), np.int64([2**40, 2**24])):
        session.warmup({"x": x})
        assert_same(session.run({"x": x}), {"y": x + 1}, 0)
    is_kept = version >= 2016000
    assert fake.counts("compile") == [is_kept] and len(warnings(caplog)) == (not is_kept)
