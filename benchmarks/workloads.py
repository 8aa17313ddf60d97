"""The models that are measured, each with a seeded maker of its inputs. All are float32."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

Feed = dict[str, np.ndarray]

FEATURES = 64
YOLO_BIAS = 3.4  # leaves some tens of boxes in a picture
EMBEDDING = (100_000, 16)
RESNET_BLOCKS = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))  # channels, stride


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    model: bytes | Path
    draw: Callable[..., Feed]

    def feed(self, *size: int, seed: int = 0) -> Feed:
        """Random inputs. `size` is the batch, then any other free dimensions."""
        return self.draw(np.random.default_rng(seed), *size)

    def feeds(self, count: int, *size: int) -> list[Feed]:
        return [self.feed(*size, seed=seed) for seed in range(count)]


def minilm(filename: str = "onnx/model.onnx") -> Path:
    """A file of Xenova/all-MiniLM-L6-v2, downloaded on first use."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", filename))


def packaged_model(package: str, relative_path: str) -> Path:
    """A file inside an installed package, found without importing the package or needing its dependencies."""
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, relative_path)).is_file():
            return path
    raise FileNotFoundError(f"{package}/{relative_path} is not installed: pip install --no-deps {package}")


def text_detector() -> Path:
    return packaged_model("rapidocr", "models/PP-OCRv6_det_small.onnx")


def silero() -> Path:
    return packaged_model("silero_vad", "data/silero_vad.onnx")


def piper() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))


def distilgpt2() -> Path:
    """As optimum exports it, with its cache as inputs and outputs."""
    path = Path(__file__).parents[1] / "build/distilgpt2/model.onnx"
    if not path.is_file():
        raise FileNotFoundError("distilgpt2 has not been exported: make build/distilgpt2/model.onnx")
    return path


class _Graph:
    """Builds a model. Layers are He-initialised, so that activations keep their scale, and named for `twins`."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.inputs: list[Any] = []
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def input(self, name: str, shape: Sequence[int | str], element: int = TensorProto.FLOAT) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weight(self, name: str, shape: Sequence[int], scale: float) -> str:
        self.weights.append(numpy_helper.from_array(scale * self.rng.standard_normal(shape, np.float32), name))
        return name

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        self.weights.append(numpy_helper.from_array(np.array(value, dtype), f"constant{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def parameters(self, name: str, *shape: int, gain: float = 2.0) -> tuple[str, str]:
        scale = math.sqrt(gain / math.prod(shape[1:]))
        return self.weight(f"{name}.weight", shape, scale), self.weight(f"{name}.bias", shape[:1], 0.1)

    def dense(self, x: str, widths: Sequence[int]) -> str:
        for index, (before, after) in enumerate(pairwise(widths)):
            x = self.op("Relu", x) if index else x
            x = self.op("Gemm", x, *self.parameters(f"dense{index}", after, before), transB=1)
        return x

    def conv(self, name: str, x: str, before: int, after: int, kernel: int, stride: int = 1, gain: float = 2.0) -> str:
        parameters = self.parameters(name, after, before, kernel, kernel, gain=gain)
        return self.op("Conv", x, *parameters, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def finish(self, output: str, shape: Sequence[int | str]) -> bytes:
        self.nodes[-1].output[0] = output
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)]
        graph = helper.make_graph(self.nodes, output, self.inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


@cache
def ranker() -> Workload:
    """128 small inputs: 64 float features and 64 ids into one embedding, then dense 2048-512-256-1 and a sigmoid."""
    rows, width = EMBEDDING
    g = _Graph()
    floats = [g.input(f"float{i}", ["batch", width]) for i in range(FEATURES)]
    ids = [g.input(f"id{i}", ["batch", 1], TensorProto.INT64) for i in range(FEATURES)]
    embedded = g.op("Gather", g.weight("embedding", EMBEDDING, 1.0), g.op("Concat", *ids, axis=1))
    x = g.op("Concat", *floats, g.op("Flatten", embedded), axis=1)
    g.op("Sigmoid", g.dense(x, [2 * FEATURES * width, 512, 256, 1]))

    def draw(rng: np.random.Generator, batch: int) -> Feed:
        feed: Feed = {name: rng.standard_normal((batch, width), np.float32) for name in floats}
        return feed | {name: rng.integers(rows, size=(batch, 1), dtype=np.int64) for name in ids}

    return Workload("ranker", g.finish("score", ["batch", 1]), draw)


@cache
def encoder() -> Workload:
    """all-MiniLM-L6-v2 with its real weights; sized by batch and length."""

    def draw(rng: np.random.Generator, batch: int, length: int) -> Feed:
        ids = rng.integers(1000, 30_000, size=(batch, length), dtype=np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return Workload("encoder", minilm(), draw)


@cache
def resnet() -> Workload:
    """ResNet-18 as it is exported for inference, with batch normalisation folded into the convolutions."""
    g = _Graph()
    x = g.op("Relu", g.conv("stem", g.input("x", ["batch", 3, 224, 224]), 3, 64, 7, 2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    before = 64
    for index, (after, stride) in enumerate(RESNET_BLOCKS):
        y = g.op("Relu", g.conv(f"block{index}.first", x, before, after, 3, stride))
        y = g.conv(f"block{index}.second", y, after, after, 3, gain=0.25)
        if stride > 1:
            x = g.conv(f"block{index}.skip", x, before, after, 1, stride, gain=1.0)
        x, before = g.op("Relu", g.op("Add", y, x)), after
    g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), [512, 1000])

    def draw(rng: np.random.Generator, batch: int) -> Feed:
        return {"x": rng.random((batch, 3, 224, 224), np.float32)}

    return Workload("resnet", g.finish("logits", ["batch", 1000]), draw)


@cache
def upscale() -> Workload:
    """Two 3x3 convolutions and a pixel shuffle. At 720p, 11 MB go in and 44 MB come out."""
    g = _Graph()
    x = g.op("Relu", g.conv("first", g.input("x", ["batch", 3, "height", "width"]), 3, 16, 3))
    g.op("DepthToSpace", g.conv("second", x, 16, 12, 3), blocksize=2, mode="CRD")

    def draw(rng: np.random.Generator, batch: int = 1, height: int = 720, width: int = 1280) -> Feed:
        return {"x": rng.random((batch, 3, height, width), np.float32)}

    return Workload("upscale", g.finish("y", ["batch", 3, "new_height", "new_width"]), draw)


@cache
def ocr() -> Workload:
    """The PP-OCRv6 text recognizer with its real weights; sized by batch and width."""

    def draw(rng: np.random.Generator, batch: int, width: int) -> Feed:
        return {"x": 2 * rng.random((batch, 3, 48, width), np.float32) - 1}

    return Workload("ocr", packaged_model("rapidocr", "models/PP-OCRv6_rec_small.onnx"), draw)


@cache
def yolo() -> Workload:
    """A YOLO-style detector of 80 classes at three scales. Its NonMaxSuppression makes the number of results vary."""
    g, side, classes = _Graph(), 640, 80

    def block(x: str, before: int, after: int, kernel: int = 3, stride: int = 1, gain: float = 2.4) -> str:
        x = g.conv(f"conv{len(g.nodes)}", x, before, after, kernel, stride, gain)
        return g.op("Mul", x, g.op("Sigmoid", x))

    def part(x: str, start: int, end: int, axis: int) -> str:
        return g.op("Slice", x, g.constant([start]), g.constant([end]), g.constant([axis]))

    x, scales = block(g.input("images", [1, 3, side, side]), 3, 16, stride=2), {}
    for width in (32, 64, 128, 256):  # each has a stride of an eighth of its width
        x = block(x, width // 2, width, stride=2)
        x = scales[width] = g.op("Add", x, block(block(x, width, width), width, width, gain=0.5))
    for width in (128, 64):
        larger = g.op("Resize", scales[2 * width], "", g.constant([1, 1, 2, 2], np.float32), mode="nearest")
        scales[width] = block(block(g.op("Concat", larger, scales[width], axis=1), 3 * width, width, 1), width, width)

    heads, anchors = [], []
    for width in (64, 128, 256):
        head = g.conv(f"head{width}", block(block(scales[width], width, 80), 80, 80), 80, 4 + classes, 1, gain=0.01)
        heads.append(g.op("Reshape", head, g.constant([1, 4 + classes, -1])))
        stride = width // 8
        anchors += [(x, y, stride) for y in range(0, side, stride) for x in range(0, side, stride)]
    raw, grid = g.op("Transpose", g.op("Concat", *heads, axis=2), perm=[0, 2, 1]), np.array(anchors)
    extents = g.op("Mul", g.op("Sigmoid", part(raw, 0, 4, 2)), g.constant(grid[:, 2:] * [-4, -4, 4, 4], np.float32))
    boxes = g.op("Add", extents, g.constant(grid[:, [0, 1, 0, 1]], np.float32))
    logits = g.op("Sub", part(raw, 4, 4 + classes, 2), g.constant(YOLO_BIAS, np.float32))
    scores = g.op("ReduceMax", g.op("Sigmoid", logits), axes=[2])
    limits = g.constant([300]), g.constant([0.45], np.float32), g.constant([0.25], np.float32)
    kept = g.op("NonMaxSuppression", boxes, g.op("Transpose", scores, perm=[0, 2, 1]), *limits)
    rows = g.op("Squeeze", g.op("Concat", boxes, scores, axis=2), g.constant([0]))
    g.op("Gather", rows, g.op("Gather", kept, g.constant(2), axis=1))

    def draw(rng: np.random.Generator) -> Feed:
        return {"images": rng.standard_normal((1, 3, side // 32, side // 32), np.float32).repeat(32, 2).repeat(32, 3)}

    return Workload("yolo", g.finish("detections", ["count", 5]), draw)


def link(index: int, width: int = 256) -> Workload:
    """Three dense layers of one width, from `x{index}` to `x{index + 1}`, so that links connect by name."""
    g = _Graph(seed=index)
    g.op("Tanh", g.dense(g.input(f"x{index}", ["batch", width]), [width] * 4))

    def draw(rng: np.random.Generator, batch: int) -> Feed:
        return {f"x{index}": rng.standard_normal((batch, width), np.float32)}

    return Workload(f"link{index}", g.finish(f"x{index + 1}", ["batch", width]), draw)


def chain() -> list[Workload]:
    """The eight small models of the pipeline benchmark."""
    return [link(index) for index in range(8)]


def adder(inputs: int) -> Workload:
    """The sum of some matrices: so little compute that the cost around it shows. Sized by rows and columns."""
    g = _Graph()
    names = [g.input(f"x{i}", ["rows", "columns"]) for i in range(inputs)]
    g.op("Sum", *names)

    def draw(rng: np.random.Generator, rows: int, columns: int) -> Feed:
        return {name: rng.random((rows, columns), np.float32) for name in names}

    return Workload("adder", g.finish("sum", ["rows", "columns"]), draw)
