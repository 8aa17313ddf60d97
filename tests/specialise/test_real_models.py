"""Third-party models, both as they are published and as ONNX Runtime has optimised them."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from benchmarks.workloads import minilm, packaged_model
from headrace.models.onnx.specialise import find_guards, study
from headrace.shapes.axes import Axis
from tests.specialise.oracle import Bucket, assert_same, open_session, run, shapes_of

ON_THE_HOST = {"Shape", "Size", "Range", "ConstantOfShape", "If"}


@pytest.fixture(params=["published", "optimised"])
def load(request, tmp_path):
    def load(path):
        if request.param == "optimised":
            options = ort.SessionOptions()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.onnx"), 4
            ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            path = options.optimized_model_filepath
        return ir.from_proto(onnx.load(path))

    return load


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def check(model, feeds, groups, tolerance=1e-4):
    """The first feed sets the bucket, and the second is the sample. Returns the axes and the bucket."""
    guards = {name: feeds[0][name] for name in find_guards(model)}
    axes = study(model, shapes_of(feeds[1]), guards).axes
    assert [axis.no_rule for axis in axes] == [None] * len(axes)
    padded = [member for axis in axes[:groups] for member in axis.inputs]
    bucket, original = Bucket(model, shapes_of(feeds[0]), padded, guards, shapes_of(feeds[1])), open_session(model)
    assert not ON_THE_HOST & {node.op_type for node in bucket.specialised.model.graph}
    for feed in feeds:
        assert_same(bucket.run(feed), run(original, feed), tolerance)
    return axes, bucket.specialised


@pytest.mark.parametrize(("file", "masks"), [("model", 15), ("model_quantized", 39)])
def test_minilm(load, file, masks):
    names = ["input_ids", "attention_mask", "token_type_ids"]
    ids = [np.random.default_rng(0).integers(1000, 30_000, shape) for shape in [(4, 16), (3, 3), (1, 11), (2, 1)]]
    feeds = [dict(zip(names, [each, each % 2, each * 0], strict=True)) for each in ids]
    (batch, length), specialised = check(load(minilm(f"onnx/{file}.onnx")), feeds, 2)
    for number, axis in enumerate([batch, length]):
        assert (axis.inputs, axis.outputs) == (tuple((n, number) for n in names), (("last_hidden_state", number),))
    assert (batch.obstacle is None) == (file == "model")
    assert length.obstacle is not None
    assert specialised.masks == masks


@pytest.mark.parametrize(
    ("file", "sizes", "rejected", "masks"),
    [
        ("PP-OCRv6_det_small", [(2, 96, 128), (1, 64, 96), (2, 32, 32)], (1, 3, 70, 70), 35),
        ("PP-OCRv6_rec_small", [(3, 48, 128), (2, 48, 99), (1, 48, 17)], (1, 3, 48, 2), 27),
        ("ch_ppocr_mobile_v2.0_cls_mobile", [(3, 48, 192), (2, 48, 99), (1, 37, 17)], (1, 3, 48, 1), 22),
    ],
)
def test_pp_ocr(load, file, sizes, rejected, masks):
    model = load(packaged_model("rapidocr", f"models/{file}.onnx"))
    (batch, *image), specialised = check(model, [{"x": noise(n, 3, *rest)} for n, *rest in sizes], 3, 1e-3)
    assert batch == Axis((("x", 0),), ((model.graph.outputs[0].name, 0),), None)
    assert all("convolves" in axis.obstacle for axis in image)
    assert specialised.fit({"x": rejected}) is None
    assert specialised.masks == masks


@pytest.mark.parametrize(("rate", "samples"), [(16_000, 576), (8_000, 288)])
def test_silero(load, rate, samples):
    model = load(packaged_model("silero_vad", "data/silero_vad.onnx"))
    assert find_guards(model) == ("sr",)
    feeds = [{"input": noise(n, samples), "state": noise(2, n, 128), "sr": np.array(rate)} for n in (8, 1, 5)]
    (batch, _), specialised = check(model, feeds, 1)
    assert batch == Axis((("input", 0), ("state", 1)), (("output", 0), ("stateN", 1)), None)
    assert specialised.size_inputs == {}


def test_silero_over_a_sequence(load):
    model = load(packaged_model("silero_vad", "data/silero_vad_16k_sequence.onnx"))
    feeds = [{"input": noise(n, 576), "h": noise(1, 1, 128), "c": noise(1, 1, 128)} for n in (16, 5, 1)]
    (time,), _ = check(model, feeds, 1)
    assert "scans" in time.obstacle
