"""A bucket's compiled code as an instance."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.backends.fused.launches import Launches
from headrace.backends.lowered.graph import Lowered
from headrace.backends.lowered.instance import LoweredInstance, Target, copy_into
from headrace.device.stream import Stream
from headrace.errors import EngineError


class FusedForward:
    """Recorded launches, over the weights and constants that the lowered graph would use."""

    host_inputs = frozenset[str]()
    obstacle = None

    def __init__(self, lowered: Lowered, names: Sequence[str], outputs: Sequence[str], launches: Launches) -> None:
        """`names` and `outputs` are in the graph's order."""
        self._lowered, self._names, self._outputs, self._launches = lowered, names, outputs, launches
        self._constants: list[Any] | None = None

    def __call__(self, inputs: Mapping[str, Any], outputs: Sequence[str], targets: Mapping[str, Any] = {}) -> list[Any]:
        if self._constants is None:
            self._lowered(inputs)  # Its first run puts the constants on the device.
            self._constants = self._lowered.constants
        arguments = [*(inputs[name] for name in self._names), *self._constants]
        results = self._launches(arguments, [targets[name] for name in self._outputs] if targets else ())
        if any(results[len(self._outputs) :]):  # Only code for the CPU reports a bad input, as the engine does there.
            raise EngineError("an index is out of range, or an integer is divided by zero")
        return [results[self._outputs.index(name)] for name in outputs]


class FusedInstance(LoweredInstance):
    """Its kernels write straight into the buffers that it is bound to."""

    def __init__(self, forward: FusedForward, stream: Stream, target: Target) -> None:
        super().__init__(forward, stream, target)
        self._fused = forward

    def _write(self, sources: Mapping[str, Any], targets: Mapping[str, Any]) -> None:
        copy_into(list(targets.values()), self._fused(sources, list(targets), targets))
