"""What the benchmarks run on."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import onnxruntime

import headrace as hr


@dataclass(frozen=True)
class Machine:
    device: str
    description: str
    torch: bool  # whether PyTorch can use the GPU
    traffic_seconds: float = 30  # how long it is given for each row of real traffic
    fused_cache: Path | None = None  # where the fused rows keep their compiled code from one run to the next

    @property
    def gpu(self) -> bool:
        return self.device != "cpu"


def detect(device: str | None = None) -> Machine:
    """The first NVIDIA GPU if there is one, with its libraries loaded for the peers; else the CPU."""
    device = device or ("cuda:0" if "cuda:0" in hr.devices() else "cpu")
    if device == "cpu":
        return Machine(device, f"CPU ({platform.machine()}, {os.cpu_count()} cores)", torch=False)
    has_torch = _torch_has_cuda()
    if not has_torch:  # importing PyTorch loads the same libraries
        onnxruntime.preload_dlls()
    return Machine(device, hr.Device(device).description, has_torch)


def versions() -> dict[str, str]:
    # ONNX Runtime is asked itself, because several distributions provide that module.
    found = {"python": platform.python_version(), "onnxruntime": onnxruntime.__version__}
    for package in ("headrace", "numpy", "torch", "cuda-bindings", "nvidia-cudnn-cu13", "nvidia-cublas"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _torch_has_cuda() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()
