import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from headrace.errors import InputError, ModelError
from headrace.models.onnx.specialise import SIZES, Specialised, Unsupported, find_guards, specialise, study
from tests.specialise.oracle import (
    REFUSALS,
    Bucket,
    assert_same,
    floats,
    ints,
    make_feed,
    named_members,
    named_shapes,
    open_session,
    parse,
    run,
    shapes_of,
    size,
    sweep,
    weights,
)
from tests.specialise.rule_cases import ROWS, SIGNAL, case


def branches(first, second):
    return f"then_branch = a () => (float[] p) {{ {first} }}, else_branch = b () => (float[] q) {{ {second} }}"


def operators(specialised):
    return [node.op_type for node in specialised.model.graph]


def padded_length(model, bucket, sample):
    shapes, true = (named_shapes(model, {"B": 2, "T": length}) for length in (bucket, sample))
    return Bucket(model, shapes, named_members(model, {"T"}), {}, true)


def lengths_served(model, bucket, sample):
    ranges = {"B": [2], "T": range(bucket + 1)}
    return [length for _, length in sweep(model, padded_length(model, bucket, sample), open_session(model), ranges)[0]]


REJECTING = {
    "kernel larger than the input": (case(f"{weights('k', 1, 2, 3)} y = Conv(x, k)", SIGNAL), [3, 4, 5, 6, 7, 8]),
    "reshape that does not divide": (case("s = Concat<axis=0>(b, rest, two); y = Reshape(x, s)"), [2, 4, 6, 8]),
    "k above the length": (case("y, i = TopK(x, four)"), [4, 5, 6, 7, 8]),
    "row beyond the end": (case("y = Gather<axis=1>(x, two)"), [3, 4, 5, 6, 7, 8]),
    "sliced table too short": (case(f"{weights('w', 5)} p = Slice(w, zero, t); y = Add(x, p)"), [1, 2, 3, 4, 5]),
    "gathered table too short": (
        case(f"{weights('w', 5)} r = Range(s0, n, s1); p = Gather(w, r); y = Add(x, p)"),
        [1, 2, 3, 4, 5],
    ),
    "skip connection that does not match": (
        case(
            f"{floats('f', 1, 1, 2)} p = MaxPool<kernel_shape=[2], strides=[2]>(x); r = Resize(p, , f); y = Add(x, r)",
            SIGNAL,
        ),
        [2, 4, 6, 8],
    ),
}


@pytest.mark.parametrize("bucket", [7, 8])
@pytest.mark.parametrize("name", REJECTING)
def test_a_size_that_the_original_rejects_does_not_fit(name, bucket):
    """The bucket's own size may be one of them."""
    model, accepted = REJECTING[name]
    assert lengths_served(model, bucket, 4) == [length for length in accepted if length <= bucket]
    for length in set(range(2, 9)) - set(accepted):
        with pytest.raises(REFUSALS):
            run(open_session(model), make_feed(model, named_shapes(model, {"B": 2, "T": length})))


def test_an_index_between_the_true_size_and_the_bucket_is_still_an_error():
    bucket = padded_length(case("y = Gather<axis=1>(x, i)", f"{ROWS}, int64[1] i"), 8, 4)
    for index in (4, -5):
        with pytest.raises(REFUSALS):
            bucket.run({"x": np.ones((2, 4), np.float32), "i": np.array([index])})


@pytest.mark.parametrize(("sample", "served"), [(2, [1, 2, 3]), (6, [4, 5, 6, 7, 8])])
def test_a_branch_on_the_length_serves_only_its_side(sample, served):
    model = case(f"c = Less(t, four); y = If<{branches('p = Softmax(x)', 'q = Neg(x)')}>(c)")
    assert lengths_served(model, 8, sample) == served


@pytest.mark.parametrize(("sample", "served"), [(1, [1]), (3, [2, 3, 4])])
def test_a_squeeze_without_axes_serves_only_its_rank(sample, served):
    assert lengths_served(case("y = Squeeze(x)"), 4, sample) == served


@pytest.mark.parametrize(
    "shapes", [{"x": (2, 9)}, {"x": (1, 4)}, {"x": (2,)}, {"x": (2, 4, 1)}, {"x": (2, 0)}, {}, {"x": (2, 4), "u": (1,)}]
)
def test_other_shapes_do_not_fit(shapes):
    assert padded_length(case("y = Softmax(x)"), 8, 4).specialised.fit(shapes) is None


def test_an_exact_bucket_may_be_empty():
    model = case("y = Concat<axis=1>(u, x)", f"{ROWS}, float[B,U] u")
    feed = make_feed(model, {"x": (2, 3), "u": (2, 0)})
    assert_same(Bucket(model, shapes_of(feed), []).run(feed), run(open_session(model), feed))
    with pytest.raises(Unsupported, match="empty"):
        Bucket(model, {"x": (2, 3), "u": (2, 4)}, [("u", 1)], {}, shapes_of(feed))


@pytest.mark.parametrize(
    ("shapes", "padded", "sample", "message"),
    [
        ({}, [], None, "no shape is given"),
        ({"x": (2, 5)}, [], None, "is declared as"),
        ({"x": (2, 4)}, [("x", 1)], None, "has a fixed size"),
        ({"x": (2, 4)}, [("x", 2)], None, "not an axis"),
        ({"x": (2, 4)}, [("x", 0)], {"x": (3, 4)}, "does not fit"),
    ],
)
def test_bad_arguments_are_named(shapes, padded, sample, message):
    with pytest.raises(InputError, match=message):
        specialise(ir.from_proto(parse("y = Relu(x)")), shapes, padded, {}, sample)


NESTED = branches("p = Relu(x)", "q = Neg(x)").replace(" p", " r").replace(" q", " s")
GUARDED = parse(
    f"k = Constant<value_int=8>(); c = Equal(rate, k); z = If<{branches(f'p = If<{NESTED}>(flag)', 'q = Abs(x)')}>(c);"
    "g = Mul(z, gain); y = Reshape(g, shape)",
    "float[B,4] x, int64 rate, float gain, bool flag, int64[2] shape",
)


def test_guards_are_the_small_inputs_that_decide():
    assert find_guards(ir.from_proto(GUARDED)) == ("rate", "flag", "shape")


def test_an_input_that_decides_only_together_with_data_is_no_guard():
    body = f"m = ReduceMax<keepdims=0>(x); c = Less(m, limit); y = If<{branches('p = Relu(x)', 'q = Neg(x)')}>(c)"
    assert find_guards(ir.from_proto(parse(body, "float[B,4] x, float limit"))) == ()


@pytest.mark.parametrize(("rate", "flag", "kept"), [(8, True, "Relu"), (8, False, "Neg"), (16, True, "Abs")])
def test_guards_resolve_nested_branches(rate, flag, kept):
    guards = {"rate": np.array(rate), "flag": np.array(flag), "shape": np.array([-1, 2])}
    feed = {"x": np.arange(-6, 6, dtype=np.float32).reshape(3, 4), "gain": np.array(2, np.float32), **guards}
    bucket = Bucket(GUARDED, shapes_of(feed) | {"x": (8, 4)}, [("x", 0)], guards)
    assert operators(bucket.specialised) == [kept, "Mul", "Reshape"]
    assert [value.name for value in bucket.specialised.model.graph.inputs] == ["x", "rate", "gain", "flag", "shape"]
    assert_same(bucket.run(feed), run(open_session(GUARDED), feed))


def test_what_depends_on_data_is_left_as_it_is():
    loop = (
        "body = l (int64 i, bool go, float[] v) => (bool again, float[] next) { again = Identity(go) next = Add(v, r) }"
    )
    model = case(
        "r = Reshape(x, rest); found = NonZero(r); count = Shape(found); m = ReduceSum<keepdims=0>(x);"
        "f = Cast<to=1>(n);"
        f"c = Less(m, f); z = If<{branches('p = Mul(r, f)', 'q = Neg(r)')}>(c); y = Loop<{loop}>(n, , z)",
        outputs="y count found",
    )
    feed = make_feed(model, {"x": (2, 3)})
    bucket = Bucket(model, shapes_of(feed), [])
    assert bucket.specialised.output_shapes == {"y": None, "count": (2,), "found": None}
    assert (operators(bucket.specialised).count("Shape"), bucket.specialised.size_inputs) == (1, {})
    assert_same(bucket.run(feed), run(open_session(model), feed))


def test_an_unknown_operator_beside_the_padding_is_kept():
    model = ir.from_proto(parse("z = custom.Strange<a=1>(u); y = Softmax(x)", f"{ROWS}, float[3] u", "y z"))
    specialised = specialise(model, {"x": (2, 8), "u": (3,)}, [("x", 1)])
    assert "Strange" in operators(specialised)
    assert specialised.size_inputs == {SIZES: ((1,), np.int64)}
    assert specialised.fit({"x": (2, 5), "u": (3,)}).output_shapes == {"y": (2, 5), "z": None}


def test_the_layers_of_a_cache_are_one_axis_and_share_their_indices():
    def decoder(layers):
        body = "".join(f"c{n} = Concat<axis=1>(past{n}, x); y{n} = Add(c{n}, m);" for n in range(layers))
        for n in range(1, layers, 2):  # Some exporters slice the mask to each layer's length.
            sliced = f"{size(f'e{n}', f'c{n}', 1)} m{n} = Slice(m, zero, e{n}, one); y{n} = Add(c{n}, m{n});"
            body = body.replace(f"y{n} = Add(c{n}, m);", sliced)
        inputs = ", ".join([ROWS, "float[B,M] m", *(f"float[B,P] past{n}" for n in range(layers))])
        return case(body, inputs, " ".join(f"y{n}" for n in range(layers)))

    def specialised(model):
        shapes, sample = (named_shapes(model, {"B": 1, "T": 1, "P": p, "M": m}) for p, m in [(4, 6), (2, 3)])
        assert len(study(ir.from_proto(model), sample).axes) == 4
        bucket = Bucket(model, shapes, named_members(model, {"P", "M"}), {}, sample)
        ranges = {"B": [1], "T": [1], "P": range(1, 5), "M": range(1, 7)}
        assert sweep(model, bucket, open_session(model), ranges)[0] == [(1, 1, p, p + 1) for p in range(1, 5)]
        return bucket.specialised

    assert operators(specialised(decoder(4))).count("Less") == operators(specialised(decoder(1))).count("Less")


def test_shapes_fold_through_group_query_attention():
    model = case(
        "e = Add(t, four); total = Cast<to=6>(e); y, keys, values = com.microsoft.GroupQueryAttention"
        "<num_heads=2, kv_num_heads=1>(x, , , past, past, lengths, total); z = Shape(keys)",
        "float[B,T,32] x, float[B,1,P,8] past, int32[B] lengths",
        "y z",
    )
    feed = make_feed(model, {"x": (1, 1, 32), "past": (1, 1, 4, 8), "lengths": (1,)})
    feed["lengths"][:] = 4
    bucket = Bucket(model, shapes_of(feed), [])
    assert bucket.specialised.output_shapes == {"y": (1, 1, 16), "z": (4,)}
    assert_same(bucket.run(feed), run(open_session(model), feed))


def test_outputs_may_be_inputs_constants_or_each_other():
    model = case("y = Identity(x); r = Relu(x); p = Identity(r); q = Identity(r)", outputs="q x y four p t")
    assert lengths_served(model, 3, 2) == [1, 2, 3]


def test_the_engine_can_optimise_a_rewriting_of_what_it_has_optimised(tmp_path):
    def optimised(model):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.onnx"), 4
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return ir.from_proto(onnx.load(options.optimized_model_filepath))

    # It makes a Split of these Gathers, and later another of those that read the true sizes.
    body = "p = Gather(x, s0); q = Gather(x, s1); u = Unsqueeze(p, two); v = Unsqueeze(q, rest); m = Mul(u, v);"
    first = optimised(case(f"{body} y = ReduceMax(m)", "float[2,B,T] x"))
    second = optimised(ir.to_proto(specialise(first, {"x": (2, 3, 4)}, [("x", 1), ("x", 2)]).model))
    assert [[node.op_type for node in each.graph].count("Split") for each in (first, second)] == [1, 2]


def test_weights_are_shared_and_not_read_and_the_model_is_not_changed():
    def unreadable():
        raise AssertionError("a weight was read")

    proto = case("p = Transpose(w); m = MatMul(x, p); y = Softmax<axis=0>(m)", "float[B,20] x")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.ones((20, 20), "f"), n) for n in ("w", "unused"))
    model = ir.from_proto(proto)
    before, weight = ir.to_proto(model), model.graph.initializers["w"]
    stored, weight.const_value = weight.const_value, ir.LazyTensor(unreadable, ir.DataType.FLOAT, ir.Shape([20, 20]))
    initializers = specialise(model, {"x": (8, 20)}, [("x", 0)]).model.graph.initializers
    assert initializers["w"].const_value is weight.const_value
    assert "unused" not in initializers
    weight.const_value = stored
    ir.to_proto(specialise(model, {"x": (8, 20)}, [("x", 0)]).model)
    assert ir.to_proto(model) == before
    assert len(weight.uses()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        {"steps": [["eval", [0]]]},
        {"steps": [["//", [0]]]},
        {"steps": [["sum", [99]]]},
        {"slots": [-1]},
        {"constants": ["os"]},
        {"constants": [[1]]},
        {"members": [["x", 7]]},
        {"outputs": {"y": [1.5]}},
        {"inputs": None},
        {"outputs": {"y": [0]}},
    ],
)
def test_damaged_json_is_refused(damage):
    specialised = padded_length(case("y = Softmax(x)"), 8, 4).specialised
    with pytest.raises(ModelError, match="damaged"):
        Specialised.from_json(specialised.model, specialised.to_json() | damage)


def test_a_stored_program_cannot_grow_numbers_without_limit():
    specialised = padded_length(case("y = Relu(x)"), 8, 4).specialised
    data = specialised.to_json() | {"constants": [2], "steps": [["product", [n, n]] for n in range(1, 60)]}
    assert Specialised.from_json(specialised.model, data).fit({"x": (2, 4)}) is None


def test_a_stored_program_cannot_give_an_output_more_rows_than_it_has():
    specialised = padded_length(case("y = Relu(x)"), 8, 4).specialised
    data = specialised.to_json() | {"constants": [3], "steps": [], "conditions": [], "outputs": {"y": [1, 0]}}
    assert Specialised.from_json(specialised.model, data).fit({"x": (2, 4)}) is None


def test_the_work_grows_in_proportion_to_the_graph():
    def calls(layers):
        body = weights("k", 2, 2, 3) + ints("flat", 0, -1) + "v0 = Relu(x);"
        for n in range(layers):  # Each layer makes a size from the one before.
            body += f"c{n} = Conv<pads=[1,2], strides=[{1 + n % 2}]>(v{n}, k); s{n} = Shape(c{n});"
            body += f"f{n} = Reshape(c{n}, flat); p{n} = Softmax(f{n}); v{n + 1} = Reshape(p{n}, s{n});"
        model, counts = ir.from_proto(parse(body, SIGNAL, f"v{layers}")), [0, 0]

        def count(*_):
            counts[0] += 1

        def pause():
            counts[1] += 1

        sys.setprofile(count)
        try:
            specialise(model, {"x": (4, 2, 64)}, [("x", 0), ("x", 2)], pause=pause)
        finally:
            sys.setprofile(None)
        assert counts[1] >= len(model.graph)
        return counts[0]

    assert calls(200) < 4.2 * calls(50)
