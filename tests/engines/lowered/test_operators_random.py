"""Operators with many attributes, at seeded random settings, against ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest

from headrace.backends.lowered.supported import missing
from tests.engines.lowered.reference import DEVICES, assert_as_engine, one_node
from tests.specialise.oracle import REFUSALS, open_session

CASES = 60
MS = "com.microsoft."


class Draw:
    """Short ways to draw."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def ints(self, least, most, *shape):
        return self.rng.integers(least, most + 1, shape)

    def list(self, least, most, count):
        return self.ints(least, most, count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def maybe(self, value):
        return self.one(value, None)

    def window(self, rank, most_pad=2):
        padding = self.one({"auto_pad": self.one("SAME_UPPER", "SAME_LOWER", "VALID")}, *[{"pads": None}] * 2)
        if "pads" in padding:
            pads = self.list(0, most_pad, 2 * rank)
            padding = {"pads": self.one(pads, pads[:rank] * 2), "dilations": self.maybe(self.list(1, 2, rank))}
        return padding | {"strides": self.list(1, 3, rank)}


def conv(d):
    rank, group, depth, filters = d.int(1, 3), d.int(1, 3), d.int(1, 2), d.int(1, 2)
    w = d.floats(group * filters, depth, *d.list(1, d.one(1, 3, 3), rank))
    inputs = [d.floats(2, group * depth, *d.list(3, 8, rank)), w, d.maybe(d.floats(len(w)))]
    return one_node("Conv", inputs, group=group, **d.window(rank))


def conv_transpose(d):
    rank, group = d.int(1, 2), d.int(1, 2)
    x, w, window = (
        d.floats(2, 2 * group, *d.list(2, 5, rank)),
        d.floats(2 * group, 3, *d.list(1, 4, rank)),
        d.window(rank),
    )
    extra = d.one({}, {"output_padding": [d.int(0, stride - 1) for stride in window["strides"]]})
    if "pads" in window and not d.int(0, 3):
        extra = {"output_shape": [n * stride for n, stride in zip(x.shape[2:], window["strides"], strict=True)]}
    return one_node("ConvTranspose", [x, w, d.maybe(d.floats(3 * group))], group=group, **window, **extra)


def pool(d):
    rank, op = d.int(1, 3), d.one("MaxPool", "AveragePool", "AveragePool", "LpPool")
    extra = {
        "MaxPool": {"outputs": d.int(1, 2), "storage_order": d.int(0, 1)},
        "AveragePool": {"count_include_pad": d.int(0, 1)},
        "LpPool": {"p": d.int(1, 3)},
    }[op]
    x, kernel = d.floats(2, 2, *d.list(5, 9, rank)), d.list(1, 3, rank)
    return one_node(op, [x], kernel_shape=kernel, ceil_mode=d.int(0, 1), **d.window(rank, 1), **extra)


def resize(d):
    mode, x = d.one("nearest", "linear", "cubic"), d.floats(1, 2, *d.list(1, 9, 2))
    scales = np.array([1, 1, *(d.one(0.5, 0.7, 1, 1.5, 2, 3, 4) for _ in "hw")], np.float32)
    how = d.one("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    return one_node(
        "Resize",
        [x, None, *d.one([scales], [None, np.array([1, 2, *d.list(1, 12, 2)])])],
        mode=mode,
        coordinate_transformation_mode=how,
        nearest_mode=d.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        exclude_outside=d.int(0, mode == "cubic"),
        antialias=d.int(0, mode != "nearest" and how == "half_pixel"),
    )


def upsample(d):
    scales = np.array([1, 1, *(d.one(1, 1.5, 2, 3) for _ in "hw")], np.float32)
    return one_node("Upsample", [d.floats(1, 2, 3, 5), scales], opset=9, mode=d.one("nearest", "linear"))


def pad(d):
    rank, mode = d.int(1, 4), d.one("constant", "reflect", "edge", "wrap")
    x = (d.floats(*d.list(3, 6, rank)) * 9).astype(d.one(np.float32, np.int64))
    inputs = [x, d.ints(-1, 3, 2 * rank), d.maybe(x.dtype.type(7))]
    return one_node("Pad", inputs, fed=d.one((0,), (0, 1, 2)), mode=mode)


def slice_(d):
    axes = d.rng.permutation(3)[: d.int(1, 3)] - d.one(0, 3)
    starts, ends = ([d.one(*range(-7, 8), 2**63 - 1, -(2**63), 2**31 - 1) for _ in axes] for _ in "se")
    steps = [d.one(1, 1, 2, -1, -3, 2**40) for _ in axes]
    return one_node("Slice", [d.floats(*d.list(1, 6, 3)), starts, ends, axes, steps], fed=d.one((0,), (1,)))


def reduce(d):
    op = d.one("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    x = (d.floats(*d.list(1, 3, 3)) * 2).astype(d.one(np.float32, np.float64, *[np.int32] * (op != "LogSumExp")))
    return one_node(f"Reduce{op}", [x, d.rng.permutation(3)[: d.int(0, 3)]], keepdims=d.int(0, 1))


def recurrent(d):
    op, direction = d.one("RNN", "GRU", "LSTM"), d.one("forward", "reverse", "bidirectional")
    ways, gates, steps = 1 + (direction == "bidirectional"), {"RNN": 4, "GRU": 12, "LSTM": 16}[op], d.int(1, 5)
    inputs = [d.floats(steps, 3, 2), d.floats(ways, gates, 2), d.floats(ways, gates, 4) / 2]
    inputs += map(d.maybe, [d.floats(ways, 2 * gates), d.ints(0, steps, 3).astype(np.int32), d.floats(ways, 3, 4)])
    extra = {"linear_before_reset": d.int(0, 1)} if op == "GRU" else {}
    if op == "LSTM":
        inputs += [d.maybe(d.floats(ways, 3, 4)), d.one(None, None, d.floats(ways, 12))]
        extra = {"input_forget": d.one(0, 0, 1), "outputs": 3}
    extra = {"outputs": 2, "clip": d.one(None, None, 0.8)} | extra
    return one_node(op, inputs, fed=(0, 4, 5, 6), hidden_size=4, direction=direction, **extra)


def einsum(d):
    sizes = dict(zip("abcde", d.list(1, 3, 5), strict=True))
    terms = ["".join(d.rng.permutation(list(sizes))[: d.int(1, 4)]) for _ in range(d.int(1, 3))]
    result = "".join(d.rng.permutation(sorted(set("".join(terms))))[: d.int(0, 3)])
    operands, dots = [d.floats(*map(sizes.get, term)) for term in terms], d.one("", "...")
    operands = [np.stack([x, -x]) for x in operands] if dots else operands
    return one_node("Einsum", operands, equation=",".join(dots + t for t in terms) + d.one("", f"->{dots}{result}"))


def suppression(d):
    boxes, scores = np.abs(d.floats(2, 30, 4)), d.floats(2, 3, 30).round(1)
    limits = [d.ints(0, 20, 1), np.float32([d.one(0, 0.2, 0.6)]), d.maybe(np.float32([d.one(0.3, 9)]))]
    return one_node("NonMaxSuppression", [boxes, scores, *limits], fed=(0, 1), center_point_box=d.int(0, 1))


def roi_align(d):
    corners = d.floats(4, 2) * 3 + 2
    regions = np.concatenate([corners, corners + np.abs(d.floats(4, 2)) * 6], 1)
    settings = {"sampling_ratio": d.int(0, 2), "output_height": 2, "output_width": 3, "spatial_scale": d.one(1.0, 0.5)}
    how = d.one("half_pixel", "output_half_pixel")
    inputs = [d.floats(2, 3, 6, 7), regions, d.ints(0, 1, 4)]
    return one_node("RoiAlign", inputs, fed=(0, 1, 2), coordinate_transformation_mode=how, **settings)


def key_mask(d, queries, keys):
    flags = (d.ints(0, 3, 2, queries, keys) > 0) | (np.arange(keys) == 0)
    return d.one(None, *(mask.astype(np.int32) for mask in (d.ints(1, keys, 2), flags[:, 0], flags)))


def packed_attention(d):
    length, past, head = d.int(1, 4), d.one(0, 3), d.one(4, 8)
    added = None if past else d.maybe(d.floats(d.int(1, 2), 2, length, length))
    inputs = [d.floats(2, length, 6), d.floats(6, 6 * head) / 2, d.floats(6 * head), key_mask(d, length, past + length)]
    inputs += [d.floats(2, 2, 2, past, head) if past else None, added]
    settings = {"num_heads": 2, "unidirectional": d.int(0, 1), "scale": d.maybe(0.3)}
    return one_node(MS + "Attention", inputs, 1 + bool(past), fed=(0, 3, 4, 5), **settings)


def multi_head_attention(d):
    queries, past, head, causal = d.int(1, 4), d.one(0, 3), d.one(4, 8), d.int(0, 1)
    keys = queries if causal else d.int(1, 4)
    inputs = [d.floats(2, n, 2 * head) for n in (queries, keys, keys)]
    inputs += [d.maybe(d.floats(6 * head)), key_mask(d, queries, past + keys)]
    inputs += [
        d.maybe(d.floats(1, 2, queries, past + keys)),
        *(d.floats(2, 2, past, head) for _ in range(2 * bool(past))),
    ]
    settings = {"num_heads": 2, "unidirectional": causal}
    return one_node(MS + "MultiHeadAttention", inputs, 3 if past else 1, fed=(0, 1, 2, 4, 6, 7), **settings)


def group_query_attention(d):
    batch, length, past, shared = d.one((2, 1, 4, 2), (2, 1, 4, 1), (1, 3, 2, 2), (2, 4, 0, 2), (1, 1, 0, 4))
    parts = [d.floats(batch, length, heads * 16) for heads in (4, shared, shared)]
    inputs = d.one(parts, [np.concatenate(parts, 2), None, None])
    last = np.full(batch, past + length - 1, np.int32)
    last[1:] -= d.int(0, past)
    room = past + d.one(0, length + 2)
    inputs += [*(d.floats(batch, shared, room, 16) for _ in "kv"), last, np.int32(past + length)]
    rotates = d.int(0, 1)
    inputs += [d.floats(12, 8) / 2 for _ in range(2 * rotates)]
    settings = {"do_rotary": rotates, "rotary_interleaved": d.int(0, 1), "softcap": d.maybe(2.0)}
    settings |= {"num_heads": 4, "kv_num_heads": shared, "local_window_size": d.one(-1, 1, 2)}
    return one_node(MS + "GroupQueryAttention", inputs, 3, fed=range(6), **settings)


def rotary(d):
    pairs, x = d.one(2, 4), d.one(d.floats(2, 3, 16), d.floats(2, 2, 3, 8))
    inputs = [x, d.one(d.ints(0, 5, 1), d.ints(0, 8, 2, 3)), d.floats(9, pairs), d.floats(9, pairs)]
    partly = {"num_heads": 2, "rotary_embedding_dim": 4} if pairs == 2 else {}
    return one_node(MS + "RotaryEmbedding", inputs, fed=(0, 1), interleaved=d.int(0, 1), **partly)


def fused(d):
    x, row, flags = d.floats(2, 2, 8), lambda: d.floats(8), {name: d.int(0, 1) for name in ("transA", "transB")}
    ids, square = d.ints(0, 1, 2, 3).astype(np.int32), d.floats(3, 3, 3, 3)
    tables = [d.floats(5, 8), d.floats(4, 8), d.floats(2, 8), row(), row()]
    activation, parameters = d.one(("Relu", None), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4]), ("Tanh", None))
    weights = d.ints(-99, 99, 8, 4).astype(np.int8) // 2
    op, inputs, settings = d.one(
        ("BiasGelu", [x, row()], {}),
        ("FastGelu", [x, d.maybe(row())], {}),
        ("QuickGelu", [x], {"alpha": d.maybe(1.0)}),
        ("SkipLayerNormalization", [x, d.floats(2, 2, 8), row(), d.maybe(row()), d.maybe(row())], {}),
        ("SkipSimplifiedLayerNormalization", [x, d.floats(1, 2, 8), row(), d.maybe(row())], {"epsilon": 0.1}),
        ("EmbedLayerNormalization", [ids * 3, ids, *tables, d.maybe(-np.sort(-ids)), d.maybe(ids)], {"outputs": 3}),
        ("FusedMatMul", [square, square.T], flags | {"alpha": 0.5, "transBatchA": d.int(0, 1), "transBatchB": 1}),
        ("FusedGemm", [square[0, 0]] * 3, flags | {"activation": "LeakyRelu", "activation_alpha": 0.3, "beta": 2.0}),
        ("FusedConv", [square, square, row()[:3]], {"activation": activation, "activation_params": parameters}),
        ("DynamicQuantizeMatMul", [x, weights, np.abs(row()[:4]), None, d.maybe(row()[:4])], {}),
    )
    return one_node(MS + op, inputs, **settings)


MAKERS = [conv, conv_transpose, pool, resize, upsample, pad, slice_, reduce, recurrent, einsum, suppression, roi_align]
MAKERS += [packed_attention, multi_head_attention, group_query_attention, rotary, fused]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("make", MAKERS)
def test_random_settings(make, where):
    compared, wrong = 0, []
    for seed in range(CASES):
        proto, feed = make(Draw(seed))
        try:
            expected = open_session(proto).run(None, feed)
        except REFUSALS:
            continue
        if missing(ir.from_proto(proto)) is None:
            compared += 1
            try:
                assert_as_engine(proto, feed, expected, where)
            except Exception as error:
                wrong.append(f"seed {seed}: {ir.from_proto(proto).graph[0]} {' '.join(str(error).split()):.200}")
    assert not wrong, "\n".join(wrong)
    assert compared > CASES / 2
