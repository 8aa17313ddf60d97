"""MIGraphX as an engine. It compiles a program for each shape, so ONNX Runtime on the CPU answers meanwhile."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.device.device import Device, copy
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.engines.migraphx.instance import MOST_PROGRAMS, MigraphxInstance
from headrace.engines.migraphx.library import HAS_BF16, USES_OUR_STREAM, load
from headrace.engines.migraphx.model import Model
from headrace.engines.migraphx.settings import check_settings
from headrace.engines.migraphx.store import Store
from headrace.engines.onnx.axes import shares_statistics, trace_axes
from headrace.engines.protocol import Instance, Traits
from headrace.errors import ClosedError, DeviceError, EngineError
from headrace.models.onnx import screen
from headrace.models.onnx.load import read, weight_bytes

if TYPE_CHECKING:
    from headrace.engines.ort.on_cpu import OnCpu


class MigraphxEngine:
    def __init__(self, model: object, device: Device, pools: Pools, options: Mapping[str, Any]) -> None:
        settings, library = check_settings(options, device), load()
        if settings.bf16 and library.version < HAS_BF16:
            raise DeviceError(f"options['bf16'] needs MIGraphX 2.13 (ROCm 7.0), not {library.name}; use 'fp16'")
        source, proto = read(model)
        parsed = Model(library, source, proto)
        obstacle = screen.capture_obstacle(parsed.graph)
        if library.version < USES_OUR_STREAM and not device.driver.is_host:
            obstacle = f"{library.name} may work on a stream of its own; graphs need 2.16 (ROCm 7.13) or later"
        self.traits = Traits(
            parsed.inputs,
            parsed.outputs,
            MOST_PROGRAMS * weight_bytes(parsed.proto),
            axes=tuple(trace_axes(parsed.proto)),
            capture_obstacle=obstacle,
            replans=True,
            builds_each_shape=True,
            shares_statistics=shares_statistics(parsed.proto),
        )
        self._cpu: OnCpu | None = None
        with suppress(ModuleNotFoundError):  # only the cold route needs it
            from headrace.engines.ort import on_cpu
            from headrace.engines.ort import settings as ort_settings

            self._cpu = on_cpu.OnCpu(source, ort_settings.Settings({}), (*parsed.inputs, *parsed.outputs))
        self._device, self._pools = device, pools
        self._store = Store(library, parsed, settings, device)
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

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if self._cpu is None:
            raise EngineError("onnxruntime is not installed; install Headrace with its `rocm` extra")
        return self._cpu.run(feed, outputs)

    def instance(self, stream: Stream) -> MigraphxInstance:
        return MigraphxInstance(self._store, stream, self._pools.device)

    def close(self) -> None:
        self._closed = True
        if self._cpu is not None:
            self._cpu.close()
        self._store.close()
        self._shared.close()
