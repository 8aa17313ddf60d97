"""`torch.compile` of the model's double, once for each bucket."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch

from headrace.models.torch.cache import Storages, standing_in
from headrace.models.torch.tensors import Named

Forward = Callable[[Named, Storages], Named]
log = logging.getLogger("headrace")


class Compiler:
    """Makes the compiled function of each bucket, and shares it while it is in use."""

    def __init__(self, new_double: Callable[[], tuple[Callable[[Named], Named], list[Any]]]) -> None:
        """Each bucket has a double of its own, so that no run waits for a compile."""
        self._new_double = new_double
        self._compiled: WeakValueDictionary[object, Forward] = WeakValueDictionary()

    def compile(self, inputs: Named, blanks: Storages) -> Forward | None:
        """The lanes of a bucket share the result. None, with a warning, if it cannot be compiled."""
        key = tuple(tensor.shape for tensor in inputs.values())
        if (known := self._compiled.get(key)) is not None:
            return known
        (eager, twins), turn = self._new_double(), threading.Lock()

        def entry(inputs: Named) -> Named:
            return eager(inputs)

        # Dynamo compiles one code object only eight times, so each bucket gets its own.
        own = FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
        compiled: Callable[[Named], Named] = torch.compile(own, dynamic=False)
        try:
            with standing_in(blanks, twins):
                compiled({name: tensor.clone() for name, tensor in inputs.items()})
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("torch.compile failed, so this shape's graph holds the model's own kernels: %s", error)
            return None

        def forward(inputs: Named, blanks: Storages) -> Named:
            with turn, standing_in(blanks, twins):
                with suppress(RuntimeError):  # Dynamo refuses calls while another thread traces
                    return compiled(inputs)
                return eager(inputs)

        self._compiled[key] = forward
        return forward
