"""Turns a model's graphs into blocks of steps. What depends only on constants is worked out once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.backends.lowered.operators import TABLE
from headrace.backends.lowered.placement import wanted_on_host
from headrace.backends.lowered.recognise import recognise
from headrace.backends.lowered.run import Run, Value
from headrace.backends.lowered.steps import ABSENT, UNUSED, Block, Node, Step
from headrace.backends.lowered.style import Style
from headrace.backends.lowered.supported import has_unsigned, name_of, opset_of
from headrace.backends.lowered.weights import Weight, Weights, key_of
from headrace.models.onnx.load import DTYPES
from headrace.models.onnx.specialise import LARGEST_READ


class Reader:
    """Gives each value of a model a slot. `known` holds the constants, by slot."""

    def __init__(self, model: ir.Model, weights: Weights) -> None:
        self._weights, self._opset = weights, opset_of(model)
        self._has_unsigned = has_unsigned(model)
        self.wanted = wanted_on_host(model.graph)
        self.known: list[Value] = [None, None]
        self._slots: dict[ir.Value | None, int] = {None: ABSENT}

    def block(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> Block:
        for value in graph.initializers.values():
            assert value.const_value is not None
            self._define(value, self.constant(value, value.const_value))
        slots = [self._define(value) for value in inputs]
        nodes = [node for source in graph if (node := self._node(source)) is not None]
        outputs = [self._slots[value] for value in graph.outputs]
        block = Block(recognise(nodes, outputs, self.known, self._weights), slots, outputs, self._opset)
        block.when_empty = [_none_of(value) for value in graph.outputs]
        return block

    def constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Value:
        if not isinstance(tensor, ir.ExternalTensor) and (tensor.size <= LARGEST_READ or value in self.wanted):
            return np.asarray(tensor.numpy())
        return self._weights.of(tensor)

    def _define(self, value: ir.Value, constant: Value = None) -> int:
        self._slots[value] = len(self.known)
        self.known.append(constant)
        return self._slots[value]

    def _node(self, source: ir.Node) -> Node | None:
        """None if nothing of it is left for a run to do."""
        op, first = name_of(source), source.outputs[0]
        inputs = _trimmed([self._slots[value] for value in source.inputs], ABSENT)
        if op == "Identity":
            self._slots[first] = inputs[0]
            return None
        if op == "Constant" and "value" in source.attributes:
            self._define(first, self.constant(first, source.attributes["value"].value))
            return None
        attributes = {name: self._attribute(each) for name, each in source.attributes.items()}
        outputs = _trimmed([self._define(value) if value.name else UNUSED for value in source.outputs], UNUSED)
        captured = [slot for each in attributes.values() if isinstance(each, Block) for slot in each.captured]
        stays = not TABLE[op].grows or any(value in self.wanted for value in source.outputs)
        node = Node(op, inputs, outputs or [UNUSED], attributes, source.name or "", captured, stays, self._has_unsigned)
        return None if self._fold(node) else node

    def _attribute(self, attribute: ir.Attr) -> Any:
        value = attribute.value
        if attribute.type == ir.AttributeType.GRAPH:
            return self.block(value, [each for each in value.inputs if not each.is_initializer()])
        if attribute.type == ir.AttributeType.TENSOR:
            return np.asarray(value.numpy())
        return tuple(value) if isinstance(value, list) else value

    def _fold(self, node: Node) -> bool:
        operator, arguments = TABLE[node.op], [self.known[slot] for slot in node.inputs]
        if operator.passes_on or UNUSED in node.outputs:
            return False
        if any(self.known[slot] is None for slot in node.inputs if slot != ABSENT):
            return False
        step = Step(node, self._opset)
        if step.is_for_host(arguments) or not arguments:
            with suppress(Exception), np.errstate(all="ignore"):  # It fails again in a run that comes to it.
                result = step.on_host(arguments)
                for slot, value in zip(node.outputs, result if type(result) is tuple else [result], strict=False):
                    self.known[slot] = value
                return True
            return False
        reads_a_weight = any(type(each) is Weight for index, each in enumerate(arguments) if index in operator.host)
        if len(node.outputs) > 1 or reads_a_weight or not operator.folds:
            return False
        where = self._weights.where

        def evaluate(*tensors: Any) -> Any:
            given = iter(tensors)
            run = Run(where, Style())
            result = step.on_device(run, [next(given) if type(each) is Weight else each for each in arguments])
            return run.tensor(result[0] if type(result) is tuple else result)

        settings = [(name, key_of(value)) for name, value in node.attributes.items()]
        tag = node.op, *settings, *map(key_of, arguments)
        sources = [each for each in arguments if type(each) is Weight]
        self.known[node.outputs[0]] = self._weights.derive(tag, evaluate, sources)
        return True


def _trimmed(slots: list[int], empty: int) -> list[int]:
    while slots and slots[-1] == empty:
        slots.pop()
    return slots


def _none_of(value: ir.Value) -> Value:
    sizes = [size if isinstance(size, int) and size > 0 else 0 for size in value.shape or ()]
    return np.zeros((0, *sizes), DTYPES.get(value.dtype or 0, np.float32))
