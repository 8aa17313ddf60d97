"""Choosing an engine for a model."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from headrace.errors import DeviceError, InputError

if TYPE_CHECKING:  # A compile's worker process starts sooner without them.
    from headrace.backends.protocol import Backend
    from headrace.device.device import Device
    from headrace.device.pool import Pools

_NAMES = ("auto", "onnxruntime", "migraphx", "torch")
SUBSTITUTE = "in MIGraphX's place"
"""The engine of a piece whose shapes follow its values, for each of which MIGraphX would compile."""
PROGRAM_SUFFIX = "mxr"
"""Of the files that hold compiled programs."""


Opener: TypeAlias = "Callable[[Pools, bool], Backend]"
"""`open_backend`, with all but its `pools` and `instances` given."""


def opener(
    name: str, model: Any, device: Device, options: Mapping[str, Any], example: Mapping[str, Any] | None = None
) -> Opener:
    return lambda pools, instances: open_backend(
        name, model, device, pools, options, instances=instances, example=example
    )


def open_backend(
    name: str,
    model: Any,
    device: Device,
    pools: Pools,
    options: Mapping[str, Any],
    *,
    instances: bool,
    example: Mapping[str, Any] | None = None,
) -> Backend:
    """`instances` says whether more than the shared instance may be asked for."""
    is_auto, name = name == "auto", name if name == SUBSTITUTE else engine_for(name, model, device, options)
    if is_code(model) or (name == "torch" and example is not None):  # A package's file may have any name.
        with _needing("torch", device):
            from headrace.backends.torch.backend import TorchBackend
        return TorchBackend(model, device, options, example)
    if example is not None:
        raise InputError("example= is for PyTorch models; an ONNX model declares its own inputs, so leave it out")
    if name in ("migraphx", SUBSTITUTE):
        with _needing("rocm"):
            from headrace.backends.migraphx.backend import open_migraphx
        return open_migraphx(model, device, pools, options, is_wanted=name != SUBSTITUTE)
    if device.driver.kind == "hip" and name == "onnxruntime":
        raise DeviceError(
            f"engine='onnxruntime' cannot run on {device.name}: its MIGraphX provider takes no stream of ours; "
            "use engine='migraphx', or device='cpu'"
        )
    with _needing({"hip": "rocm"}.get(device.driver.kind, device.driver.kind)):
        from headrace.backends.lowered.choice import open_onnx
    with _needing("torch", device):
        return open_onnx(model, device, pools, options, "auto" if is_auto else name, instances)


def engine_for(name: str, model: Any, device: Device, options: Mapping[str, Any]) -> str:
    if name not in _NAMES:
        raise InputError(f"unknown engine {name!r}; use {', '.join(map(repr, _NAMES))}")
    if is_code(model):
        if name not in ("auto", "torch"):
            raise InputError(f"engine={name!r} runs only ONNX models, and this one is for PyTorch; use 'auto'")
        return "torch"
    if name != "auto":
        return name
    return "migraphx" if device.driver.kind == "hip" or "target" in options else "onnxruntime"


def programs_option(name: str, model: Any, device: Device, options: Mapping[str, Any]) -> str | None:
    """The option that names a folder for compiled programs, if the engine saves them. Each holds the weights."""
    return "mxr_dir" if engine_for(name, model, device, options) == "migraphx" else None


def is_code(model: Any) -> bool:
    """Whether it is PyTorch's, and not an ONNX graph."""
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model).lower().endswith((".pt2", ".pt", ".pth"))
    exported = getattr(sys.modules.get("torch.export"), "ExportedProgram", ())  # whoever made one has imported it
    return callable(model) or isinstance(model, exported)


@contextmanager
def _needing(extra: str, device: Device | None = None) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        is_amd = device is not None and device.driver.kind == "hip"  # The extra would bring PyTorch's CUDA build.
        fix = "install PyTorch's ROCm build" if is_amd else f"install Headrace with its `{extra}` extra"
        raise DeviceError(f"{error.name} is not installed; {fix}") from error
