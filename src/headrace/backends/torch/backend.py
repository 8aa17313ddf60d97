"""PyTorch as an engine.

A model is arbitrary code, and a graph freezes whatever it does in Python. So each shape is first rehearsed on a
double, under guards that see what a graph would get wrong and that keep the run from leaving any trace.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from headrace.backends.protocol import Call, Instance, Traits, Tuning
from headrace.backends.torch.compiler import Compiler
from headrace.backends.torch.instance import TorchInstance
from headrace.backends.torch.model import Model
from headrace.device.device import Device
from headrace.device.stream import Stream
from headrace.errors import ClosedError, EngineError, InputError, ModelError
from headrace.models.torch.double import Double
from headrace.models.torch.package import Package
from headrace.models.torch.source import read
from headrace.models.torch.tensors import CPU, from_array, running_on, to_array, torch_device
from headrace.models.torch.watch import join
from headrace.shapes.specs import Spec

_OPTIONS = ("compile", "copy_weights")
log = logging.getLogger("headrace")


class TorchBackend:
    """A PyTorch module, function or exported program."""

    def __init__(self, model: Any, device: Device, options: Mapping[str, Any], example: object) -> None:
        for key, value in options.items():
            if key not in _OPTIONS or not isinstance(value, bool):
                raise InputError(f"options has {key!r}: {value!r}; PyTorch takes {_OPTIONS}, each True or False")
        self._where = where = torch_device(device)
        self._stream = device.stream()
        with torch.inference_mode(False):
            source = read(model, example, where)
            if options.get("copy_weights"):
                source = replace(source, model=Double(source.model, where).model)
            opened = Model(source, where, self._stream)
        weight_bytes = _check_weights(opened.double, where)
        if not isinstance(model, torch.export.ExportedProgram):
            _check_mode(opened.double)
        if where != CPU:
            torch.cuda.current_stream(where).synchronize()  # the weights may still be on their way
        try:
            results = opened.try_example()
        except EngineError as error:
            fix = ". Wrap it in a function of the example's names" if isinstance(error.__cause__, TypeError) else ""
            raise ModelError(f"the model cannot run its example. {error}{fix}") from error.__cause__
        compiles = options.get("compile", isinstance(model, OptimizedModule)) and not isinstance(source.model, Package)
        self._model: Model | None = opened
        self._compiler = Compiler(opened.new_double) if compiles else None
        self.shared: Instance = TorchInstance(opened, self._stream, serves=True)
        self.traits = Traits(
            source.inputs,
            tuple(Spec(name, array.dtype, None) for name, array in results.items()),
            weight_bytes,
            source.axes,
            capture_obstacle=opened.obstacle,
            is_random=opened.obstacle is not None,  # a branch on values may hide a draw or a change of state
            compiles=compiles and opened.obstacle is None,
            keeps_cache=bool(opened.cache) and opened.obstacle is None,
            kind="a PyTorch model",
            opaque=opened,
            flatten=source.flatten,
        )
        if compiles and opened.obstacle is not None:
            log.warning("No bucket is compiled, since this model runs eagerly: %s.", opened.obstacle)

    def _open_model(self) -> Model:
        if (model := self._model) is None:
            raise ClosedError("the session is closed")
        return model

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        model = self._open_model()
        with running_on(self._where, self._stream):
            inputs = {name: from_array(feed[name], self._where) for name in model.example}
            return model.serve(inputs, outputs, to_array)

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self._open_model().rehearse_on_cpu(feed, outputs)

    def rehearse(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self._open_model().rehearse(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        return {}

    def tuning(self) -> Tuning:
        return Tuning(last_for_graphs=[("compile", True), ("compile", False)])

    def instance(self, stream: Stream, rewritten: None = None) -> Instance:
        return TorchInstance(self._open_model(), stream, self._compiler)

    def trim(self) -> None:
        """The allocator is the program's too, and its cache is left alone."""

    def close(self) -> None:
        if (model := self._model) is not None:
            self._model = self._compiler = None
            del self.shared
            model.close()


def _check_weights(double: Double, where: Any) -> int:
    """Returns their bytes."""
    for path, module in double.modules.items():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and tensor.device != where and tensor.ndim:
                raise ModelError(
                    f"the model's {join(path, name)!r} is on {tensor.device}, but the session is on {where}; call "
                    f"model.to({str(where)!r}), or pass options={{'copy_weights': True}} to run a private copy"
                )
    storages = [t.untyped_storage() for t in double.tensors if t.device == where and t.layout == torch.strided]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def _check_mode(double: Double) -> None:
    if (path := next((path for path, module in double.modules.items() if module.training), None)) is not None:
        log.warning(
            "%s is in training mode, in which dropout and batch norm change its results; call .eval() first.",
            f"The model's {path!r}" if path else "The model",
        )
