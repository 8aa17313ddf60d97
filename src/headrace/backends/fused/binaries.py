"""Loading and launching the kernels that Inductor compiled, without importing Inductor or Triton."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from headrace.drivers.memory_file import memory_file

Launch = Callable[[dict[str, Any], Sequence[Any]], None]
"""Takes a recorded step and its arguments, with each tensor as its address."""


@cache
def load(code: bytes, name: str, shared: int, where: Any) -> Launch:
    """Kernels are small and buckets share many, so each is loaded once and stays until the process ends."""
    descriptor = memory_file("kernel")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    path = f"/proc/self/fd/{descriptor}"
    if where.type == "cpu":  # The loader knows a library by its path, so the descriptor must never be reused.
        entry = ctypes.CDLL(path)[name]
        return lambda _, arguments: entry(*map(ctypes.c_void_p, arguments))
    launcher = torch._C._StaticCudaLauncher
    try:
        *_, function, _registers, _spills = launcher._load_kernel(path, name, shared, where.index)
    finally:
        os.close(descriptor)

    def launch(step: dict[str, Any], arguments: Sequence[Any]) -> None:
        stream = torch.cuda.current_stream(where).cuda_stream
        launcher._launch_kernel(function, *step["grid"], step["warps"], shared, step["types"], tuple(arguments), stream)

    return launch
