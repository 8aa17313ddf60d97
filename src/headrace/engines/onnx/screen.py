"""What in a graph rules out a replay, which repeats the kernels of one run with their sizes and decisions."""

from collections.abc import Iterator

import onnx

from headrace.engines.onnx.model import graphs

_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_DROPOUT = {"Dropout": 2, "BiasDropout": 4, "BitmaskDropout": 2}  # the input that turns training mode on
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "ImageDecoder", "RemovePadding"}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "FusedConv", "NhwcFusedConv"}
_KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"}
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

_SIZE_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "Range", "MelWeightMatrix"], (0, 1, 2)),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "TopK", "OneHot", "Split", "Squeeze", "Unsqueeze"], (1,)),
    **dict.fromkeys(["Upsample", "AffineGrid", "CenterCropPad", "ExpandDims", "SplitToSequence"], (1,)),
    **dict.fromkeys([f"Reduce{name}" for name in _REDUCTIONS.split()], (1,)),
    **dict.fromkeys(["Slice", "Resize", "Col2Im", "DFT"], (1, 2, 3, 4)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    **dict.fromkeys(["MaxUnpool", "ConvTransposeWithDynamicPads"], (2,)),
}
"""The inputs whose values decide an operator's output shape."""


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in graphs(model.graph):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def _draws_numbers(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM or any(node.input[_DROPOUT.get(node.op_type, len(node.input)) :][:1])


def is_random(model: onnx.ModelProto) -> bool:
    return any(map(_draws_numbers, _nodes(model)))


def has_convolution(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _CONVOLUTIONS for node in _nodes(model))


def consumed_names(model: onnx.ModelProto) -> set[str]:
    return {name for node in _nodes(model) for name in node.input}


def capture_obstacle(model: onnx.ModelProto) -> str | None:
    """Give this the graph as the engine runs it, with functions inlined and its copies to the host in place."""
    from_data = {value.name for value in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        operator = f"{node.op_type} {node.name!r}" if node.name else node.op_type
        if node.op_type in _CONTROL_FLOW:
            return f"{operator} decides at run time what to run"
        if _draws_numbers(node):
            return f"{operator} draws random numbers"
        if node.domain not in _KNOWN_DOMAINS:
            return f"{operator} is a custom operator"
        sizes = [node.input[index] for index in _SIZE_INPUTS.get(node.op_type, ()) if index < len(node.input)]
        if node.op_type in _SIZED_BY_DATA or from_data.intersection(sizes):
            return f"the output shape of {operator} depends on values"
        if node.op_type not in ("Shape", "Size") and from_data.intersection(node.input):
            from_data.update(filter(None, node.output))
    if any(node.op_type in ("MemcpyFromHost", "MemcpyToHost") for node in model.graph.node):
        return "some of its operators run on the CPU"
    return None
