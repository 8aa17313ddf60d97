"""Finding out whether ONNX Runtime is installed well."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

MANY_INPUTS = 40
_GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
probe (float[n, 8, 16, 16] x) => (float[n, 8, 14, 8] y) { maps = Conv(x, kernel)  y = MatMul(maps, matrix) }
"""


def version() -> str:
    return str(ort.__version__)


def providers() -> list[str]:
    return list(ort.get_available_providers())


def small_model() -> bytes:
    """A convolution and a product, because a GPU loads a library for each."""
    model, random = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    for name, shape in (("kernel", (8, 8, 3, 3)), ("matrix", (14, 8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    return bytes(model.SerializeToString())


def many_input_model() -> bytes:
    """One Concat of more inputs than the 32 that ONNX Runtime 1.32 accepts during a capture."""
    names = [f"x{index}" for index in range(MANY_INPUTS)]
    inputs = ", ".join(f"float[2, {1 + index % 2}] {name}" for index, name in enumerate(names))
    text = f"""
    <ir_version: 9, opset_import: ["" : 18]>
    probe ({inputs}) => (float[2, width] y) {{ y = Concat<axis = 1>({", ".join(names)}) }}
    """
    return bytes(onnx.parser.parse_model(text).SerializeToString())
