"""An ONNX model that runs on PyTorch's kernels.

Sizes and small constants stay NumPy arrays on the host, so shape arithmetic and branches on it launch nothing. A
second run at the same shapes uploads nothing, which lets it be captured or traced.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from headrace.backends.lowered.reading import Reader
from headrace.backends.lowered.run import Run, Value, require
from headrace.backends.lowered.style import Style
from headrace.backends.lowered.supported import missing
from headrace.backends.lowered.weights import Weight, Weights
from headrace.errors import EngineError
from headrace.models.torch.tensors import from_array
from headrace.shapes.specs import Array

__all__ = ["Lowered", "Style", "Weights"]

_SPARE_CONSTANTS = 2048
"""How many constants that other shapes needed are kept."""


class Lowered:
    """A model as a list of calls to PyTorch. It does not change the model, and keeps only its weights."""

    def __init__(self, model: ir.Model, weights: Weights, style: Style) -> None:
        if (lacking := missing(model)) is not None:
            raise EngineError(f"cannot lower {lacking}")
        graph, reader = model.graph, Reader(model, weights)
        # From IR version 4 on, an initializer that is also an input is a default, which a request may replace.
        inputs = [value for value in graph.inputs if model.ir_version >= 4 or not value.is_initializer()]
        self._weights, self._style = weights, style
        self._block, self._known = reader.block(graph, inputs), reader.known
        self._inputs = [value.name or "" for value in inputs]
        self._outputs = [value.name or "" for value in graph.outputs]
        self._defaults = {v.name: reader.constant(v, v.const_value) for v in inputs if v.const_value is not None}
        self._held: dict[Hashable, Weight] = {}
        self._used: dict[Weight, torch.Tensor] = {}
        self.host_inputs = frozenset(value.name or "" for value in inputs if value in reader.wanted)
        """The inputs whose values decide sizes or branches. They are best given as NumPy arrays."""
        self.obstacle: str | None = None
        """Why it cannot be captured or traced, once a run has shown it."""

    @property
    def constants(self) -> list[torch.Tensor]:
        """The weights and other constants that the last run used, in the order of their first use."""
        return list(self._used.values())

    def __call__(
        self, inputs: Mapping[str, torch.Tensor | Array], outputs: Sequence[str] | None = None
    ) -> list[torch.Tensor]:
        """The results may have any strides, and may share memory with inputs and weights."""
        run = self._start()
        results = self._evaluate(run, inputs, outputs)
        self._used = run.used
        return results

    def trace(self, inputs: Mapping[str, torch.Tensor | Array]) -> torch.fx.GraphModule:
        """A graph of ATen operators, for the shapes of the last run. It takes `inputs` in order, then `constants`.

        The values of `host_inputs` are fixed in it. If it is to be compiled for the CPU, one more output says whether
        ONNX Runtime would have refused the inputs.
        """
        from torch.fx.experimental.proxy_tensor import make_fx  # It takes seconds, and only the compiler needs it.

        require(self.obstacle is None, f"cannot trace the model: {self.obstacle}")
        where, constants = self._weights.where, self.constants
        tensors = [from_array(x, where) if isinstance(x, np.ndarray) else x.detach() for x in inputs.values()]
        fixed = {name: x for name, x in inputs.items() if name in self.host_inputs}

        def evaluate(*arguments: torch.Tensor) -> list[torch.Tensor]:
            """The constants need no passing on, since the tracer knows them by their objects."""
            run = self._start()
            run.checks = []
            results = self._evaluate(run, dict(zip(inputs, arguments, strict=False)) | fixed, None)
            if run.is_cpu and self._style.compiled:
                results.append(torch.stack([torch.zeros((), dtype=torch.bool, device=where), *run.checks]).any())
            return results

        traced = make_fx(evaluate)(*tensors, *constants)
        traced.graph.eliminate_dead_code()
        require(all(node.op != "get_attr" for node in traced.graph.nodes), "a trace needs a run at its shapes first")
        traced.recompile()
        return traced

    def _start(self) -> Run:
        if len(self._held) > 2 * len(self._used) + _SPARE_CONSTANTS:
            self._held = {key: weight for key, weight in self._held.items() if weight in self._used}
        run = Run(self._weights.where, self._style, self._weights)
        run.slots, run.held = self._known.copy(), self._held
        return run

    def _evaluate(self, run: Run, inputs: Mapping[str, Value], outputs: Sequence[str] | None) -> list[torch.Tensor]:
        arguments = []
        for name in self._inputs:
            if (value := inputs.get(name, self._defaults.get(name))) is None:
                raise EngineError(f"the input {name!r} is missing")
            if isinstance(value, np.ndarray):
                stays = name in self.host_inputs or name not in inputs
                value = np.asarray(value) if stays else from_array(value, run.device)
            arguments.append(value)
        try:
            with np.errstate(all="ignore"), torch._C._DisableAutocast():
                results = self._block(run, *arguments)
        finally:
            if run.reads and self.obstacle is None:
                self.obstacle = f"{run.shared.get('reader', 'an operator')} needs a value of the device on the host"
        if outputs is not None:
            results = [results[self._outputs.index(name)] for name in outputs]
        return [run.tensor(result) for result in results]
