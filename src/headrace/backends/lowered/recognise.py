"""Finds groups of nodes for which PyTorch has fewer kernels.

Ranks are not known here. So each replacement is right at any rank, and picks its quick kernel when it runs. A rewrite
changes the last node of its group, and the others go when nothing uses them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from headrace.backends.lowered.run import Value
from headrace.backends.lowered.steps import ABSENT, Node
from headrace.backends.lowered.weights import Weights

_FUSED_MATMUL = "com.microsoft.FusedMatMul"
_HALF_ROUNDING = 2e-4
"""How far float16 moves the constants of Gelu."""
_SOFTMAXES = ("Softmax", "com.microsoft.BiasSoftmax")


def recognise(nodes: list[Node], outputs: list[int], known: list[Value], weights: Weights) -> list[Node]:
    for rewrites in ((_gelu, _silu, _layer_norm, _batch_norm, _attention), (_affine, _bias)):
        net = _Net(nodes, outputs, known, weights)
        for node in net.nodes:
            for rewrite in rewrites:
                rewrite(net, node)
        nodes = net.nodes
    return _merge_products(_Net(nodes, outputs, known, weights))


class _Net:
    """The nodes that the outputs need, and who makes and uses each value."""

    def __init__(self, nodes: list[Node], outputs: list[int], known: list[Value], weights: Weights) -> None:
        self.known, self.weights, self.uses = known, weights, Counter(outputs)
        self.nodes = []
        for node in reversed(nodes):
            if any(self.uses[slot] for slot in node.outputs):
                self.nodes.append(node)
                self.uses.update(node.inputs + node.captured)
        self.nodes.reverse()
        self.makers = {node.outputs[0]: node for node in self.nodes}

    def only(self, slot: int, *ops: str) -> Node | None:
        """The maker of a value that has one use, if it is one of these operators."""
        node = self.makers.get(slot)
        return node if node is not None and node.op in ops and self.uses[slot] == 1 else None

    def number(self, slot: int) -> float:
        """A float constant of one element and at most one axis, or else NaN."""
        value = self.known[slot]
        is_number = type(value) is np.ndarray and value.shape in ((), (1,)) and value.dtype.kind not in "iub"
        return float(value.item()) if is_number else math.nan

    def shape(self, slot: int) -> tuple[int, ...]:
        """That of a constant, or else nothing."""
        value = self.known[slot]
        return () if value is None else value.shape if type(value) is np.ndarray else value.known_shape or ()

    def new(self, constant: Value = None) -> int:
        self.known.append(constant)
        return len(self.known) - 1

    def derive(self, tag: Any, function: Any, slots: Sequence[int], shape: Sequence[int]) -> int:
        return self.new(self.weights.derive(tag, function, [self.known[slot] for slot in slots], shape))


def _become(node: Node, op: str, *inputs: int, **attributes: Any) -> None:
    node.op, node.inputs, node.attributes = op, list(inputs), attributes
    node.may_be_unsigned &= op == "MatMul"  # The other replacements are only for floats.


def _orders(node: Node | None, op: str) -> Iterator[tuple[int, int]]:
    """The two inputs of a commutative operator, either way round."""
    if node is not None and node.op == op:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _beside(net: _Net, node: Node | None, op: str, number: float) -> int:
    """The input that is added to this number or multiplied by it."""
    found = (x for x, c in _orders(node, op) if math.isclose(net.number(c), number, rel_tol=_HALF_ROUNDING))
    return next(found, ABSENT)


def _gelu(net: _Net, node: Node) -> None:
    """x * 0.5 * (1 + curve(x)), with the three factors in any order."""
    for inner, third in _orders(node, "Mul"):
        for first, second in _orders(net.only(inner, "Mul"), "Mul"):
            for x, half, rest in ((first, second, third), (first, third, second), (third, first, second)):
                curve = net.only(_beside(net, net.only(rest, "Add"), "Add", 1), "Erf", "Tanh")
                if curve is None or net.number(half) != 0.5:
                    continue
                argument = net.only(curve.inputs[0], "Div", "Mul")
                if argument and (_is_for_erf if curve.op == "Erf" else _is_for_tanh)(net, argument, x):
                    return _become(node, "Gelu", x, approximate="none" if curve.op == "Erf" else "tanh")


def _is_for_erf(net: _Net, node: Node, x: int) -> bool:
    """x / sqrt(2)."""
    if node.op == "Div":
        return node.inputs[0] == x and math.isclose(net.number(node.inputs[1]), 2**0.5, rel_tol=_HALF_ROUNDING)
    return _beside(net, node, "Mul", 0.5**0.5) == x


def _is_for_tanh(net: _Net, node: Node, x: int) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x ** 3)."""
    for linear, cubic in _orders(net.only(_beside(net, node, "Mul", (2 / math.pi) ** 0.5), "Add"), "Add"):
        cube = net.only(_beside(net, net.only(cubic, "Mul"), "Mul", 0.044715), "Pow")
        if cube and linear == x == cube.inputs[0] and net.number(cube.inputs[1]) == 3:
            return True
    return False


def _silu(net: _Net, node: Node) -> None:
    for x, gate in _orders(node, "Mul"):
        if (sigmoid := net.only(gate, "Sigmoid")) and sigmoid.inputs[0] == x:
            return _become(node, "Swish", x)


def _mean_axis(net: _Net, mean: Node | None) -> int | None:
    if mean is None or mean.op != "ReduceMean" or not mean.attributes.get("keepdims", 1):
        return None
    axes = net.known[mean.inputs[1]] if len(mean.inputs) > 1 else mean.attributes.get("axes")
    return int(axes[0]) if isinstance(axes, tuple | np.ndarray) and np.shape(axes) == (1,) else None


def _layer_norm(net: _Net, node: Node) -> None:
    """d / sqrt(mean(d ** 2) + epsilon), where d is x - mean(x)."""
    if node.op != "Div" or not (root := net.only(node.inputs[1], "Sqrt")):
        return
    centred = net.makers.get(node.inputs[0])
    if centred is None or centred.op != "Sub":
        return
    x, mean = centred.inputs[0], net.makers.get(centred.inputs[1])
    if mean is None or (axis := _mean_axis(net, mean)) is None or mean.inputs[0] != x:
        return
    for slot, epsilon in _orders(net.only(root.inputs[0], "Add"), "Add"):
        variance = net.only(slot, "ReduceMean")
        if variance is None or _mean_axis(net, variance) != axis or not net.number(epsilon) >= 0:
            continue
        if not (square := net.only(variance.inputs[0], "Pow", "Mul")):
            continue
        base, other = square.inputs
        again = net.makers.get(base)  # Some exporters subtract the mean twice over.
        is_square = net.number(other) == 2 if square.op == "Pow" else other == base
        if is_square and again is not None and (again.op, again.inputs) == ("Sub", centred.inputs):
            return _become(node, "headrace.Standardise", x, axis=axis, epsilon=net.number(epsilon))


def _affine(net: _Net, node: Node) -> None:
    """A layer norm takes in the scale and then the bias that follow it."""
    for op, count in (("Mul", 1), ("Add", 2)):
        for slot, constant in _orders(node, op):
            norm = net.only(slot, "headrace.Standardise")
            if norm and len(norm.inputs) == count and len(net.shape(constant)) == 1:
                return _become(node, norm.op, *norm.inputs, constant, **norm.attributes)


def _batch_norm(net: _Net, node: Node) -> None:
    if node.op != "BatchNormalization" or len(node.outputs) > 1 or node.attributes.get("training_mode"):
        return
    if not (conv := net.only(node.inputs[0], "Conv")):
        return
    x, w, b = (*conv.inputs, ABSENT)[:3]
    shape, epsilon = net.shape(w), node.attributes.get("epsilon", 1e-5)
    if not shape or any(net.shape(slot) != shape[:1] for slot in (*node.inputs[1:], b) if slot != ABSENT):
        return
    sources = [w, b, *node.inputs[1:]]
    filters = net.derive(("normalised filters", epsilon), partial(_normalised, 0, epsilon), sources, shape)
    bias = net.derive(("normalised bias", epsilon), partial(_normalised, 1, epsilon), sources, shape[:1])
    _become(node, "Conv", x, filters, bias, **conv.attributes)


def _normalised(part: int, epsilon: float, w: torch.Tensor, b: torch.Tensor, *norm: torch.Tensor) -> torch.Tensor:
    scale, shift, mean, variance = (each.double() for each in norm)
    factor = scale / (variance + epsilon).sqrt()
    if part == 0:
        return (w * factor.view(-1, *[1] * (w.ndim - 1))).to(w.dtype)
    return (((0 if b is None else b) - mean) * factor + shift).to(w.dtype)


def _bias(net: _Net, node: Node) -> None:
    """A product adds its own bias."""

    def absorbs(slot: int, bias: int) -> Node | None:
        product = net.only(slot, "MatMul", _FUSED_MATMUL)
        return product if product and len(product.inputs) == 2 and len(net.shape(bias)) == 1 else None

    for slot, bias in _orders(node, "Add"):
        if product := absorbs(slot, bias):
            return _become(node, product.op, *product.inputs, bias, **product.attributes)
    if (place := _BIASES.get(node.op)) == len(node.inputs) - 1:
        for slot in node.inputs[: 1 if place == 1 else 2]:
            if product := absorbs(slot, node.inputs[-1]):
                return product.inputs.append(node.inputs.pop())


_BIASES = {
    "com.microsoft.BiasGelu": 1,
    "com.microsoft.FastGelu": 1,
    "com.microsoft.SkipSimplifiedLayerNormalization": 3,
    "com.microsoft.SkipLayerNormalization": 4,
}
"""The operators whose last input is a bias for their first."""


def _attention(net: _Net, node: Node) -> None:
    """softmax(masks(scale * q @ k)) @ v. Each mask is added, or chooses between the scores and a number."""
    if node.op != "MatMul":
        return
    guarded, kept = _guarded_softmax(net, node.inputs[0])
    softmax = guarded or net.only(node.inputs[0], *_SOFTMAXES)
    if not softmax or not (found := _scores(net, softmax.inputs[0])):
        return
    product, scale, masks = found
    settings = softmax.attributes
    if softmax.op != "Softmax":  # It stands for an Add and a softmax over its axis and all after it.
        masks, settings = [*masks, ("add", softmax.inputs[1:])], {"axis": settings.get("axis", 1), "opset": 11}
    choices = [(kind, slots) for kind, slots in masks if kind != "add"]
    hidden = [slots[0] for kind, slots in choices[-1:] if kind == "keep" and net.number(slots[1]) == -math.inf]
    if guarded and kept not in (ABSENT, *hidden):
        return
    (q, q_scale), (keys, keys_scale) = (_unscaled(net, slot) for slot in product.inputs)
    _become(
        *(node, "headrace.Attend", q, keys, node.inputs[1]),
        *(slot for _, slots in masks for slot in slots),
        scale=scale * q_scale * keys_scale,
        kinds=tuple(kind for kind, _ in masks),
        transposed=product.attributes.get("transB", 0),
        drops_nan=guarded is not None,
        **settings,
    )


def _guarded_softmax(net: _Net, slot: int) -> tuple[Node | None, int]:
    """PyTorch exports attention with 0 in place of the softmax's NaN, and a bucket then zeroes the padding of that.

    Gives the softmax and that last condition, which changes nothing if the scores already had -inf by it.
    """
    node, kept = net.only(slot, "Where"), ABSENT
    if node and net.number(node.inputs[2]) == 0:
        kept, node = node.inputs[0], net.only(node.inputs[1], "Where")
    if node and net.number(node.inputs[1]) == 0 and (is_nan := net.only(node.inputs[0], "IsNaN")):
        softmax = net.makers.get(node.inputs[2])
        if softmax and softmax.op in _SOFTMAXES and is_nan.inputs == softmax.outputs and net.uses[node.inputs[2]] == 2:
            return softmax, kept
    return None, ABSENT


def _unscaled(net: _Net, slot: int) -> tuple[int, float]:
    factors = ((x, net.number(number)) for x, number in _orders(net.only(slot, "Mul"), "Mul"))
    return next(((x, factor) for x, factor in factors if 0 < factor < math.inf), (slot, 1.0))


def _scores(net: _Net, slot: int) -> tuple[Node, float, list[tuple[str, list[int]]]] | None:
    node = net.only(slot, "MatMul", _FUSED_MATMUL, "Mul", "Div", "Add", "Where")
    if node is None:
        return None
    if node.op in ("MatMul", _FUSED_MATMUL):
        is_plain = not any(node.attributes.get(name) for name in ("transA", "transBatchA", "transBatchB"))
        return (node, node.attributes.get("alpha", 1.0), []) if is_plain else None
    if node.op == "Where":
        condition, first, second = node.inputs
        for kind, scores, fill in (("keep", first, second), ("drop", second, first)):
            if not math.isnan(net.number(fill)) and (found := _scores(net, scores)):
                return found[0], found[1], [*found[2], (kind, [condition, fill])]
        return None
    for scores, other in [(node.inputs[0], node.inputs[1])] if node.op == "Div" else _orders(node, node.op):
        if node.op == "Add" and (found := _scores(net, scores)):
            return found[0], found[1], [*found[2], ("add", [other])]
        factor = net.number(other)
        if node.op != "Add" and 0 < factor < math.inf and (found := _scores(net, scores)) and not found[2]:
            return found[0], found[1] * (factor if node.op == "Mul" else 1 / factor), []
    return None


def _merge_products(net: _Net) -> list[Node]:
    """The products of one value by several matrices become one product and a split, which copies nothing.

    A matrix of an odd width stays out, since it would spoil the alignment of the others.
    """
    groups: defaultdict[tuple[int, int, int], list[Node]] = defaultdict(list)
    for node in net.nodes:
        shape = net.shape(node.inputs[1]) if node.op == "MatMul" else ()
        if len(shape) == 2 and shape[1] % 8 == 0 and all(net.shape(bias) == shape[1:] for bias in node.inputs[2:]):
            groups[node.inputs[0], shape[0], len(node.inputs)].append(node)
    replaced: dict[Node, list[Node]] = {}
    for (x, rows, count), group in groups.items():
        if len(group) > 1:
            widths = tuple(net.shape(node.inputs[1])[1] for node in group)
            shapes = {1: (rows, sum(widths)), 2: (sum(widths),)}
            joined = [net.derive("joined", _join, [n.inputs[i] for n in group], shapes[i]) for i in range(1, count)]
            product = replace(group[0], inputs=[x, *joined], outputs=[net.new()])
            split = Node("Split", product.outputs, [node.outputs[0] for node in group], {"axis": -1, "split": widths})
            replaced |= {node: [] for node in group} | {group[0]: [product, split]}
    return [new for node in net.nodes for new in replaced.get(node, [node])]


def _join(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts, -1)
