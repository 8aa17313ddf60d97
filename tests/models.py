"""Small models written as text, and the engine's plain result that every route must give."""

import numpy as np
import onnx.parser
import onnxruntime as ort

import headrace as hr


def model(graph, opset=18, **weights):
    """`graph` is ONNX text, from the inputs' bracket on."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1]> g '
    proto = onnx.parser.parse_model(header + graph)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return proto.SerializeToString()


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def add_one(source="x", target="y"):
    return model(f"(float[n, 4] {source}) => (float[n, 4] {target}) {{ {target} = Add({source}, one) }}", one=ONE)


ONE = np.float32(1)
GEMM = model("(float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b) }", w=floats(4, 3), b=floats(3, seed=1))
DEPTHWISE = model(
    "(float[n, 4, 8, 8] x) => (float[n, 4, 6, 6] y) { y = Conv<group = 4>(x, w, b) }", w=floats(4, 1, 3, 3), b=floats(4)
)
EXACT = {"use_tf32": 0}


def open_session(source, device, **keywords):
    """On the staged routes, even on a CPU device, and at full precision, so that routes can be compared closely."""
    first = device[0] if isinstance(device, list | tuple) else device
    options = {"intra_op_num_threads": 1} | ({} if first.driver.is_host else EXACT)  # idle pools would spin
    return hr.Session(source, device, **{"graphs": True, "cold": "device", "options": options} | keywords)


def plain(source, device=None):
    """ONNX Runtime's own run, as a function from a feed to its results."""
    on_gpu = device is not None and not device.driver.is_host
    providers = [("CUDAExecutionProvider", EXACT)] * on_gpu + ["CPUExecutionProvider"]
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(source, options, providers)
    assert ("CUDAExecutionProvider" in session.get_providers()) == on_gpu
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def assert_same(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        value = actual[name].numpy() if isinstance(actual[name], hr.Tensor) else actual[name]
        assert value.flags.c_contiguous
        if (value.dtype, value.shape) == (wanted.dtype, wanted.shape) and np.array_equal(value, wanted):
            continue  # the usual case, which NumPy's assertion is slow to confirm
        scale = tolerance * max(1, np.abs(np.nan_to_num(wanted.astype(np.float64))).max(initial=0))
        np.testing.assert_allclose(value, wanted, rtol=0, atol=scale, strict=True, err_msg=name)


def counted(session, action):
    """How much each of the session's counts grew."""
    before = session.stats()
    action()
    return {name: count - before[name] for name, count in session.stats().items() if not name.endswith("_us")}


def filled(number, rows=2):
    """A feed for `add_one`."""
    return {"x": np.full((rows, 4), number, np.float32)}


def is_right(results, number):
    """Whether these are the results of `add_one` on `filled(number)`."""
    return (results["y"] == number + 1).all()


def lane_streams(session, built=False):
    """The streams that the session's requests run on; if `built`, without that of the cold route."""
    buckets = [*session.router.table.built, *[session.router.scheduler.any_shape] * (not built)]
    return list(dict.fromkeys(program.lane.stream for bucket in buckets for program in bucket.programs))


def x(*shape, seed=0):
    return {"x": floats(*shape, seed=seed)}


def repeat(session, source, feeds, times=3):
    """Each feed several times, with its builds done in between."""
    engine = plain(source)
    for feed in feeds:
        for _ in range(times):
            assert_same(session.run(feed), engine(feed))
            session.warmup()
