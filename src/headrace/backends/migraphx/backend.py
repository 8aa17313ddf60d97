"""MIGraphX as an engine. It compiles a program for each shape, so ONNX Runtime on the CPU answers meanwhile."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.backends.migraphx.instance import MOST_PROGRAMS, MigraphxInstance
from headrace.backends.migraphx.library import HAS_BF16, USES_OUR_STREAM, load
from headrace.backends.migraphx.model import Model, Shapes
from headrace.backends.migraphx.program import Program
from headrace.backends.migraphx.settings import check_settings
from headrace.backends.migraphx.store import Store
from headrace.backends.protocol import Call, Instance, Traits, Tuning
from headrace.device.device import Device, copy
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import ClosedError, DeviceError, EngineError, ModelError
from headrace.models.onnx import screen
from headrace.models.onnx.load import read, weight_bytes
from headrace.models.onnx.rewriter import Rewriter, declared_axes, with_small_weights
from headrace.models.onnx.specialise import Specialised

if TYPE_CHECKING:
    from headrace.backends.ort.on_cpu import OnCpu


class MigraphxBackend:
    """A model on MIGraphX, with the programs that have been compiled for it."""

    def __init__(self, model: object, device: Device, pools: Pools, options: Mapping[str, Any]) -> None:
        settings, library = check_settings(options, device), load()
        if settings.bf16 and library.version < HAS_BF16:
            raise DeviceError(f"options['bf16'] needs MIGraphX 2.13 (ROCm 7.0), not {library.name}; use 'fp16'")
        source, proto = read(model)
        parsed = Model(library, source, proto)
        obstacle = screen.capture_obstacle(parsed.graph)
        self._model, self._rewriter = parsed, Rewriter(lambda: with_small_weights(parsed.graph, source))
        self._decides_at_run_time = obstacle is not None
        self._obstacle: str | None = None
        """What no rewriting removes."""
        if library.version < USES_OUR_STREAM and not device.driver.is_host:
            self._obstacle = obstacle = (
                f"{library.name} may work on a stream of its own; graphs need 2.16 (ROCm 7.13) or later"
            )
        self.traits = Traits(
            parsed.inputs,
            parsed.outputs,
            MOST_PROGRAMS * weight_bytes(parsed.proto),
            axes=declared_axes(parsed.inputs),
            capture_obstacle=obstacle,
            replans=True,
            builds_each_shape=True,
            rewriter=self._rewriter,
        )
        self._cpu: OnCpu | None = None
        with suppress(ModuleNotFoundError):  # only the cold route needs it
            from headrace.backends.ort import on_cpu
            from headrace.backends.ort import settings as ort_settings

            self._cpu = on_cpu.OnCpu(source, ort_settings.Settings({}), (*parsed.inputs, *parsed.outputs))
        self._device, self._pools = device, pools
        self._store = Store(library, settings, device)
        self._shared, self._closed = self.instance(device.stream()), False
        self.shared: Instance = self._shared

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if self._closed:
            raise ClosedError("the session is closed")
        stream, inputs = self.shared.stream, {}
        for name, value in feed.items():
            array = np.asarray(value)
            inputs[name] = Tensor(self._device, self._pools.device.take(array.nbytes, stream), array.shape, array.dtype)
            copy(inputs[name], array, stream=stream)
        return [self._device.download(tensor, stream) for tensor in self.shared.run(inputs, outputs)]

    rehearse = run

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if self._cpu is None:
            raise EngineError("onnxruntime is not installed; install Headrace with its `rocm` extra")
        return self._cpu.run(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        return {}

    def tuning(self) -> Tuning:
        return Tuning(("fp16", "bf16"), last=[] if self._device.driver.is_host else [("exhaustive_tune", True)])

    def instance(self, stream: Stream, rewritten: Specialised | None = None) -> MigraphxInstance:
        load = partial(self._store.program, self._model)
        if rewritten is not None and not self._changes_nothing(rewritten):
            load = partial(self._rewritten_program, rewritten)
        return MigraphxInstance(load, stream, self._pools.device, self._obstacle)

    def _changes_nothing(self, rewritten: Specialised) -> bool:
        """A graph that never learns the true sizes, and is right at the full ones, is the original at those sizes.

        It then shares the original's program, which an exact bucket or an earlier release may have compiled.
        """
        if rewritten.size_inputs or self._decides_at_run_time or self._rewriter.guards:
            return False
        full = {
            str(value.name): value.shape.numpy() for value in rewritten.model.graph.inputs if value.shape is not None
        }
        return rewritten.fit(full) is not None

    def _rewritten_program(self, rewritten: Specialised, shapes: Shapes) -> Program:
        """The serialised graph is a copy of the weights, so no instance keeps it."""
        try:
            model = self._model.rewritten(rewritten.model)
        except ModelError as error:
            raise EngineError(str(error)) from error
        return self._store.program(model, shapes)

    def trim(self) -> None:
        """A program's working memory goes only with the program."""

    def close(self) -> None:
        self._closed = True
        self._rewriter.close()
        if self._cpu is not None:
            self._cpu.close()
        self._store.close()
        self._shared.close()
