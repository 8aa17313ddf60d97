"""A small model for each rule. Every named dimension is padded."""

from tests.specialise.oracle import floats, ints, parse, size, weights

ROWS, SEQUENCE, SIGNAL, IMAGE = "float[B,T] x", "float[B,T,4] x", "float[B,2,T] x", "float[1,2,H,W] x"
PAIR = "float[B,T] x, float[B,U] u"
SIZES = size("b", "x", 0) + size("t", "x", 1) + "".join(ints(*each) for each in [("zero", 0), ("one", 1), ("two", 2)])
SIZES += ints("four", 4) + ints("rest", -1) + ints("end", 2**62) + "n = Squeeze(t);"
SCALARS = "".join(f"s{n} = Constant<value_int={n}>();" for n in (0, 1, 2))
QUANTIZED = "s = Constant<value_float=0.05>(); z = Constant<value = uint8 {120}>(); q = QuantizeLinear(x, s, z);"
KERNEL = "k = Constant<value = uint8[1,2,3] {1,200,30,4,250,6}>();"
MS = "com.microsoft."


def case(body, inputs=ROWS, outputs="y", opset=18):
    return parse(f"{SIZES if opset >= 15 else ''} {SCALARS if opset >= 15 else ''} {body}", inputs, outputs, opset)


def conv(attributes, taps=3, op="Conv"):
    return case(f"{weights('k', 2, 2, taps)} {weights('bias', 2)} y = {op}<{attributes}>(x, k, bias)", SIGNAL)


def recurrent(op, direction, outputs, lengths=""):
    gates, sides = {"LSTM": 12, "GRU": 9, "RNN": 3}[op], 1 + (direction == "bidirectional")
    cell = weights("w", sides, gates, 4) + weights("r", sides, gates, 3) + weights("bias", sides, 2 * gates)
    call = f'{op}<hidden_size=3, direction="{direction}">(x, w, r, bias, {lengths}, h)'
    body = f"{cell} {', '.join(outputs.split())} = {call}"
    body = "lengths = Div(given, given);" * bool(lengths) + body
    return case(body, f"float[T,B,4] x, float[{sides},B,3] h" + ", int32[B] given" * bool(lengths), outputs)


def resize(mode, transform, target, rounding="round_prefer_floor", opset=18):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{transform}", nearest_mode="{rounding}"'
    if isinstance(target, float):
        return case(f"{floats('f', 1, 1, 1, target)} y = Resize<{attributes}>(x, , f)", "float[1,2,4,W] x", opset=opset)
    body = (
        f"{ints('lead', 1, 2, 4)} {size('m', 'u', 0)} s = Concat<axis=0>(lead, m); y = Resize<{attributes}>(x, , , s)"
    )
    return case(body, "float[1,2,4,W] x, float[U] u", opset=opset)


NORM = weights("scale", 4) + weights("shift", 4)
PACKED = f"{weights('w', 4, 12)} {weights('bias', 12)}"
KEYS = "float[B,T,4] x, float[B,U,4] u"
TABLES = weights("cos", 8, 1) + weights("sin", 8, 1)

TREE = (
    'nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"],'
    "nodes_values=[0.0,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],"
    "{0}_treeids=[0,0], {0}_nodeids=[1,2], {0}_ids=[0,1], {0}_weights=[0.3,0.8]"
)

COUNTERS = (
    f"{ints('front', 0)} {ints('back', 1)} count = Squeeze(b); rows = Range(s0, count, s1); at = Range(s0, n, s1);"
    "down = Unsqueeze(rows, back); across = Unsqueeze(at, front);"
)
READ_IN_PLACE = {
    "mask read by flat index": case(
        f"{COUNTERS} w = {size('', 'u', 1)[3:]} first = Mul(down, w); i = Add(across, first); f = Reshape(u, rest);"
        "g = Gather(f, i); y = Add(x, g)",
        "float[B,T] x, float[B,T] u",
    ),
    "mask read by row and column": case(
        f"{COUNTERS} s = Shape(x); e = Expand(down, s); f = Expand(across, s); p = Unsqueeze(e, two);"
        "q = Unsqueeze(f, two); i = Concat<axis=2>(p, q); g = GatherND(u, i); y = Add(x, g)",
        "float[B,T] x, float[B,T] u",
    ),
}

MASKED = {
    **{
        f"Reduce{kind}": case(f"y = Reduce{kind}(x, one)")
        for kind in ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
    },
    "ReduceLogSum": case("a = Exp(x); y = ReduceLogSum(a)"),
    "ReduceMax of integers": case("y = ReduceMax(x, one)", "int32[B,T] x"),
    "ReduceMax of int8": case("y = ReduceMax(x, one)", "int8[B,T] x"),
    "ReduceMin of booleans": case("y = ReduceMin(x, one)", "bool[B,T] x", opset=20),
    "ReduceMean in fp16": case("y = ReduceMean(x)", "float16[B,T] x"),
    "ReduceMean in opset 9": case("y = ReduceMean<axes=[1]>(x)", opset=9),
    "mean over merged axes": case("f = Flatten<axis=0>(x); y = ReduceMean(f)"),
    **{op: case(f"y = {op}<axis=1>(x)") for op in ["ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax"]},
    "Softmax in opset 11": case("y = Softmax<axis=0>(x)", opset=11),
    "LpNormalization": case("y = LpNormalization(x)"),
    "TopK": case("y, i = TopK(x, two)", outputs="y i"),
    "TopK of a size": case("y, i = TopK<largest=0>(x, t)", outputs="y i"),
    "CumSum backwards": case("y = CumSum<reverse=1>(x, s1)"),
    **{f"Global{kind}Pool": case(f"y = Global{kind}Pool(x)", IMAGE) for kind in ["Average", "Max", "Lp"]},
    "LRN": case("y = LRN<size=3, alpha=1.0>(x)", "float[1,C,2,2] x"),
    "LayerNormalization": case(f"{NORM} y = LayerNormalization<axis=1>(x, scale, shift)", SEQUENCE),
    "RMSNormalization": case(f"{NORM} y = RMSNormalization<axis=1>(x, scale)", SEQUENCE, opset=23),
    "InstanceNormalization": case(f"{weights('w', 2)} y = InstanceNormalization(x, w, w)", IMAGE),
    "GroupNormalization": case(
        f"{NORM} y = GroupNormalization<num_groups=2>(x, scale, shift)", "float[B,4,T] x", opset=21
    ),
    "group norm as exported": case(
        f"{weights('w', 2)} {ints('s', 0, 2, -1)} g = Reshape(x, s); i = InstanceNormalization(g, w, w);"
        "back = Shape(x); y = Reshape(i, back)",
        "float[1,4,H,W] x",
    ),
    "MatMul": case("p = Transpose(x); y = MatMul(x, p)"),
    "Gemm": case("y = Gemm<transA=1>(x, u)", PAIR),
    "Einsum": case('y = Einsum<equation="...t,...u->...u">(x, u)', PAIR),
    "attention": case("k = Transpose<perm=[0,2,1]>(u); a = MatMul(x, k); p = Softmax(a); y = MatMul(p, u)", KEYS),
    "Conv": conv("pads=[1,1]"),
    "Conv with a stride and a dilation": conv("pads=[0,2], strides=[2], dilations=[2]"),
    "Conv, SAME": conv('auto_pad="SAME_UPPER"', 2),
    "Conv in two dimensions": case(f"{weights('k', 1, 2, 3, 3)} y = Conv<pads=[1,1,1,1]>(x, k)", IMAGE),
    "ConvTranspose": conv("strides=[2], pads=[1,1], output_padding=[1]", op="ConvTranspose"),
    "ConvTranspose, SAME": conv('strides=[2], auto_pad="SAME_UPPER"', 4, "ConvTranspose"),
    "MaxPool": case("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", IMAGE),
    "MaxPool after Relu": case("r = Relu(x); y = MaxPool<kernel_shape=[3], pads=[1,1]>(r)", SIGNAL),
    "MaxPool rounding up": case(
        "y = MaxPool<kernel_shape=[1,3], strides=[1,2], ceil_mode=1, pads=[0,1,0,1]>(x)", IMAGE
    ),
    "AveragePool": case("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", IMAGE),
    "AveragePool with its padding": case(
        "y = AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(x)", SIGNAL
    ),
    "LpPool": case("y = LpPool<kernel_shape=[3], pads=[1,1]>(x)", SIGNAL),
    "Pad": case(f"{ints('p', 0, 1, 0, 2)} v = Constant<value_float=3.0>(); y = Pad(x, p, v)"),
    "Pad in opset 9": case("y = Pad<pads=[0,1,0,2], value=2.0>(x)", opset=9),
    "Gather from a table": case(f"{weights('w', 3, 2)} y = Gather(w, x)", "int64[B,T] x"),
    "GatherElements": case("y = GatherElements<axis=1>(x, i)", "float[B,3] x, int64[B,U] i"),
    "GatherND": case("y = GatherND<batch_dims=1>(x, i)", "float[B,3,2] x, int64[B,U,1] i"),
    "integer Div": case("y = Div(x, x)", "int64[B,T] x"),
    "DynamicQuantizeLinear": case("y, s, z = DynamicQuantizeLinear(x)", outputs="y s z"),
    "ConvInteger": case(f"{QUANTIZED} {KERNEL} y = ConvInteger<pads=[1,1]>(q, k, z)", SIGNAL),
    "QLinearConv": case(f"{QUANTIZED} {KERNEL} y = QLinearConv<pads=[1,1]>(q, s, z, k, s, z, s, z)", SIGNAL),
    "DynamicQuantizeMatMul": case(
        f"{QUANTIZED} k = Constant<value = uint8[4,1] {{1,200,30,4}}>(); y = {MS}DynamicQuantizeMatMul(x, k, s, z)",
        SEQUENCE,
    ),
    "LSTM's cell": recurrent("LSTM", "forward", "y last cell"),
    "LSTM's cell, both ways": recurrent("LSTM", "bidirectional", "y last cell"),
    "FusedConv": case(
        f'{weights("k", 2, 2, 3, 3)} y = {MS}FusedConv<pads=[1,1,1,1], activation="Relu">(x, k, , x)', IMAGE
    ),
    "FusedMatMul": case(f"y = {MS}FusedMatMul<transA=1, alpha=0.5>(x, u)", PAIR),
    "FusedMatMul with the batch second": case(
        f"y = {MS}FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x)", SEQUENCE
    ),
    "FusedGemm": case(f'y = {MS}FusedGemm<transA=1, activation="Relu">(x, u)', PAIR),
    "Attention": case("y = Attention<q_num_heads=2, kv_num_heads=2>(x, u, u)", KEYS, opset=23),
    "Attention with a mask": case("y = Attention(x, x, x, m)", "float[B,2,T,4] x, float[T,T] m", opset=23),
    "Microsoft's Attention": case(f"{PACKED} y = {MS}Attention<num_heads=2>(x, w, bias)", SEQUENCE),
    "MultiHeadAttention": case(f"y = {MS}MultiHeadAttention<num_heads=2>(x, u, u)", KEYS),
    "RotaryEmbedding": case(
        f"{TABLES} y = RotaryEmbedding(x, cos, sin, i)", "float[B,2,T,2] x, int64[B,T] i", opset=23
    ),
    "EmbedLayerNormalization": case(
        f"{NORM} {weights('words', 3, 4)} {weights('places', 8, 4)}"
        f"y, count = {MS}EmbedLayerNormalization(x, , words, places, , scale, shift, m)",
        "int32[B,T] x, int32[B,T] m",
        "y count",
    ),
}
"""Each of their masks is needed."""

MOVED = {
    "MultiHeadAttention with a cache": case(
        f"{weights('bias', 12)} y, k, v = {MS}MultiHeadAttention<num_heads=2>(x, x, x, bias, , , u, u)",
        "float[B,T,4] x, float[B,2,U,2] u",
        "y k v",
    ),
    "Attention with a cache": case(
        "y, k, v = Attention(x, x, x, , u, u)", "float[B,2,T,2] x, float[B,2,U,2] u", "y k v", 23
    ),
    "last of a Range": case("r = Range(s0, n, s1); l = Gather(r, rest); y = Slice(x, l, end, one)"),
    "size in fractions": case(
        f"{floats('h', 2.5)} f = Cast<to=1>(t); m = Min(f, h); c = Cast<to=7>(m); y = Mul(c, two)"
    ),
    "largest of a shape in floats": case(
        "s = Shape(x); f = Cast<to=1>(s); m = ReduceMax(f); k = Cast<to=7>(m); z = Expand(two, k); y = ReduceSum(z)"
    ),
    "shape written by ScatterND": case(
        "s = Shape(x); i = Unsqueeze(zero, zero); r = ScatterND(s, i, t); y = Mul(r, two)"
    ),
    "mask read across": case(
        f"{COUNTERS} first = Mul(across, b); i = Add(down, first); f = Reshape(x, rest); y = Gather(f, i)"
    ),
    "sequence along it": case(
        "r = Sub(t, one); s = Concat<axis=0>(r, one); q = SplitToSequence<axis=1>(x, s); p = SequenceAt(q, s0);"
        "m = SequenceInsert(q, p); y = ConcatFromSequence<axis=1>(m)"
    ),
    "Attention, causal": case(
        "y = Attention<is_causal=1>(x, x, x); z = Softmax<axis=2>(y)", "float[B,2,T,4] x", "z", 23
    ),
    "Microsoft's Attention, causal": case(
        f"{PACKED} z = {MS}Attention<num_heads=2, unidirectional=1>(x, w, bias); y = ReduceMax(z, one)", SEQUENCE
    ),
    "size as a number": case("f = Cast<to=1>(t); r = Sqrt(f); y = Div(x, r)"),
    "shape as an output": case("y = Shape(x); count = Size(x)", outputs="y count"),
    "last row": case("m = Neg(s1); y = Gather<axis=1>(x, m)"),
    "Gather along it": case("m = Sub(i, two); y = Gather<axis=1>(x, m)", "float[B,T] x, int64[U] i"),
    "Slice from the end": case("m = Neg(two); y = Slice(x, m, end, one)"),
    "Slice backwards": case("m = Neg(end); y = Slice(x, rest, m, one, rest)"),
    "Slice of a table between sizes": case(
        f"{weights('w', 16, 2)} {size('p', 'u', 1)} e = Add(p, t); y = Slice(w, p, e)", PAIR
    ),
    "Range from a size": case(f"{size('p', 'u', 1)} q = Squeeze(p); e = Add(q, n); y = Range(q, e, s1)", PAIR),
    "Trilu by a size": case("k = Sub(n, s2); y = Trilu(x, k)"),
    "Split": case("y, z = Split<axis=1, num_outputs=2>(x)", outputs="y z"),
    "Concat": case("y = Concat<axis=1>(x, u, x)", PAIR),
    "Tile": case("r = Concat<axis=0>(two, b); y = Tile(x, r)"),
    "flattened": case("y = Reshape(x, rest)"),
    "regrouped": case("s = Concat<axis=0>(t, b); y = Reshape(x, s)"),
    "split in two": case("s = Concat<axis=0>(b, two, rest); y = Reshape(x, s)"),
    **{
        f"Pad, {mode}": case(f'{ints("p", 0, 1, 0, 2)} y = Pad<mode="{mode}">(x, p)', opset=19)
        for mode in ["reflect", "edge", "wrap"]
    },
    "Pad by a size": case("p = Concat<axis=0>(zero, b, zero, one); y = Pad(x, p)"),
    "Pad to a multiple": case("m = Neg(t); e = Mod(m, four); p = Concat<axis=0>(zero, zero, zero, e); y = Pad(x, p)"),
    **{f"Conv, {mode} with a stride": conv(f'auto_pad="{mode}", strides=[2]') for mode in ["SAME_UPPER", "SAME_LOWER"]},
    **{
        f"{kind}Pool, SAME with a stride": case(
            f'y = {kind}Pool<kernel_shape=[3,3], strides=[2,1], auto_pad="SAME_UPPER">(x)', IMAGE
        )
        for kind in ["Max", "Average"]
    },
    **{
        f"Resize, {mode} by {scale}": resize(mode, "half_pixel", scale)
        for mode in ["linear", "cubic"]
        for scale in (2.0, 2.5)
    },
    "Resize, corners aligned": resize("linear", "align_corners", 2.0),
    **{
        f"Resize to a size, {mode}, {transform}": resize(mode, transform, "U", "floor")
        for mode in ["nearest", "linear", "cubic"]
        for transform in ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    },
    **{
        f"{op}, {way}": recurrent(op, way, "y last")
        for op in ["LSTM", "GRU", "RNN"]
        for way in ["forward", "reverse", "bidirectional"]
    },
    "ScatterND": case(
        "m = Neg(s1); r = Range(n, s0, m); i = Unsqueeze(r, one); v = Transpose(x); e = Add(t, one);"
        "s = Concat<axis=0>(e, b); d = ConstantOfShape(s); y = ScatterND(d, i, v)"
    ),
    "ScatterElements": case(
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)', "float[B,3] x, int64[B,U] i, float[B,U] u"
    ),
    "MatMulInteger": case(f"{QUANTIZED} p = Transpose(q); y = MatMulInteger(q, p, z, z)"),
    "QLinearMatMul": case(f"{QUANTIZED} p = Transpose(q); y = QLinearMatMul(q, s, z, p, s, z, s, z)"),
    "Microsoft's Attention with a mask": case(
        f"{PACKED} f = Cast<to=6>(m); y = {MS}Attention<num_heads=2>(x, w, bias, f)", f"{SEQUENCE}, bool[B,T] m"
    ),
    "Microsoft's RotaryEmbedding": case(
        f"{TABLES} y = {MS}RotaryEmbedding(x, i, cos, sin)", "float[B,2,T,2] x, int64[B,T] i"
    ),
    "LSTM with lengths": recurrent("LSTM", "bidirectional", "y last cell", "lengths"),
    "Resize to a size, as TensorFlow does": resize("nearest", "tf_half_pixel_for_nn", "U", "floor", 15),
    "SpaceToDepth of channels": case("y = SpaceToDepth<blocksize=2>(x)", "float[B,C,2,4] x"),
    **{
        f"DepthToSpace of channels, {mode}": case(
            f'j = Concat<axis=1>(x, x, x, x); d = CumSum(j, s1); y = DepthToSpace<blocksize=2, mode="{mode}">(d)',
            "float[B,C,2,W] x",
        )
        for mode in ["DCR", "CRD"]
    },
    "dilation as TensorFlow exports it": case(
        f"{weights('k', 2, 2, 1, 3)} {size('w', 'x', 3)} odd = Mod(w, two); {ints('before', 7, 0)}"
        "p = Pad(odd, before); e = Pad(x, p); a = Transpose<perm=[1,0,2,3]>(e); d = SpaceToDepth<blocksize=2>(a);"
        "f = Transpose<perm=[1,0,2,3]>(d); c = Conv<pads=[0,1,0,1]>(f, k);"
        " g = Transpose<perm=[1,0,2,3]>(c);"
        f"h = DepthToSpace<blocksize=2>(g); {ints('far', 2**31 - 1)} even = Sub(one, odd); all = Mul(even, far);"
        "stop = Sub(all, odd); y = Slice(h, zero, stop, rest)",
        "float[B,2,2,W] x",
    ),
    "Pad to a multiple and crop back": case(
        "m = Neg(t); e = Mod(m, four); p = Concat<axis=0>(zero, zero, zero, e); w = Pad(x, p); r = Softmax(w);"
        "y = Slice(r, zero, t, one)"
    ),
    "ReverseSequence": case(
        "m = Sub(i, s1); f = Mul(m, n); y = ReverseSequence<batch_axis=0, time_axis=1>(x, f)",
        "float[B,T] x, int64[B] i",
    ),
    **{
        f"GridSample, {outside}, corners {corners}": case(
            f'y = GridSample<padding_mode="{outside}", align_corners={corners}>(x, u)', f"{IMAGE}, float[1,U,8,2] u"
        )
        for outside in ["zeros", "border"]
        for corners in (0, 1)
    },
    "GridSample of one fixed row": case("y = GridSample<align_corners=1>(x, u)", "float[B,2,1,W] x, float[B,3,8,2] u"),
}
"""They read the true sizes on the device in other ways."""

FREE = {
    "column written by ScatterND": case(
        f"{COUNTERS} grid = Add(down, two); s = Shape(grid); c = Expand(two, s); p = Expand(down, s);"
        "a = Unsqueeze(p, rest); d = Unsqueeze(c, rest); i = Concat<axis=-1>(a, d); v = Unsqueeze(u, one);"
        "y = ScatterND(z, i, v)",
        "float[B,T] x, float[B,4,T] z, float[B,T] u",
    ),
    **READ_IN_PLACE,
    "sequence": case(
        "q = SplitToSequence<axis=2, keepdims=0>(x); p = SequenceAt(q, s1); e = SequenceEmpty();"
        "f = SequenceInsert(e, p); g = SequenceInsert(f, p, s0); y = ConcatFromSequence<axis=1, new_axis=1>(g)",
        SEQUENCE,
    ),
    "DFT of each row": case("y = DFT(x)", "float[B,4,1] x"),
    "elementwise": case(f"a = Relu(x); c = Greater(a, x); w = Where(c, a, x); y = {MS}QuickGelu(w)"),
    "CumSum": case("y = CumSum(x, s1)"),
    "Conv without padding": conv("strides=[2]"),
    "causal Conv with a stride": conv("pads=[2,0], strides=[2]"),
    "Conv of one tap": conv("strides=[1]", 1),
    "empty Slice with a step": case("e = Slice(x, two, one, one, two); y = Concat<axis=1>(e, x)"),
    "ConvTranspose without overlap": conv("strides=[2]", 2, "ConvTranspose"),
    "STFT": case("y = STFT(x, s1, , s2)", "float[B,T,1] x"),
    "Resize, nearest": resize("nearest", "asymmetric", 2.0, "floor"),
    "Resize to twice the size, in floats": case(
        f"{floats('f', 1, 2)} s = Shape(x); a = Cast<to=1>(s); m = Mul(a, f); l = Floor(m); c = Cast<to=7>(l);"
        "y = Resize(x, , , c)"
    ),
    "DepthToSpace": case("y = DepthToSpace<blocksize=2>(x)", "float[1,4,H,W] x"),
    "SpaceToDepth": case("y = SpaceToDepth<blocksize=2>(x)", IMAGE),
    "rows and time merged and split again": case(
        f"{weights('w', 4, 4)} s = Concat<axis=0>(rest, four); f = Reshape(x, s); g = Gemm(f, w);"
        "back = Shape(x); y = Reshape(g, back)",
        SEQUENCE,
    ),
    "heads merged into the batch": case(
        "s = Concat<axis=0>(t, b, two, two); p = Transpose<perm=[1,0,2]>(x); h = Reshape(p, s); bh = Mul(b, two);"
        "m = Concat<axis=0>(t, bh, two); q = Reshape(h, m); f = Concat<axis=0>(rest, four); o = Reshape(q, f);"
        "back = Shape(p); y = Reshape(o, back)",
        SEQUENCE,
    ),
    "Slice over the whole batch": case("y = Slice(x, zero, b)"),
    "Slice from the front": case("y = Slice(x, one, rest, one)"),
    "position table": case(f"{weights('w', 1, 4)} p = Slice(w, zero, t, one); y = Add(x, p)"),
    "causal mask": case("s = Concat<axis=0>(t, t); o = ConstantOfShape<value = float[1] {1}>(s); y = Trilu(o)"),
    "Range": case("r = Range(s0, n, s1); f = Cast<to=1>(r); y = Add(x, f)"),
    "EyeLike": case("y = EyeLike(x)"),
    "class token": case(
        f"{weights('w', 1, 1, 4)} s = Concat<axis=0>(b, one, one); e = Expand(w, s); y = Concat<axis=1>(e, x)", SEQUENCE
    ),
    "OneHot": case(f"{floats('v', 0, 1)} y = OneHot(x, four, v)", "int64[B,T] x"),
    "quantized": case(f"{QUANTIZED} a = {MS}QLinearAdd(q, s, z, q, s, z, s, z); y = DequantizeLinear(a, s, z)"),
    "fused layers": case(
        f"{NORM} g = {MS}BiasGelu(x, shift); f = {MS}FastGelu(g); l = SimplifiedLayerNormalization(f, scale);"
        f"k = {MS}SkipLayerNormalization(l, x, scale, shift);"
        f'y, "", "", z = {MS}SkipSimplifiedLayerNormalization(k, x, scale)',
        SEQUENCE,
        "y z",
    ),
    "MatMulNBits": case(
        f"k = Constant<value = uint8[1,1,8] {{1,200,30,4,250,6,7,99}}>(); {floats('s', 0.1)}"
        f"y = {MS}MatMulNBits<K=16, N=1, bits=4, block_size=16>(x, k, s)",
        "float[B,T,16] x",
    ),
    "Resize as TensorFlow does": resize("nearest", "tf_half_pixel_for_nn", 3.0, "floor", 15),
    "layer norm as Keras exports it": case(
        "s = Concat<axis=0>(one, rest, four); r = Reshape(x, s); a = Concat<axis=0>(zero, two);"
        "lead = Concat<axis=0>(b, t); count = ReduceProd<noop_with_empty_axes=1>(lead, zero);"
        "o = ConstantOfShape<value = float[1] {1}>(count); m = ReduceMean<keepdims=0>(r, a);"
        "v = ReduceSumSquare<keepdims=0>(r, a); z = BatchNormalization(r, o, o, m, v); back = Shape(x);"
        "y = Reshape(z, back)",
        SEQUENCE,
    ),
    "STFT with no axis for the complex part": case("y = STFT(x, s1, , s2)"),
    "DFT of each frame": case("y = DFT<axis=2, onesided=1>(x)", "float[B,T,4,1] x"),
    "Range of centres": case(
        "h = Constant<value_float=0.5>(); o = Constant<value_float=1.0>(); f = Cast<to=1>(n); r = Range(h, f, o);"
        "y = Add(x, r)"
    ),
    "Range in tenths": case(
        "z = Constant<value_float=0.0>(); d = Constant<value_float=0.1>(); f = Cast<to=1>(n); m = Mul(f, d);"
        "y = Range(z, m, d)"
    ),
    "trees that regress": case(
        f"y = ai.onnx.ml.TreeEnsembleRegressor<{TREE.format('target')}, n_targets=2>(x)", "float[B,2] x"
    ),
    "trees that classify": case(
        f"y, p = ai.onnx.ml.TreeEnsembleClassifier<{TREE.format('class')}, classlabels_int64s=[4,5]>(x)",
        "float[B,2] x",
        "y p",
    ),
}
"""They need neither a mask nor a true size."""
