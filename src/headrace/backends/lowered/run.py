"""The state of one run, through which operators reach constants, the host and the checks of their inputs."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
import torch

from headrace.backends.lowered.style import Style
from headrace.backends.lowered.weights import Weight, Weights, key_of
from headrace.errors import EngineError
from headrace.models.torch.tensors import from_array, to_array
from headrace.shapes.specs import Array

Value: TypeAlias = Any
"""A tensor on the device, a `Weight`, an array on the host, a list of those, or None for an absent input."""


class Run:
    """One pass through a graph. Without `weights` it keeps nothing, as suits work that is done once or on the host."""

    def __init__(self, device: torch.device, style: Style, weights: Weights | None = None) -> None:
        self.device, self.style, self._weights = device, style, weights
        self.slots: list[Value] = []
        self.held: dict[Hashable, Weight] = {}
        """The constants that this run or earlier ones asked for."""
        self.used: dict[Weight, torch.Tensor] = {}
        self.shared: dict[Hashable, Any] = {}
        """What one operator worked out for the like of it in later layers."""
        self.checks: list[torch.Tensor] | None = None
        """A list while the run is traced, when no value may be looked at."""
        self.reads = 0

    @property
    def is_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    def tensor(self, value: Value) -> torch.Tensor:
        """The value on the device."""
        kind = type(value)
        if kind is np.ndarray:
            if self._weights is None:
                return from_array(value, self.device)
            if (weight := self.held.get(key := key_of(value))) is None:
                weight = self.held[key] = self._weights.of_array(value)
            value = weight
        elif kind is not Weight:
            return value
        if self._weights is None:
            return value.peek()[0]
        tensor = self.used[value] = self._weights.load(value) if value.tensor is None else value.tensor
        return tensor

    def array(self, value: Value) -> Array:
        """The value on the host. Reading it from the device waits, and stands in the way of a capture."""
        if value is None or type(value) is np.ndarray:
            return value  # type: ignore[return-value]
        self.reads += 1
        return to_array(value.peek()[0] if type(value) is Weight else value)

    def derived(self, tag: Hashable, function: Callable[..., torch.Tensor], *values: Value) -> torch.Tensor:
        """`function` of the values' tensors, worked out only once if they are constants."""
        if self._weights is None or any(isinstance(value, torch.Tensor) for value in values):
            return function(*map(self.tensor, values))
        if (weight := self.held.get(key := (tag, *map(key_of, values)))) is None:
            weight = self.held[key] = self._weights.derive(tag, function, values)
        return self.tensor(weight)

    def check(self, find_bad: Callable[[], torch.Tensor], message: str) -> None:
        """Refuse values as ONNX Runtime does on the CPU. On a GPU that would take a wait, and it does not either."""
        if not self.is_cpu:
            return
        if self.checks is not None:
            self.checks.append(find_bad().any())
        elif find_bad().any():
            raise EngineError(message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise EngineError(message)
