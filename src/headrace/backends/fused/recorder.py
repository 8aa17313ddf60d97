"""Watching one run of compiled code, to list its launches. It patches PyTorch, so only the worker imports it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.backends.fused.launches import encode, layout, pack
from headrace.errors import EngineError

_ALLOCATIONS = ("empty.memory_format", "empty_strided.default")
Kernel = tuple[bytes, str, int]
"""Its code, its name there, and its bytes of shared memory."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """The steps of one run. It keeps every buffer, so that no two share an address."""

    active: "Recorder | None" = None

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.steps: list[dict[str, Any]] = []
        self.sizes: list[int | None] = []
        self.kernels: dict[Kernel, int] = {}
        self.buffers: dict[int, tuple[int, Any]] = {}
        """By storage: the number, and the tensor from whose start offsets count."""
        for tensor in arguments:
            self._add(tensor, None)

    def _add(self, tensor: Any, size: int | None) -> int:
        self.buffers[tensor.untyped_storage()._cdata] = len(self.sizes), tensor
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _is_new(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage()._cdata not in self.buffers

    def place(self, tensor: Any) -> tuple[int, int]:
        if self._is_new(tensor):
            self._add(tensor, tensor.untyped_storage().nbytes())
        number, first = self.buffers[tensor.untyped_storage()._cdata]
        start = first.storage_offset() * first.itemsize if self.sizes[number] is None else 0
        return number, tensor.storage_offset() * tensor.itemsize - start

    def launch(self, kernel: Kernel, arguments: Sequence[Any], **geometry: Any) -> None:
        number = self.kernels.setdefault(kernel, len(self.kernels))
        self.steps.append({"kernel": number, "arguments": encode(arguments, self.place), **geometry})

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        name, named = str(operator).removeprefix("aten."), named or {}
        if operator.is_view or name in _ALLOCATIONS or operator.namespace == "profiler":  # as PyTorch 2.9 calls
            return operator(*arguments, **named)
        if operator.namespace != "aten":
            raise EngineError(f"its code calls {operator}, which only Inductor has")
        step = {
            "operator": name,
            "arguments": encode(arguments, self.place),
            "named": {key: encode(value, self.place) for key, value in named.items()},
        }
        returned = operator(*arguments, **named)
        results = enumerate(returned if isinstance(returned, list | tuple) else [returned])
        made = [{"index": i, "buffer": self._add(t, None), "layout": layout(t)} for i, t in results if self._is_new(t)]
        self.steps.append(step | {"results": made})
        return returned


def record(compiled: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> dict[str, Any]:
    """`watch_kernels` must have been called before the code was compiled."""
    compiled(*arguments)  # The first run times each kernel's candidates.
    runs = []
    for _ in range(2):
        with Recorder(arguments) as recorder:
            Recorder.active = recorder
            outputs = compiled(*arguments)
            Recorder.active = None
        runs.append((recorder, encode(outputs, recorder.place)))
    (first, _), (recorder, views) = runs
    if len(first.buffers.keys() & recorder.buffers.keys()) != len(arguments):
        raise EngineError("its code keeps a tensor from one run to the next")
    return {
        "arguments": list(map(layout, arguments)),
        "kernels": [{"code": pack(code), "name": name, "shared": shared} for code, name, shared in recorder.kernels],
        "sizes": recorder.sizes,
        "steps": recorder.steps,
        "outputs": views,
    }


def watch_kernels(where: Any) -> None:
    if where.type != "cpu":
        torch._C._StaticCudaLauncher = _WatchedLauncher(torch._C._StaticCudaLauncher)
        return
    load = CppPythonBindingsCodeCache.load_pybinding

    def load_watched(*arguments: Any, **named: Any) -> Callable[..., None]:
        call = load(*arguments, **named)
        kernel = Path(call.__self__.__file__).read_bytes(), "kernel", 0

        def watched(*values: Any) -> None:
            if Recorder.active is not None:
                Recorder.active.launch(kernel, values)
            call(*values)

        return watched

    CppPythonBindingsCodeCache.load_pybinding = load_watched


class _WatchedLauncher:
    """Stands in for the launcher through which Inductor loads and starts each Triton kernel."""

    def __init__(self, launcher: Any) -> None:
        self._launcher = launcher
        self._kernels: dict[int, Kernel] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def _load_kernel(self, path: str, name: str, shared: int, device: int) -> Any:
        loaded = self._launcher._load_kernel(path, name, shared, device)
        *_, function, _registers, _spills = loaded
        self._kernels[function] = Path(path).read_bytes(), name, shared
        return loaded

    def _launch_kernel(self, *call: Any) -> None:
        function, *grid, warps, _shared, types, arguments, _stream = call
        if Recorder.active is not None:
            Recorder.active.launch(self._kernels[function], arguments, grid=grid, warps=warps, types=types)
        self._launcher._launch_kernel(*call)
