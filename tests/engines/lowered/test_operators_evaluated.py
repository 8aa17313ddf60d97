"""What a lowered graph keeps on the host, shares with others, and declines."""

import gc
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from headrace.backends.lowered.supported import NEWEST_OPSET, OPERATORS, missing
from headrace.errors import EngineError
from tests.engines.lowered.reference import (
    DEVICES,
    OTHER,
    USUAL,
    Calls,
    Lowered,
    Weights,
    assert_as_engine,
    assert_close,
    lower,
    one_node,
    results,
    torch,
)
from tests.models import floats, model
from tests.specialise.oracle import open_session

CPU = torch.device("cpu")
X = floats(3, 4)


def parsed(text, opset=18, **weights):
    return onnx.load_model_from_string(model(text, opset, **weights))


def test_the_list_of_operators_is_the_table():
    from headrace.backends.lowered.operators import TABLE

    assert {name for name in TABLE if not name.startswith("headrace.")} == OPERATORS


def test_every_standard_attribute_is_read_or_known_not_to_matter():
    from headrace.backends.lowered.operators import TABLE

    without_effect = "kernel_shape hidden_size momentum ratio seed sorted stash_type type activation_alpha"
    without_effect += " activation_beta softmax_precision precision saturate round_mode"
    handled_before = "layout mode training_mode value sparse_value value_string value_strings dtype"
    for name in sorted(name for name in OPERATORS if onnx.defs.has(name)):
        attributes = onnx.defs.get_schema(name, NEWEST_OPSET).attributes.keys()
        assert attributes - TABLE[name].parameters <= {*without_effect.split(), *handled_before.split()}, name


def test_asking_what_is_missing_imports_no_pytorch():
    program = "import sys, headrace.backends.lowered.supported; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


BRANCH = "then_branch = a () => (float p) { p = RandomUniformLike(x) }, else_branch = b () => (float q) { q = Neg(x) }"


@pytest.mark.parametrize(
    ("nodes", "opset", "phrase"),
    [
        (f"y = If<{BRANCH}>(c)", 18, "the operator RandomUniformLike"),
        ("y = Resize(x, x)", 10, "Resize of opset 10"),
        ("y = Neg(x)", 6, "opset 6"),
        ("u = Cast<to = 13>(x) y = Cast<to = 1>(u)", 18, "Cast on uint64 values"),
        ("y = Dropout(x, x, c)", 18, "Dropout in training"),
        ("y = com.microsoft.Attention<do_rotary = 1>(x, x, x)", 18, "com.microsoft.Attention with do_rotary"),
    ],
)
def test_what_is_missing_is_named(nodes, opset, phrase):
    proto = parsed(f"(float x, bool c) => (float y) {{ {nodes} }}", opset)
    assert missing(ir.from_proto(proto)) == phrase
    with pytest.raises(EngineError, match=phrase):
        lower(proto)


def test_shape_arithmetic_calls_no_operator():
    nodes = "s = Shape(x) n = Gather(s, first) m = Mul(n, two) t = Concat<axis = 0>(m, rest) y = Reshape(x, t)"
    lowered = lower(parsed(f"(float[n, 4] x) => (float[m, 2] y) {{ {nodes} }}", first=[0], two=2, rest=[-1]))
    x = torch.from_numpy(X)
    with Calls() as calls:
        (y,) = lowered({"x": x})
    assert (y.shape, calls.counts, lowered.host_inputs, lowered.constants) == ((6, 2), {"view": 1}, set(), [])


@pytest.mark.parametrize(
    ("declared", "host_inputs", "obstacle"), [("1", {"n"}, ""), ("k", set(), "Tile needs a value of the device")]
)
def test_sizes_come_from_small_inputs_on_the_host(declared, host_inputs, obstacle):
    text = f"(float[4] x, int64[{declared}] n) => (float[m] y) {{ most = ReduceMax(n) y = Tile(x, most) }}"
    lowered = lower(parsed(text))
    assert_close(results(lowered, {"x": X[0], "n": np.array([2])}), [np.tile(X[0], 2)])
    assert lowered.host_inputs == host_inputs
    assert (lowered.obstacle or "").removesuffix(" on the host") == obstacle


def test_a_default_may_be_replaced_and_outputs_chosen():
    lowered = lower(parsed("(float[4] x, float[4] b) => (float[4] y, float[4] z) { y = Add(x, b) z = Neg(b) }", b=X[1]))
    assert_close(results(lowered, {"x": X[0]}), [X[0] + X[1], -X[1]])
    assert_close([z.numpy() for z in lowered({"x": X[0], "b": X[2]}, ["z"])], [-X[2]])


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("trips", [0, 2, 9])
def test_a_loop_that_the_data_ends(trips, where):
    body = """body = b (int64 i, bool go, float[4] h) => (bool more, float[4] next, float[4] seen) {
        next = Add(h, step) seen = Neg(next) total = ReduceSum<keepdims = 0>(next) more = Less(total, limit) }"""
    text = f"(float[4] x, int64 n) => (float[4] y, float[t, 4] z) {{ step = Abs(x) y, z = Loop<{body}>(n, yes, x) }}"
    proto, feed = parsed(text, yes=True, limit=np.float32(4)), {"x": X[0], "n": np.array(trips)}
    assert_as_engine(proto, feed, open_session(proto).run(None, feed), where)


def test_graphs_share_weights_for_as_long_as_one_lives():
    text = "(float[n, 16] x) => (float[n, 16] y) { p = MatMul(x, a) q = MatMul(x, b) y = Mul(p, q) }"
    source = ir.from_proto(parsed(text, a=floats(16, 16), b=floats(16, 16, seed=1)))
    before, weights, feed = ir.to_proto(source), Weights(CPU, lambda weight: None), {"x": floats(2, 16)}
    graphs = [Lowered(each, weights, USUAL) for each in (source, source.clone())]
    assert_close(results(graphs[0], feed), results(graphs[1], feed))
    (joined,), (again,) = (each.constants for each in graphs)
    assert joined is again and weights.nbytes == 2 * 16 * 16 * 4  # The two that it was made from are not kept.
    assert ir.to_proto(source) == before
    del graphs
    gc.collect()
    assert weights.nbytes == 0


def test_a_lent_weight_is_neither_copied_nor_read_on_the_host():
    source = ir.from_proto(parsed("(float[3, 4] x) => (float[3, 3] y) { t = Transpose(w) y = MatMul(x, t) }", w=X))
    absent = ir.ExternalTensor("absent", 0, X.nbytes, ir.DataType.FLOAT, shape=ir.Shape(X.shape), name="w")
    source.graph.initializers["w"].const_value = absent
    lent = torch.from_numpy(X)
    lowered = Lowered(source, weights := Weights(CPU, lambda weight: lent), OTHER)
    assert_close(results(lowered, {"x": X}), [X @ X.T])
    assert (weights.nbytes, [each.data_ptr() for each in lowered.constants]) == (0, [lent.data_ptr()])


def test_the_constants_of_other_shapes_are_let_go(monkeypatch):
    monkeypatch.setattr("headrace.backends.lowered.graph._SPARE_CONSTANTS", 4)
    text = "(int64[n] x) => (int64[m] y) { s = Shape(x) y = Concat<axis = 0>(x, s) }"
    lowered = Lowered(ir.from_proto(parsed(text)), weights := Weights(CPU, lambda weight: None), USUAL)
    for size in range(1, 50):
        assert results(lowered, {"x": np.arange(size)})[0].tolist() == list(range(size + 1))
        assert weights.nbytes <= 8 * 8


def test_the_programs_settings_neither_count_nor_change():
    proto, feed = one_node("MatMul", [X, X.T])
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert_close(results(lower(proto), feed), [X @ X.T])
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(torch.get_rng_state(), state)
