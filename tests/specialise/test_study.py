import numpy as np
import onnx
import onnx_ir as ir
import pytest

from headrace.models.onnx.specialise import study
from headrace.shapes.axes import Axis
from tests.specialise.oracle import assert_same, ints, make_feed, open_session, parse, run, size, weights
from tests.specialise.rule_cases import MOVED, READ_IN_PLACE


def shapes_with(model, number, chosen=None):
    """Every dynamic size is the same, so that only the operators can tell the axes apart."""
    return {
        value.name: tuple(
            dim.dim_value if dim.dim_value > 0 else (chosen or {}).get((value.name, axis), number)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        )
        for value in model.graph.input
    }


def axes(model, number=3):
    return study(ir.from_proto(model), shapes_with(model, number)).axes


def assert_first_group_pads(model):
    group, session = axes(model)[0], open_session(model)
    assert group.obstacle is None
    assert group.no_rule is None
    for rows in (1, 3):
        feed = make_feed(model, shapes_with(model, 5, dict.fromkeys(group.inputs, rows)))
        exact = run(session, feed)
        padded = run(session, feed | {name: feed[name].take([*range(rows), 0], axis) for name, axis in group.inputs})
        assert_same(padded | {name: np.delete(padded[name], rows, axis) for name, axis in group.outputs}, exact)


SEQUENCE = "float[B,T,4] x"
SIZES = size("b", "x", 0) + size("t", "x", 1) + ints("one", 1) + ints("two", 2) + ints("four", 4) + ints("rest", -1)
CELL = weights("w", 1, 12, 4) + weights("r", 1, 12, 3)
BRANCHES = "then_branch = a () => (float[] p) {{ p = Relu({0}) }}, else_branch = b () => (float[] q) {{ q = Neg({0}) }}"

FREE = {
    "softmax over features": (parse("y = Softmax(x)"), 0),
    "transposed": (parse("y = Transpose(x)"), 1),
    "rows and time merged and split again": (
        parse(
            f"{SIZES} {weights('w', 4, 4)} s = Concat<axis=0>(rest, four); f = Reshape(x, s); g = Gemm(f, w);"
            "back = Shape(x); y = Reshape(g, back)",
            SEQUENCE,
        ),
        0,
    ),
    "heads merged into the batch": (
        parse(
            f"{SIZES} s = Concat<axis=0>(b, t, two, two); h = Reshape(x, s); p = Transpose<perm=[0,2,1,3]>(h);"
            "bh = Mul(two, b); m = Concat<axis=0>(bh, rest, two); q = Reshape(p, m); k = Transpose<perm=[0,2,1]>(q);"
            "a = MatMul(q, k); back = Concat<axis=0>(rest, two, t, t); y = Reshape(a, back)",
            SEQUENCE,
        ),
        0,
    ),
    "flattened by a product of sizes": (
        parse(
            f"{SIZES} lead = Shape<end=2>(x); n = ReduceProd(lead); s = Concat<axis=0>(n, four); f = Reshape(x, s);"
            "back = Shape(x); y = Reshape(f, back)",
            SEQUENCE,
        ),
        0,
    ),
    "class token expanded to the batch": (
        parse(
            f"{SIZES} {weights('token', 1, 1, 4)} s = Concat<axis=0>(b, rest, rest); n = Shape(s);"
            "ones = ConstantOfShape<value = int64[1] {1}>(n); minus = Mul(ones, rest); keep = Equal(s, minus);"
            "target = Where(keep, ones, s); tokens = Expand(token, target); y = Concat<axis=1>(tokens, x)",
            SEQUENCE,
        ),
        0,
    ),
    "mask tied only by a reshape": (
        parse(f"{SIZES} s = Concat<axis=0>(b, one, rest); y = Reshape(m, s)", f"{SEQUENCE}, float[N,U] m"),
        0,
    ),
    "scaled by another axis": (parse(f"{SIZES} f = Cast<to=1>(t); y = Div(x, f)", SEQUENCE), 0),
    "einsum": (parse('y = Einsum<equation="...td,...ud->t...u">(x, x)', SEQUENCE), 1),
    "dropout at inference": (parse("off = Constant<value = bool {0}>(); y = Dropout(x, , off)"), 0),
    "branch that cannot see it": (
        parse(
            f"{weights('w', 4)} c = Constant<value = bool {{1}}>(); z = If<{BRANCHES.format('w')}>(c); y = Relu(x)",
            outputs="y z",
        ),
        0,
    ),
    "resized by sizes": (
        parse(
            f"{ints('hw', 7, 7)} bc = Shape<end=2>(x); s = Concat<axis=0>(bc, hw); y = Resize(x, , , s)",
            "float[B,2,H,W] x",
        ),
        0,
    ),
    "resnet": (
        parse(
            f"{weights('k', 4, 3, 3, 3)} {weights('w', 4, 2)} c = Conv<pads=[1,1,1,1]>(x, k);"
            "p = MaxPool<kernel_shape=[2,2]>(c); g = GlobalAveragePool(p); f = Flatten(g); y = Gemm(f, w)",
            "float[B,3,H,W] x",
        ),
        0,
    ),
    "lenet, flattened by a constant": (
        parse(
            f"{weights('k', 2, 1, 3, 3)} {ints('s', -1, 18)} c = Conv(x, k);"
            "p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c); y = Reshape(p, s)",
            "float[B,1,7,7] x",
        ),
        0,
    ),
}

BLOCKED = {
    "Softmax 'y' normalises along it": parse("y = Softmax<axis=0>(x)"),
    "LogSoftmax 'y' normalises along it": parse("t = Transpose(x); y = LogSoftmax<axis=0>(t)", opset=11),
    "LayerNormalization 'y' normalises along it": parse(
        f"{weights('w', 1)} t = Transpose(x); y = LayerNormalization(t, w)"
    ),
    "ReduceMean 'y' reduces along it": parse("y = ReduceMean(x)"),
    "TopK 'y' sorts along it": parse(f"{ints('k', 1)} y, i = TopK<axis=0>(x, k)"),
    "CumSum 'y' scans along it": parse("a = Constant<value_int=-2>(); y = CumSum<reverse=1>(x, a)"),
    "Slice 'y' slices it": parse(f"{ints('s', -1)} {ints('e', 2**62)} y = Slice(x, s, e)"),
    "Gather 'y' gathers along it": parse(f"{ints('i', -1)} y = Gather(x, i)"),
    "Pad 'y' pads it": parse(f"{ints('p', 0, 0, 1, 0)} y = Pad(x, p)"),
    "Concat 'y' concatenates along it": parse("y = Concat<axis=0>(x, x)"),
    "Tile 'y' repeats it": parse(f"{ints('r', 2, 1)} y = Tile(x, r)"),
    "Gemm 'y' contracts along it": parse("y = Gemm<transA=1>(x, x)"),
    "Trilu 'y' masks by position along it": parse("y = Trilu(x)"),
    "MatMul 'y' has it twice in one tensor": parse("t = Transpose(x); y = MatMul(x, t)"),
    "input 'x' has it twice in one tensor": parse("t = Transpose(x); y = Add(x, t)", "float[B,C] x"),
    "Squeeze 'y' drops it when its size is 1": parse("y = Squeeze(x)"),
    "Add 'y' matches it with a fixed size": parse(f"{weights('w', 3, 4)} y = Add(x, w)"),
    "Div 'y' uses its size as a number": parse(f"{size('b', 'x', 0)} f = Cast<to=1>(b); y = Div(x, f)"),
    "Mul 'y' uses its size as a number": parse(f"{size('b', 'x', 0)} y = Mul(x, b)", "int64[B,1] x"),
    "output 'y' uses its size as a number": parse("y = Shape(x)"),
    "output 'y' has it merged into axis 1": parse("y = Flatten<axis=0>(x)"),
    "Reshape 'y' regroups its rows": parse(f"{ints('s', 4, -1)} y = Reshape(x, s)"),
    "NonZero 'y' has no mask rule": parse("y = NonZero(x)"),
    "Relu 'y' has no mask rule": parse("y = custom.Relu(x)"),
    "Add 'y' reads a tensor whose shape is not known after Make 'u'": parse(
        "u = custom.Make(); v = Relu(u); y = Add(x, v)"
    ),
    "MaxPool 'p' gives indices that depend on the allocated size": parse(
        "p, y = MaxPool<kernel_shape=[2]>(x)", "float[B,1,4] x"
    ),
    "If 'y' has no mask rule": parse(f"y = If<{BRANCHES.format('x')}>(c)", "float[B,4] x, bool c"),
    "RandomNormal 'r' is random": parse("r = RandomNormal<shape=[4]>(); y = Relu(x)", outputs="y r"),
    "DynamicQuantizeLinear 'y' quantises all rows by one range": parse("y, scale, zero = DynamicQuantizeLinear(x)"),
    "Range 'y' counts along it": parse(
        f"{size('b', 'x', 0)} n = Squeeze(b); z = Constant<value_int=0>();"
        "one = Constant<value_int=1>(); y = Range(z, n, one)"
    ),
    "If 'y' branches on a size": parse(f"{SIZES} c = Less(t, two); y = If<{BRANCHES.format('x')}>(c)", SEQUENCE),
    "Dropout 'y' is random": parse("y = Dropout(x, , training)", "float[B,4] x, bool training"),
}


@pytest.mark.parametrize("case", FREE)
def test_independent_rows_can_be_padded(case):
    model, output_axis = FREE[case]
    assert axes(model)[0].outputs == (("y", output_axis),)
    assert_first_group_pads(model)


@pytest.mark.parametrize("case", [case for case in FREE if case != "resnet"])
def test_a_sample_of_ones_finds_the_same_batch(case):
    assert axes(FREE[case][0], 1)[0] == axes(FREE[case][0])[0]


@pytest.mark.parametrize("obstacle", BLOCKED)
def test_the_obstacle_names_the_node(obstacle):
    assert axes(BLOCKED[obstacle])[0].obstacle == obstacle


@pytest.mark.parametrize("end", [size("end", "x", 0), ints("end", 10**9), ints("end", 2**63 - 1)])
def test_a_slice_over_the_whole_batch_is_no_obstacle(end):
    assert_first_group_pads(parse(f"{end} {ints('zero', 0)} y = Slice(x, zero, end)", SEQUENCE))


@pytest.mark.parametrize("name", READ_IN_PLACE)
def test_a_gather_that_reads_each_row_in_its_place_is_no_obstacle(name):
    assert axes(READ_IN_PLACE[name])[0] == Axis((("x", 0), ("u", 0)), (("y", 0),), None)
    assert_first_group_pads(READ_IN_PLACE[name])


def test_a_gather_that_moves_rows_is_one():
    assert axes(MOVED["mask read across"])[0].obstacle is not None


def test_a_size_that_may_have_been_broadcast_does_not_cancel():
    # With T = 1 and U = 2, each row of x becomes two rows of y.
    body = f"{SIZES} a = Add(x, m); s = Concat<axis=0>(rest, t, four); y = Reshape(a, s)"
    assert axes(parse(body, f"{SEQUENCE}, float[1,U,4] m"))[0].obstacle == "Reshape 'y' regroups its rows"


def test_sizes_that_the_model_declares_equal_do_cancel():
    body = f"{SIZES} a = Add(m, x); s = Concat<axis=0>(rest, t, four); y = Reshape(a, s)"
    assert axes(parse(body, f"float[1,T,4] m, {SEQUENCE}"))[0] == Axis((("x", 0),), (("y", 0),), None)


def test_an_initializer_that_the_request_overrides_is_not_a_constant():
    model = ir.from_proto(parse("y = Reshape(x, s)", "float[B,4] x, int64[3] s = {-1, 2, 2}"))
    assert study(model, {"x": (3, 4)}).axes[0].obstacle is None
    assert study(model, {"x": (3, 4), "s": (3,)}).axes[0].obstacle is not None


def test_nodes_out_of_order_are_not_trusted():
    (batch,) = axes(parse("y = Softmax<axis=0>(r); r = Relu(x)"))
    assert batch.obstacle == batch.no_rule == "Softmax 'y' reads 'r', which nothing before it defines"


def test_external_weights_are_not_read():
    model = parse("y = MatMul(x, w)")
    weight = model.graph.initializer.add(name="w", dims=[4, 1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="absent.bin")
    assert axes(model) == [Axis((("x", 0),), (("y", 0),), None)]


def test_one_axis_without_a_rule_leaves_the_other_free():
    batch, time = axes(parse("y = ArgMax<axis=1, select_last_index=1>(x)", SEQUENCE))
    assert batch == Axis((("x", 0),), (("y", 0),), None, None)
    assert time.no_rule is not None


def test_an_empty_cache_is_still_an_axis():
    model = ir.from_proto(parse("y = Concat<axis=1>(past, x)", "float[B,P] past, float[B,T] x"))
    batch, past, _ = study(model, {"past": (2, 0), "x": (2, 3)}).axes
    assert (batch.obstacle, past.inputs, past.no_rule) == (None, (("past", 1),), None)


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[P,4] a, float[Q,4] b", "y = Add(a, b)", ["a0 b0"]),
        ("float[-1,?] a, float[?,-1] b", "t = Transpose(b); y = Add(a, t)", ["a0 b1", "a1 b0"]),
        ("float[B,4] a, float[B,4] b", "y = Relu(a)", ["a0 b0"]),
        ('float["?",4] a, float["?",4] b', "y = Relu(a)", ["a0", "b0"]),
        ("float[B,4] a, float[B,4] b", "y = Softmax<axis=0>(a)", ["a0", "b0"]),
        (
            "float[P] a, float[Q] b, float[T] c",
            "p = Concat<axis=0>(a, c); q = Concat<axis=0>(b, c); y = Add(p, q)",
            ["a0 b0", "c0"],
        ),
        ("float[N,N] a", "y = Relu(a)", ["a0", "a1"]),
        ("float[N,4] a, float[N,4] b", "y = Gemm<transB=1>(a, b)", ["a0", "b0"]),
        ("float[1,1,P] a, float[1,1,Q] b", f"{weights('k', 1, 1, 1)} c = Conv(a, k); y = Add(c, b)", ["a2 b2"]),
    ],
)
def test_membership(inputs, body, expected):
    groups = axes(parse(body, inputs))
    assert [" ".join(f"{name}{axis}" for name, axis in group.inputs) for group in groups] == expected


def test_a_recurrent_layer_frees_the_batch_but_not_time():
    model = parse(
        f"{CELL} y, last = LSTM<hidden_size=3>(x, w, r, , , h, h)", "float[T,B,4] x, float[1,N,3] h", "y last"
    )
    time, batch = axes(model)
    assert time.obstacle == "LSTM 'y' scans along it"
    assert batch == Axis((("x", 1), ("h", 1)), (("y", 2), ("last", 1)), None)


def test_a_ranker_with_many_inputs_has_one_batch():
    inputs = [f"float[?,16] dense{i}" for i in range(64)] + [f"int64[?,1] id{i}" for i in range(64)]
    body = weights("table", 3, 2) + weights("w", 64 * 18, 1) + ints("one", 1) + ints("flat", -1, 2)
    for i in range(64):
        body += f"g{i} = Gather(table, id{i}); e{i} = " + (f"Squeeze(g{i}, one);" if i % 2 else f"Reshape(g{i}, flat);")
    body += f"all = Concat<axis=1>({', '.join(f'dense{i}, e{i}' for i in range(64))}); y = Gemm(all, w)"
    model = parse(body, ", ".join(inputs))
    assert [len(group.inputs) for group in axes(model)] == [128]
    assert_first_group_pads(model)


def test_shared_statistics_are_found_inside_functions():
    function = '<domain: "custom", opset_import: ["": 18]> F (a) => (b) { b, scale, zero = DynamicQuantizeLinear(a) }'
    assert "quantises" in axes(parse("y = custom.F(x)", functions=function))[0].obstacle


@pytest.mark.parametrize("image", [(1, 1), (1, 40), (3, 2)])
def test_a_first_request_that_a_pool_leaves_nothing_of_keeps_no_axis_exact(image):
    pools = "p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x); q = MaxPool<kernel_shape=[4,4], strides=[4,4]>(u);"
    model = parse(f"{pools} y = Add(p, q)", "float[B,2,H,W] x, float[B,2,H,W] u")
    batch, *others = axes = study(ir.from_proto(model), dict.fromkeys("xu", (1, 2, *image))).axes
    assert [axis.no_rule for axis in axes] == [None] * len(axes)
    assert batch.obstacle is None
    assert all("pools along it" in axis.obstacle for axis in others)
