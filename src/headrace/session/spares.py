"""Engine instances between one lane and the next.

On a GPU, ONNX Runtime loses tens of kilobytes of host memory with each session that it destroys, so traffic that
keeps retiring buckets would grow without end.
"""

from contextlib import suppress
from typing import NamedTuple

from headrace.device.stream import no_capture
from headrace.engines.protocol import Instance
from headrace.errors import HeadraceError
from headrace.session.budget import Budget

MOST_SPARES = 8


class Spare(NamedTuple):
    instance: Instance
    nbytes: int
    """What it took when it was new."""


class Spares:
    """They count against the limit, but give way to any lane."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._kept = budget, list[Spare]()

    def keep(self, spare: Spare) -> None:
        self._kept.append(spare)
        self._budget.spare_bytes += spare.nbytes

    def take(self) -> Spare | None:
        if not self._kept:
            return None
        self._budget.spare_bytes -= self._kept[-1].nbytes
        return self._kept.pop()

    def trim(self, most: int = MOST_SPARES) -> None:
        while self._kept and (len(self._kept) > most or self._budget.is_exceeded()):
            device = self._kept[-1].instance.stream.device
            with no_capture, suppress(HeadraceError):
                self.take()
                device.sweep()
