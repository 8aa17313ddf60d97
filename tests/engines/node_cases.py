"""The ONNX standard's node tests, and whether one gives the same outcome through a session as through the engine."""

import ctypes
import warnings
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

import headrace as hr
from tests.models import EXACT, counted, model, open_session

ROUTES = {"replays": "replay", "eager_runs": "eager", "plain_runs": "plain", "cold_runs": "cold"}
_TOLERANCE_BY_ITEMSIZE = {2: 1e-2, 4: 1e-5, 8: 1e-12}  # a GPU may add in another order
_OTHER_LIBRARY = 20  # each approximates functions such as erf in its own way
LOWERED = ", on PyTorch"


class Case(NamedTuple):
    name: str
    model: bytes
    feed: dict


class Outcome(NamedTuple):
    route: str
    detail: str = ""


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        tests = collect_testcases(None)
    cases = []
    for test in tests:
        ((inputs, _),) = test.data_sets
        feed = {declared.name: _as_array(value) for declared, value in zip(test.model.graph.input, inputs, strict=True)}
        cases.append(Case(test.name, _restamped(test.model).SerializeToString(), feed))
    return sorted(cases, key=lambda case: "_expanded" in case.name)  # a run that is cut short loses only repeats


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _restamped(proto):
    """The standard runs ahead of the engine, and most operators mean the same under an older stamp."""
    while not _knows(proto.ir_version, 18):
        proto.ir_version -= 1
    for opset in proto.opset_import:
        while opset.domain == "" and opset.version > 18 and not _knows(9, opset.version):
            opset.version -= 1
    return proto


@cache
def _knows(ir_version, opset):
    proto = onnx.load_model_from_string(model("(float x) => (float y) { y = Neg(x) }", opset))
    proto.ir_version = ir_version
    return not isinstance(_attempt(Plain, proto.SerializeToString()), Exception)


def _attempt(action, *arguments):
    try:
        return action(*arguments)
    except Exception as error:
        return error


class Plain:
    """ONNX Runtime alone. Its `run` takes only NumPy's own types, so others go as its values."""

    def __init__(self, source, gpu=None):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        providers = [("CUDAExecutionProvider", EXACT | {"device_id": gpu})] * (gpu is not None)
        self.session = ort.InferenceSession(
            source, options, [*providers, "CPUExecutionProvider"], enable_fallback=False
        )
        self.outputs = {output.name: output.type for output in self.session.get_outputs()}

    def __call__(self, feed):
        if "tensor(bfloat16)" in self.outputs.values():
            values = self.session.run_with_ort_values(None, {name: _ort_value(array) for name, array in feed.items()})
            results = map(_bits_as_array, values)
        else:
            results = self.session.run(None, _wrapped(feed))
        return dict(zip(self.outputs, results, strict=True))


def _wrapped(feed, keep=None):
    def is_exotic(value):
        return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2 and value.dtype.name != keep

    return {name: _ort_value(value) if is_exotic(value) else value for name, value in feed.items()}


def _ort_value(array):
    tensor = onnx.numpy_helper.from_array(array)  # which packs the types that are narrower than a byte
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), value.tensor_size_in_bytes()))
    return value


def _bits_as_array(value):
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(bits, onnx.helper.tensor_dtype_to_np_dtype(value.element_type())).reshape(value.shape())


def _other(value, kinds):
    if isinstance(value, list):
        return [_other(item, kinds) for item in value]
    if not isinstance(value, np.ndarray) or (kind := _kind(value)) not in kinds:
        return value
    flipped = np.flip(value)
    if kind == "f":
        return np.array(flipped * 0.75, value.dtype, order="C")
    if kind == "b":
        return np.array(~value)
    return np.array(flipped if value.size > 1 else flipped // 2 + (flipped == 1), value.dtype, order="C")


def _kind(array):
    return "f" if array.dtype.name == "bfloat16" else array.dtype.kind if array.dtype.isbuiltin != 2 else "V"


def _other_feed(case):
    """Integers change only if the CPU accepts them, since a GPU does not check indices."""
    feed = {name: _other(value, "fbiu") for name, value in case.feed.items()}
    with suppress(Exception):
        if any(isinstance(value, np.ndarray) and _kind(value) in "biu" for value in feed.values()):
            Plain(case.model)(feed)
            return feed
    return {name: _other(value, "f") for name, value in case.feed.items()}


def run_plain(case, device):
    """The feeds, and for each the engine's results or its error."""
    feeds = [case.feed, case.feed, _other_feed(case), case.feed]
    ort.set_seed(0)
    plain = _attempt(Plain, case.model, None if device.driver.is_host else device.driver.index)
    first = plain if isinstance(plain, Exception) else _attempt(plain, feeds[0])
    if isinstance(first, Exception):
        return [(feeds[0], first)]
    return [(feeds[0], first), *((feed, _attempt(plain, feed)) for feed in feeds[1:])]


def _defined(case, results):
    """The engine returns a byte for each 4-bit value, packs them into the first half, and leaves the rest unwritten."""
    if isinstance(results, Exception):
        return results
    outputs = onnx.load_model_from_string(case.model).graph.output
    packed = {value.name for value in outputs if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT4E2M1}
    return results | {name: results[name].ravel()[: results[name].size // 2] for name in packed}


def judge(case, device, runs, engine="auto"):
    """The first run is cold. Promotion may not use up any of the numbers that the engine's random operators draw."""
    (first, expected), *later = [(_wrapped(feed, keep="bfloat16"), _defined(case, got)) for feed, got in runs]
    ort.set_seed(0)
    options = {"intra_op_num_threads": 1} | ({} if device.driver.is_host else EXACT)
    session = _attempt(lambda: open_session(case.model, device, options=options, engine=engine))
    check = partial(_assert_same, slack=1 if engine == "auto" else _OTHER_LIBRARY)
    if isinstance(session, Exception):
        check(session, expected, "loading")
        return Outcome("refused by both")
    followed_cpu = []
    with session:
        cold = _defined(case, _attempt(session.run, first))
        check = _assert_alike if "fresh seeds" in session.explain() else check
        if engine != "auto" and not device.driver.is_host and later:
            check = partial(_as_either_provider, check, case, runs, followed_cpu)
        check(cold, expected, "the cold run")
        if not later:
            return Outcome("refused by both")
        session.warmup(first)

        def run_promoted():
            for (feed, results), label in zip(
                later, ["promoted", "other values", "the first values again"], strict=True
            ):
                check(_defined(case, _attempt(session.run, feed)), results, label)

        counts = counted(session, run_promoted)
        route = " and ".join(route for count, route in ROUTES.items() if counts[count])
        explained = " ".join(session.explain().splitlines()[1:])
        is_lowered = engine == "torch" and "ONNX Runtime" not in explained
        is_odd = "cold" in route or "build failed" in explained or (session.router.traits.rivals and not is_lowered)
        route = "as the engine's CPU kernels: " * bool(followed_cpu) + route
        return Outcome(route + LOWERED * is_lowered, explained if is_odd else "")


def _as_either_provider(check, case, runs, followed_cpu, actual, expected, where):
    """Where ONNX Runtime's GPU kernels disagree with its CPU kernels, another engine can follow only one of them."""
    try:
        check(actual, expected, where)
    except AssertionError:
        feed = runs[2 if where == "other values" else 0][0]
        check(actual, _defined(case, Plain(case.model)(feed)), where)
        followed_cpu.append(where)


def _assert_alike(actual, expected, where):
    """For noise that Headrace draws itself. The standard's only cases of that are Bernoulli's."""
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), where
        assert set(actual[name].ravel()) <= {0, 1}, where


def _assert_same(actual, expected, where, slack=1):
    if isinstance(expected, Exception):
        assert isinstance(actual, hr.HeadraceError), f"{where}: {actual!r:.200}, but the engine raises {expected!r}"
        return
    assert type(actual) is type(expected), f"{where}: {actual!r:.400}, but the engine gives {type(expected).__name__}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{where}: names {list(actual)}, not {list(expected)}"
        for name in expected:
            _assert_same(actual[name], expected[name], f"{where}, {name!r}", slack)
    elif isinstance(expected, list):
        for item, wanted in zip(actual, expected, strict=True):
            _assert_same(item, wanted, where, slack)
    elif isinstance(expected, np.ndarray) and _kind(expected) == "f":
        assert actual.dtype == expected.dtype, f"{where}: {actual.dtype}, not {expected.dtype}"
        tolerance = min(slack * _TOLERANCE_BY_ITEMSIZE[expected.itemsize], 2e-2)
        wide = actual.astype(np.float64), expected.astype(np.float64)
        size = 1 if slack == 1 else np.abs(wide[1]).max(where=np.isfinite(wide[1]), initial=1)
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=size * tolerance / 10, strict=True, err_msg=where)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True, err_msg=where)
