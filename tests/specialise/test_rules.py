import numpy as np
import onnx_ir as ir
import pytest

from headrace.models.onnx.specialise import Unsupported, study
from tests.specialise.oracle import REFUSALS, Bucket, make_feed, named_members, named_shapes, open_session, run, sweep
from tests.specialise.rule_cases import FREE, MASKED, MOVED, case, conv

BUCKET = {"B": 3, "T": 6, "U": 5, "H": 4, "W": 6, "C": 5}
SAMPLE = {"B": 2, "T": 4, "U": 3, "H": 2, "W": 4, "C": 3}
CASES = MASKED | MOVED | FREE
ON_THE_HOST = {"Shape", "Size", "Range", "ConstantOfShape", "If"}


def prepared(model):
    """The bucket, the original, and the range of each named dimension."""
    names = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    bucket = Bucket(model, named_shapes(model, BUCKET), named_members(model, names), {}, named_shapes(model, SAMPLE))
    return bucket, open_session(model), {name: range(1, BUCKET[name] + 1) for name in sorted(names)}


@pytest.mark.parametrize("name", CASES)
def test_every_size_in_a_bucket_is_right(name):
    bucket, original, ranges = prepared(CASES[name])
    served, declined = sweep(CASES[name], bucket, original, ranges)
    assert len(served) > 2
    for sizes in declined:  # Below 3, a result may be empty, or a size of 1 may broadcast.
        if min(sizes) > 2:
            with pytest.raises(REFUSALS):
                run(original, make_feed(CASES[name], named_shapes(CASES[name], dict(zip(ranges, sizes, strict=True)))))
    assert bool(bucket.specialised.size_inputs) == (name not in FREE)
    assert not ON_THE_HOST & {node.op_type for node in bucket.specialised.model.graph}


@pytest.mark.parametrize("name", CASES)
def test_a_study_agrees_that_it_can_be_padded(name):
    model = CASES[name]
    assert {axis.no_rule for axis in study(ir.from_proto(model), named_shapes(model, SAMPLE)).axes} == {None}


@pytest.mark.parametrize("name", MASKED)
def test_each_mask_is_needed(name):
    bucket, original, ranges = prepared(MASKED[name])
    assert bucket.specialised.masks > 0
    for number in range(bucket.specialised.masks):
        proto = ir.to_proto(bucket.specialised.model)
        node = [node for node in proto.graph.node if node.name.startswith("headrace.mask")][number]
        node.input[:] = [node.input[node.op_type == "Where"]]
        node.op_type = "Identity" if node.op_type != "Cast" else "Cast"
        if node.op_type == "Cast":  # The mask of a narrow type is a Where between two casts.
            (where,) = (each for each in proto.graph.node if each.output[0] == node.input[0])
            node.input[0] = where.input[1]
        bucket.session = open_session(proto)
        with pytest.raises((AssertionError, *REFUSALS)):
            sweep(MASKED[name], bucket, original, ranges)


@pytest.mark.parametrize("name", MOVED)
def test_the_true_sizes_are_needed(name):
    bucket, original, ranges = prepared(MOVED[name])
    proto = ir.to_proto(bucket.specialised.model)
    full = bucket.specialised.fit(bucket.shapes).sizes
    proto.graph.initializer.append(ir.to_proto(ir.tensor(np.array(full), name="full")))
    for node in proto.graph.node:
        node.input[:] = ["full" if each == "headrace.sizes" else each for each in node.input]
    bucket.session = open_session(proto)
    with pytest.raises((AssertionError, *REFUSALS)):
        sweep(MOVED[name], bucket, original, ranges)


@pytest.mark.parametrize(
    ("body", "masks"),
    [
        ("p = ReduceSum(x, one); q = ReduceL2(x, one); y = Add(p, q)", 1),
        ("p = Softmax(x); r = Relu(p); q = Transpose(r); y = MatMul(p, q)", 1),
        ("p = Softmax(x); e = Exp(p); y = ReduceSum(e, one)", 2),
        ("p = Softmax(x); y = ReduceSum(p, zero)", 2),
        ("p = Softmax(x); y = ReduceMin(p, one)", 2),
    ],
)
def test_a_mask_that_changes_nothing_is_left_out(body, masks):
    bucket, original, ranges = prepared(model := case(body))
    assert bucket.specialised.masks == masks
    assert not sweep(model, bucket, original, ranges)[1]


@pytest.mark.parametrize(("op", "pads"), [("Conv", [0, 0]), ("Conv", [2, 0]), ("ConvTranspose", [0, 2])])
def test_a_convolution_that_a_gpu_may_do_by_a_transform_never_sees_the_padding(op, pads):
    assert prepared(conv(f"pads={pads}", op=op))[0].specialised.masks == 1


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (case("y = NonZero(x)"), "NonZero 'y' has no mask rule"),
        (case("y = ArgMax<axis=1, select_last_index=1>(x)"), "ArgMax 'y' takes the last of equal rows"),
        (case("y = ReduceMean(x, one)", "int32[B,T] x"), "ReduceMean 'y' averages integers along it"),
        (case("y = Softmax(x)", opset=8), "Softmax 'y' needs a mask, which opset 8 cannot express"),
        (case("y = Reshape(x, s)", "float[B,T] x, int64[2] s"), "Reshape 'y' takes a size from a tensor's values"),
    ],
)
def test_what_cannot_be_masked_is_named(model, reason):
    with pytest.raises(Unsupported, match=reason):
        prepared(model)
    assert study(ir.from_proto(model), named_shapes(model, SAMPLE)).axes[1].no_rule == reason
