"""The model as it is, on whatever may run it at a request's shapes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from headrace.backends.migraphx.gate import Gate
from headrace.backends.migraphx.instance import MigraphxInstance, upload
from headrace.backends.migraphx.model import shapes_of
from headrace.backends.migraphx.substitute import Substitute
from headrace.backends.protocol import Instance
from headrace.device.graph import Graph
from headrace.device.pool import Pool
from headrace.device.tensor import Tensor
from headrace.errors import CaptureError
from headrace.shapes.specs import Array


class GuardedInstance:
    """A request of new shapes waits here until their program has passed the gate."""

    def __init__(self, programs: MigraphxInstance, gate: Gate, substitute: Substitute, pool: Pool) -> None:
        self._programs, self._gate, self._substitute, self._pool = programs, gate, substitute, pool
        self.stream, self.obstacle, self.host_inputs = programs.stream, programs.obstacle, programs.host_inputs
        self._on_torch: Instance | None = None

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        if self._gate.has_passed(shapes := shapes_of(inputs)):
            return self._programs.run(inputs, outputs)
        if self._substitute.torch is None:
            self._gate.admit(feed := {name: self._on_host(value) for name, value in inputs.items()})
            if self._gate.has_passed(shapes):
                return self._programs.run(inputs, outputs)
        if (torch := self._substitute.torch) is None:
            return [upload(array, self._pool, self.stream) for array in self._substitute.cpu.run(feed, outputs)]
        self._on_torch = instance = self._on_torch or torch.lowered().shared_on(self.stream)
        return instance.run(
            {n: self._on_host(v) if n in instance.host_inputs else v for n, v in inputs.items()}, outputs
        )

    def _on_host(self, value: Tensor | Array) -> Array:
        return value if isinstance(value, np.ndarray) else self.stream.device.download(value, self.stream)

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        if not self._gate.has_passed(shapes_of(inputs)):
            raise CaptureError(self._substitute.reason or "a request with an empty tensor runs on the CPU")
        return self._programs.bind(inputs, outputs)

    def capture(self, run: Callable[[], None]) -> Graph:
        return self._programs.capture(run)

    def graph_bytes(self) -> None:
        """The C API does not tell what a program holds."""

    def close(self) -> None:
        self._on_torch = None
        self._programs.close()
