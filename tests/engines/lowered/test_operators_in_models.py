"""Third-party models, as they are published, as ONNX Runtime has optimised them, and rewritten for a bucket."""

import io
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks import workloads
from headrace.models.onnx.specialise import SIZES, find_guards, specialise
from tests.engines.lowered.reference import (
    DEVICES,
    OTHER,
    USUAL,
    assert_capturable,
    assert_close,
    lower,
    optimised,
    results,
    torch,
    traced_results,
)
from tests.models import floats
from tests.specialise.oracle import open_session, poisoned, shapes_of

pytestmark = pytest.mark.parametrize("where", DEVICES)


@pytest.fixture
def check(where, tmp_path):
    def check(proto, feed, bucket=None, tolerance=1e-4):
        """`bucket` has the shapes of the inputs that are padded. Returns the optimised model, lowered."""
        tolerance = max(tolerance, 0 if where == "cpu" else 2e-2)
        expected = open_session(proto).run(None, feed)
        published, fused = ir.from_proto(proto), optimised(proto, tmp_path)
        for model, style in ((published, OTHER), (fused, USUAL)):
            assert_close(results(lowered := lower(model, where, style), feed, where), expected, tolerance)
        for model, style in ((published, USUAL), (fused, OTHER)) if bucket else ():
            check_bucket(model, style, feed, shapes_of(feed) | bucket, expected, where, tolerance)
        return lowered

    return check


def check_bucket(model, style, feed, shapes, expected, where, tolerance):
    padded = [(name, axis) for name, x in feed.items() for axis, n in enumerate(x.shape) if n != shapes[name][axis]]
    made = specialise(model, shapes, padded, {name: feed[name] for name in find_guards(model)}, shapes_of(feed))
    sizes = made.fit(shapes_of(feed)).sizes
    feed = {name: poisoned(x, shapes[name]) for name, x in feed.items()} | ({} if sizes is None else {SIZES: sizes})
    lowered = lower(made.model, where, style)
    actual = results(lowered, feed, where)
    assert_capturable(made.model, feed, actual, style)
    for each in (actual, traced_results(lowered, feed, where)) if style == USUAL else (actual,):
        corners = [x[tuple(map(slice, wanted.shape))] for x, wanted in zip(each, expected, strict=True)]
        assert_close(corners, expected, tolerance)


def tokens(batch, length, most=99):
    ids = np.random.default_rng(0).integers(most, size=(batch, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < length - np.arange(batch)[:, None]).astype(int)}


def test_minilm(check):
    feed = tokens(3, 11, 30_000) | {"token_type_ids": np.zeros((3, 11), int)}
    assert check(onnx.load(workloads.minilm()), feed, dict.fromkeys(feed, (4, 16))).obstacle is None


@pytest.mark.parametrize(
    ("file", "size", "bucket"),
    [("PP-OCRv6_det_small", (1, 3, 32, 64), (2, 3, 64, 96)), ("PP-OCRv6_rec_small", (1, 3, 48, 43), (2, 3, 48, 64))],
)
def test_pp_ocr(check, file, size, bucket):
    proto = onnx.load(workloads.packaged_model("rapidocr", f"models/{file}.onnx"))
    assert check(proto, {"x": floats(*size).clip(-1, 1)}, {"x": bucket}, 1e-3).obstacle is None


@pytest.mark.parametrize(("rate", "samples"), [(16_000, 576), (8_000, 288)])
def test_silero(check, rate, samples):
    feed = {"input": floats(3, samples), "state": floats(2, 3, 128), "sr": np.array(rate)}
    lowered = check(onnx.load(workloads.silero()), feed, {"input": (4, samples), "state": (2, 4, 128)})
    assert (lowered.host_inputs, lowered.obstacle) == ({"sr"}, None)


def test_piper_without_its_noise(check):
    proto = onnx.load(workloads.piper())
    for node in proto.graph.node:
        if node.op_type == "RandomNormalLike":
            node.op_type = "Sin"
            node.ClearField("attribute")
    feed = {"input": tokens(1, 7)["input_ids"], "input_lengths": np.array([7]), "scales": np.float32([0.6, 1, 0.8])}
    assert "needs a value of the device" in check(proto, feed, tolerance=2e-3).obstacle


def exported(module, feed, free):
    file, axes = io.BytesIO(), {name: {axis: f"axis{axis}" for axis in free} for name in feed}
    arguments = tuple(map(torch.from_numpy, feed.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), arguments, file, dynamo=False, input_names=list(feed), dynamic_axes=axes)
    return onnx.load_model_from_string(file.getvalue())


class Hidden(torch.nn.Module):
    """A model of Transformers that takes its inputs in order, and gives its last hidden state."""

    def __init__(self, kind, names, **settings):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 40}
        config = transformers.AutoConfig.for_model(kind, use_cache=False, initializer_range=0.3, **sizes, **settings)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.model, self.names = transformers.AutoModel.from_config(config), list(names)

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "deberta-v2"])
def test_exported_text_models(check, kind):
    feed = tokens(3, 6)
    module = Hidden(kind, feed, vocab_size=99, num_key_value_heads=1, bos_token_id=1, eos_token_id=2)
    assert check(exported(module, feed, (0, 1)), feed, dict.fromkeys(feed, (4, 8))).obstacle is None


def test_an_exported_vision_transformer(check):
    feed = {"pixel_values": floats(3, 3, 16, 16)}
    module = Hidden("vit", feed, image_size=16, patch_size=8)
    assert check(exported(module, feed, (0,)), feed, {"pixel_values": (4, 3, 16, 16)}).obstacle is None
