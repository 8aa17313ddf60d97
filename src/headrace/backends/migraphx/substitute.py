"""What runs a model in MIGraphX's place: PyTorch's ROCm build if it is there and can, or else the CPU."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.backends.lowered import loading
from headrace.backends.lowered.backend import LoweredBackend
from headrace.backends.migraphx.model import Model
from headrace.backends.ort.on_cpu import OnCpu
from headrace.backends.ort.settings import Settings
from headrace.backends.protocol import Refusals
from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.errors import DeviceError, EngineError, ModelError
from headrace.shapes.specs import Array

log = logging.getLogger("headrace")


class Substitute:
    """ONNX Runtime on the CPU is always there, since it gives the answers that programs are checked against."""

    def __init__(self, model: Model, name: str, device: Device, pools: Pools, inherited: Mapping[str, Any]) -> None:
        """`name` is MIGraphX's, with its version. `inherited` has a client's options for ONNX Runtime, if any."""
        self._source, self.name, self._device, self._pools = model.source, name, device, pools
        self._outputs = list(dict.fromkeys(spec.name for spec in model.outputs))
        self.cpu = OnCpu(model.source, Settings(inherited), (*model.inputs, *model.outputs))
        self._inherited = inherited
        self.torch: LoweredBackend | None = None
        self.reason: str | None = None
        """Why it has taken over, once it has."""
        self._torch_failure: str | None = None
        self._lock = threading.RLock()

    @property
    def obstacle(self) -> str | None:
        return "the model runs on the CPU" if self.reason is not None and self.torch is None else None

    @property
    def fix(self) -> str:
        """For a model that nothing on the device can run."""
        if self._device.driver.is_host:
            return "try a newer MIGraphX, or leave out options['target'] and `engine` to run it on ONNX Runtime"
        rest = "a newer MIGraphX, export the model without it, or pass device='cpu' to run it on ONNX Runtime"
        if self._torch_failure is not None:
            return f"PyTorch cannot take it either ({self._torch_failure}); try {rest}"
        return f"install PyTorch's ROCm build or {rest}"

    def reference(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(self._outputs, self.cpu.run(feed, self._outputs), strict=True))

    def take_over(self, reason: str, *, warns: bool = True, only_on_gpu: bool = False) -> bool:
        """Whether it has."""
        with self._lock:
            if self.reason is None:
                self._open_torch()
                if self.torch is not None or not only_on_gpu:
                    self.reason = reason
                    log.log(logging.WARNING if warns else logging.DEBUG, "%s", self.explain())
            return self.reason is not None

    def _open_torch(self) -> None:
        if self._torch_failure is not None or not loading.may_use_a_gpu():
            return
        try:
            loading.import_in_background().result()
            self._source.require_unchanged()
            self.torch = LoweredBackend(
                self._source.content,
                self._device,
                self._pools,
                self._inherited,
                instances=True,
                only_torch=True,
                has_provider=self._device.driver.is_host,
                compiles=None,
            )
        except (DeviceError, EngineError, ModelError) as error:
            self._torch_failure = str(error).partition(";")[0]

    def hand_over(self, refusals: Refusals | None) -> LoweredBackend | None:
        """PyTorch's backend, if it has taken over, for the caller to own."""
        if (torch := self.torch) is not None:
            text, own = self.explain(), torch.traits.explain
            torch.traits = replace(
                torch.traits, refusals=refusals, explain=lambda: " ".join(filter(None, (text, own())))
            )
            self.torch = None
        return torch

    def explain(self) -> str | None:
        if self.reason is None:
            return None
        text = f"{self.name} does not run {self._source.label}: {self.reason}."
        if self.torch is not None:
            return f"{text} It runs on PyTorch's kernels instead."
        text += " It runs on the CPU instead"
        if self._device.driver.is_host:
            return f"{text}."
        if self._torch_failure is not None:
            return f"{text}, since PyTorch cannot take it either ({self._torch_failure})."
        return f"{text}; with PyTorch's ROCm build it could stay on {self._device.name}."

    def close(self) -> None:
        self.cpu.close()
        torch, self.torch = self.torch, None
        if torch is not None:
            torch.close()
