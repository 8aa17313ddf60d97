"""What in a graph rules out a replay, which repeats the kernels of one run with their sizes and decisions."""

from collections.abc import Iterator, Set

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


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in graphs(model.graph):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def draws_numbers(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM or any(node.input[_DROPOUT.get(node.op_type, len(node.input)) :][:1])


def is_random(model: onnx.ModelProto) -> bool:
    return any(map(draws_numbers, nodes(model)))


def has_convolution(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _CONVOLUTIONS for node in nodes(model))


def consumed_names(model: onnx.ModelProto) -> set[str]:
    return {name for node in nodes(model) for name in node.input}


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type


def on_data(graph: onnx.GraphProto, outer: Set[str] = frozenset()) -> Iterator[tuple[onnx.NodeProto, set[str]]]:
    """Each node, also of the graphs within, with those of its inputs that the values of a request decide."""
    from_data = {*outer, *(value.name for value in graph.input)} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        varying = from_data.intersection(node.input)
        yield node, varying
        inner = [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]
        for each in inner:
            yield from on_data(each, from_data)
        if inner or (varying and node.op_type not in ("Shape", "Size")):
            from_data.update(filter(None, node.output))


def is_sized_by_data(node: onnx.NodeProto, varying: set[str]) -> bool:
    sizes = [node.input[index] for index in _SIZE_INPUTS.get(node.op_type, ()) if index < len(node.input)]
    return node.op_type in _SIZED_BY_DATA or not varying.isdisjoint(sizes)


def capture_obstacle(model: onnx.ModelProto) -> str | None:
    """Give this the graph as the engine runs it, with functions inlined and its copies to the host in place."""
    for node, varying in on_data(model.graph):
        if node.op_type in _CONTROL_FLOW:
            return f"{label(node)} decides at run time what to run"
        if draws_numbers(node):
            return f"{label(node)} draws random numbers"
        if node.domain not in _KNOWN_DOMAINS:
            return f"{label(node)} is a custom operator"
        if is_sized_by_data(node, varying):
            return f"the output shape of {label(node)} depends on values"
    if any(node.op_type in ("MemcpyFromHost", "MemcpyToHost") for node in model.graph.node):
        return "some of its operators run on the CPU"
    return None
