"""Each trap in MIGraphX's way of taking and giving tensors, on every route, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.migraphx.strided import Strided
from headrace.models.onnx.load import DTYPES
from tests.engines.migraphx.cases import DENSE, WEIGHTS, on_standin, rows
from tests.models import assert_same, floats, model, plain

TWELVE = model(
    f"(float[n, 4] x) => ({', '.join(f'float[n, 4] y{i}' for i in range(12))}) {{ y0 = Relu(x) "
    + " ".join(f"y{i + 1} = Add(y{i}, x)" for i in range(11))
    + "}"
)
TRAPS = {
    "sums that add to the output": model("(float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=WEIGHTS),
    "outputs past the tenth": TWELVE,
    "outputs with no parameter": model(
        "(float[n, 4] x) => (float[n, 4] same, float[4, 3] fixed, float[n, 4] y, float[n, 4] twin)"
        "{ same = Identity(x)  fixed = Identity(w)  y = Relu(x)  twin = Identity(y) }",
        w=WEIGHTS,
    ),
    "strides": model(
        "(float[n, 4] x) => (float[4, n] turned, float[2, 3, 4] repeated)"
        "{ y = Relu(x)  turned = Transpose(y)  repeated = Expand(x, size) }",
        size=np.array([2, 3, 4]),
    ),
    "a scalar": model("(float[n, 4] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"),
    "a function": onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18, "own" : 1]> g (float[n, 4] x) => (float[n, 4] y) { y = own.Twice(x) }'
        '<domain: "own", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }'
    ).SerializeToString(),
}


def check_routes(session, source, feed_for):
    """Cold twice, since the second run reuses the first one's memory, and then replayed twice."""
    for seed in range(4):
        if seed == 2:
            session.warmup(feed_for(9))
        assert_same(session.run(feed_for(seed)), plain(source)(feed_for(seed)))
    assert [session.stats()[key] for key in ("cold_runs", "replays")] == [2, 2], session.explain()


@pytest.mark.parametrize("trap", TRAPS)
def test_every_route_gives_onnx_runtimes_result(start, trap):
    check_routes(start(TRAPS[trap]), TRAPS[trap], lambda seed: rows(3, seed))


EMPTY = {
    "a batch": (DENSE, rows(0)),
    "an output that is a view": (TRAPS["outputs with no parameter"], rows(0)),
    "a sum of nothing": (TRAPS["a scalar"], rows(0)),
    "only the output": (model("(float[n, 4] x) => (float[n, 0] y) { y = MatMul(x, w) }", w=floats(4, 0)), rows(2)),
}


@pytest.mark.parametrize("case", EMPTY)
def test_empty_tensors_work_on_every_route_and_need_no_compile(start, fake, device, case):
    source, feed = EMPTY[case]
    session = start(source)
    for _ in range(2):
        assert_same(session.run(feed), plain(source)(feed))
        assert_same(session.run({"x": device.upload(feed["x"])}, to="device"), plain(source)(feed))
        session.warmup(feed)
    assert not fake.deeds("compile")


def test_empty_requests_leave_the_graphs_of_others_alone(start):
    source = model("(float[n, t] x) => (float[n, t] y) { y = Relu(x) }")
    session = start(source, buckets=None)
    session.warmup(*({"x": floats(0, width)} for width in range(1, 6)), rows(2))
    assert_same(session.run(rows(2)), plain(source)(rows(2)))
    assert session.stats()["replays"] == 1, session.explain()


def test_an_unused_input_vanishes_and_a_scalar_input_has_no_rank(start):
    source = model("(float[n] unused, float[n, 4] x, float by) => (float[n, 4] y) { y = Mul(x, by) }")
    feed_for = lambda seed: {"unused": floats(3), **rows(3, seed), "by": np.array(seed + 2, np.float32)}  # noqa: E731
    check_routes(start(source), source, feed_for)


@on_standin
def test_parameters_that_are_not_numbered_as_their_outputs(start, fake):
    with fake.setting("renumbers_outputs"):
        check_routes(start(TWELVE), TWELVE, lambda seed: rows(3, seed))


@on_standin
def test_outputs_are_written_in_place_even_past_the_tenth(start, device):
    session = start(TWELVE, graphs=False)
    session.warmup(rows(3))
    with device.driver.counting() as calls:
        results = session.run(rows(3), ["y11"])
    assert_same(results, {"y11": plain(TWELVE)(rows(3))["y11"]})
    assert [calls[key] for key in ("upload", "download", "device_copy")] == [1, 1, 0]


def test_a_request_overrides_an_input_that_has_a_default(start):
    source = model("(float[n, 4] x, float[4] b) => (float[n, 4] y) { y = Add(x, b) }", b=floats(4))
    session = start(source)
    for feed in (rows(2), rows(2) | {"b": floats(4, seed=5)}, rows(2)):
        assert_same(session.run(feed), plain(source)(feed))


@pytest.mark.parametrize("device", ["late"], indirect=True)
@pytest.mark.parametrize("version", [2013000, 2014000])
def test_every_type_keeps_its_number_on_both_sides_of_the_renumbering(start, install, version):
    install(version)
    kinds = {onnx.TensorProto.DataType.Name(kind).lower(): dtype for kind, dtype in DTYPES.items()}
    ends = [", ".join(f"{kind}[3] {end}{kind}" for kind in kinds) for end in "xy"]
    source = model(f"({ends[0]}) => ({ends[1]}) {{ {' '.join(f'y{k} = Identity(x{k})' for k in kinds)} }}")
    results = start(source).run({f"x{kind}": np.arange(3).astype(dtype) for kind, dtype in kinds.items()})
    assert results["ybfloat16"].dtype == ml_dtypes.bfloat16
    for kind, dtype in kinds.items():
        np.testing.assert_array_equal(results[f"y{kind}"], np.arange(3).astype(dtype), strict=True)


@pytest.mark.parametrize(("option", "rounding"), [("fp16", 2**-10), ("bf16", 2**-7)])
def test_a_lower_precision_changes_only_the_rounding_and_still_replays(start, option, rounding):
    session, expected = start(DENSE, {option: True}), plain(DENSE)(rows(8))
    session.warmup(rows(8))
    assert_same(results := session.run(rows(8)), expected, 2 * rounding)
    assert np.abs(results["y"] - expected["y"]).max() > rounding / 4 and session.stats()["replays"] == 1


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=4), st.sampled_from("bhq"))
def test_the_copies_make_any_layout_contiguous(axes, kind):
    lengths, strides = zip(*axes, strict=True)
    source = np.arange(200).astype(kind)
    expected = np.lib.stride_tricks.as_strided(source, lengths, [s * source.itemsize for s in strides]).tobytes()
    made, layout = bytearray(b"\xff" * len(expected)), Strided(lengths, strides, source.itemsize)
    for target, target_pitch, start, pitch, width, count in layout.copies():
        assert min(target_pitch, pitch) >= width
        for row in range(count):
            at = target + row * target_pitch
            made[at : at + width] = source.tobytes()[start + row * pitch :][:width]
    assert made == expected
    assert not expected or layout.is_contiguous == (expected == source.tobytes()[: len(expected)])
