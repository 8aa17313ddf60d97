"""Nodes made ready to run: each knows its function, its attributes, and which values it is the last to use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from headrace.backends.lowered.operators import TABLE
from headrace.backends.lowered.operators.on_host import ON_HOST
from headrace.backends.lowered.run import Run, Value
from headrace.backends.lowered.style import Style
from headrace.backends.lowered.unsigned import CASTS, widening
from headrace.errors import EngineError
from headrace.models.torch.tensors import to_array

ABSENT, UNUSED = 0, 1
"""The slots of an input that is left out, and of an output that is."""
_CPU = torch.device("cpu")


@dataclass(eq=False)
class Node:
    """An operator's use. Its values are numbered slots, of which a graph and its subgraphs have one list."""

    op: str
    inputs: list[int]
    outputs: list[int]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    captured: list[int] = field(default_factory=list)
    """The values of outer graphs that its subgraphs use."""
    stays_on_host: bool = True
    """Whether it is worked out on the host when all its inputs are there."""
    may_be_unsigned: bool = False
    """Whether the model has uint16 or uint32 values anywhere."""


class Step:
    """A node's function, with its arguments put where the function wants them."""

    def __init__(self, node: Node, opset: int) -> None:
        operator = TABLE[node.op]
        given = {"opset": opset, "outputs": len(node.outputs)} | node.attributes
        attributes = {name: value for name, value in given.items() if name in operator.parameters}
        self.label = node.op + (f" {node.name!r}" if node.name else "")
        self.inputs, self.outputs = node.inputs, node.outputs
        self.frees: list[int] = []
        self._function: Callable[..., Value] = partial(operator.function, **attributes)
        self._quick = partial(ON_HOST[node.op], **attributes) if node.op in ON_HOST else None
        self._stays_on_host = node.stays_on_host and not operator.passes_on and bool(node.inputs)
        placed = [] if operator.passes_on else list(range(len(node.inputs)))
        if node.may_be_unsigned and placed and node.op.rpartition(".")[2] not in CASTS:
            self._function = partial(widening, node.op, self._function)
        else:
            placed = [index for index in placed if index not in operator.anywhere]
        self._on_host = [index for index in placed if index in operator.host]
        self._on_device = [index for index in placed if index not in operator.host]

    def is_for_host(self, arguments: Sequence[Value]) -> bool:
        if not self._stays_on_host:
            return False
        for argument in arguments:  # noqa: SIM110, as a generator would cost more than some operators do
            if type(argument) is not np.ndarray and argument is not None:
                return False
        return True

    def on_device(self, run: Run, arguments: list[Value]) -> Value:
        for index in self._on_device:
            if type(arguments[index]) is not torch.Tensor:
                arguments[index] = run.tensor(arguments[index])
        for index in self._on_host:
            arguments[index] = run.array(arguments[index])
        return self._function(run, *arguments)

    def on_host(self, arguments: list[Value]) -> Value:
        if self._quick is not None and (result := self._quick(*arguments)) is not NotImplemented:
            return np.asarray(result)
        with _disable_current_modes():  # a trace must not see it
            result = self.on_device(Run(_CPU, Style()), arguments)
            return tuple(map(_as_array, result)) if type(result) is tuple else _as_array(result)


def _as_array(value: Value) -> Value:
    return to_array(value) if isinstance(value, torch.Tensor) else value


class Block:
    """The steps of one graph or subgraph."""

    def __init__(self, nodes: Sequence[Node], inputs: list[int], outputs: list[int], opset: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.when_empty: list[Value] = []
        """For each output, what a loop that never runs this block collects of it."""
        self._steps = [Step(node, opset) for node in nodes]
        made = {slot for node in nodes for slot in node.outputs}
        self.captured = sorted(
            {*outputs, *(slot for node in nodes for slot in (*node.inputs, *node.captured))} - made - {*inputs}
        )
        last = {
            slot: step
            for node, step in zip(nodes, self._steps, strict=True)
            for slot in (*node.inputs, *node.captured, *node.outputs)
        }
        for slot in made.difference(outputs):
            last[slot].frees.append(slot)

    def __call__(self, run: Run, *inputs: Value) -> list[Value]:
        slots = run.slots
        for slot, value in zip(self.inputs, inputs, strict=True):
            slots[slot] = value
        for step in self._steps:
            arguments = [slots[slot] for slot in step.inputs]
            try:
                result = step.on_host(arguments) if step.is_for_host(arguments) else step.on_device(run, arguments)
            except torch.OutOfMemoryError:
                raise
            except (EngineError, RuntimeError, ValueError, LookupError, TypeError, ArithmeticError) as error:
                raise EngineError(f"{step.label} failed: {error}") from error
            if run.reads:
                run.shared.setdefault("reader", step.label)
            if type(result) is tuple:
                for slot, value in zip(step.outputs, result, strict=False):
                    slots[slot] = value
            else:
                slots[step.outputs[0]] = result
            for slot in step.frees:
                slots[slot] = None
        return [slots[slot] for slot in self.outputs]
