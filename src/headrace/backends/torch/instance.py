"""The model on one of our streams."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from headrace.backends.torch.compiler import Compiler, Forward
from headrace.backends.torch.graph import TorchGraph, recording_stream
from headrace.backends.torch.model import Model, Rehearsal, as_if_captured
from headrace.device.calls import model_calls
from headrace.device.graph import DriverGraph, Graph
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import CaptureError
from headrace.models.torch.cache import Storages, blanks_for
from headrace.models.torch.tensors import CPU, Named, copies, lend, running_on, view
from headrace.shapes.specs import Array


@model_calls.mark
class TorchInstance:
    """The shared one serves requests with the user's model. Any other holds one graph of the double."""

    def __init__(self, model: Model, stream: Stream, compiler: Compiler | None = None, *, serves: bool = False) -> None:
        self.stream, self._model, self._compiler, self._serves = stream, model, compiler, serves
        self.host_inputs = frozenset[str]()
        self.obstacle: str | None = None
        self._rehearsal: Rehearsal | None = None
        self._compiled: Forward | None = None
        self._blanks: Storages = {}

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        model, device = self._model, self.stream.device

        def run() -> list[Tensor]:
            with running_on(model.where, self.stream):
                given, copy_out = copies(inputs, model.where), partial(lend, device=device, where=model.where)
                if self._serves:
                    return model.serve(given, outputs, copy_out)
                return list(map(copy_out, self._prepare(given, outputs)))

        return device.driver.execute(run, self.stream.handle)

    def _prepare(self, inputs: Named, outputs: Sequence[str]) -> list[object]:
        model = self._model
        model.require_capturable()
        self._rehearsal = rehearsal = model.rehearse_capture(inputs)
        model.require_capturable()
        self._blanks = blanks_for(model.cache)
        if self._compiler is not None:
            self._compiled = self._compiler.compile(inputs, self._blanks)
        results, rehearsal.outputs = rehearsal.outputs, {}
        return model.pick(results, outputs)

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        model, rehearsal = self._model, self._rehearsal
        if rehearsal is None:
            raise CaptureError("a PyTorch model must have run on an instance before it is bound")
        forward = self._compiled or model.forward
        context = as_if_captured if rehearsal.asks else nullcontext
        with running_on(model.where, self.stream):
            sources = {name: view(tensor, model.where) for name, tensor in inputs.items()}
            targets = {name: view(tensor, model.where) for name, tensor in outputs.items()}

        def run() -> None:
            with running_on(model.where, self.stream), context():
                # A build runs it several times over one upload.
                given = {n: t.clone() for n, t in sources.items()} if rehearsal.writes_inputs else sources
                for blank in self._blanks.values():
                    blank.zero_()
                results = forward(given, self._blanks)
                for (name, target), result in zip(targets.items(), model.pick(results, list(targets)), strict=True):
                    if (result.shape, result.dtype) != (target.shape, target.dtype):
                        raise CaptureError(f"output {name!r} changed its shape or type between two runs")
                    target.copy_(result)
                if not any(target.numel() for target in targets.values()):
                    torch.zeros(1, device=model.where)  # PyTorch warns of a graph with no kernel

        return lambda: self.stream.device.driver.enqueue(run, self.stream.handle)

    def use_cache(self) -> None:
        self._blanks = {}

    def capture(self, run: Callable[[], None]) -> Graph:
        if (where := self._model.where) == CPU:
            return DriverGraph(run, self.stream)
        eager, self.stream = self.stream, recording_stream(self.stream)
        try:
            return TorchGraph(run, self.stream, where)
        finally:
            self.stream = eager

    def graph_bytes(self) -> int:
        """All of it is in its graphs' pool."""
        return 0
