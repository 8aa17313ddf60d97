"""The latency rows with PyTorch as Headrace's engine, against that engine's own floor."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import headrace as hr
from benchmarks.agreement import Runner
from benchmarks.machine import Machine
from benchmarks.results import Row
from benchmarks.suites import latency
from benchmarks.workloads import Feed, Workload, encoder

CHEAP_SECONDS = 10
"""Headrace is also shown with compile=True, unjudged, where the peer compiled this quickly."""


class OnPyTorch(latency.OnOnnxRuntime):
    def __init__(self, machine: Machine, workload: Workload, example: Feed, results: list[np.ndarray]) -> None:
        from benchmarks.twins import twin

        super().__init__(machine, workload, example, results)
        self._module, self._compiles_cheaply = twin(workload, machine.device), False

    def peers(self) -> dict[str, Callable[[], Runner]]:
        # It goes first: when it records, it frees the cuBLAS workspaces that other graphs point to.
        return {latency.COMPILED: self._compiled_peer, **super().peers()}

    def _compiled_peer(self) -> Runner:
        from benchmarks.torch_peers import torch_compiled

        started = perf_counter()
        run = torch_compiled(self._module, self._example)
        self._compiles_cheaply = perf_counter() - started < CHEAP_SECONDS
        return run

    def floor(self, stack: ExitStack) -> Any:
        from benchmarks.bare_cuda import Stream
        from benchmarks.torch_floor import TorchFloor

        return TorchFloor(stack.enter_context(Stream()), self._module, self._example, self._results)

    def session(self, **keywords: Any) -> hr.Session:
        return hr.Session(self._module, device=self._machine.device, example=self._example, **keywords)

    def variants(self) -> dict[str, Callable[[], hr.Session]]:
        compiled = partial(self.session, options={"compile": True})
        return {"Headrace, compile=True": compiled} if self._compiles_cheaply else {}


ROWS = [
    Row(name, partial(latency.measure, OnPyTorch, *case))
    for name, case in latency.CASES.items()
    if case[0] is not encoder
]
