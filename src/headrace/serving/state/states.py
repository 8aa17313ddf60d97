"""A session's states, over all its devices."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property

from headrace.errors import ClosedError
from headrace.runtime.state.pairing import Pairs, check_pairs, find_pairs
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.latency import Latencies
from headrace.serving.merge.limits import Limits
from headrace.serving.router import Router
from headrace.serving.state.state import State
from headrace.serving.state.stepper import Stepper


class States:
    """It starts nothing until the first state is made."""

    def __init__(self, routers: Sequence[Router], dispatcher: Dispatcher, limits: Limits | None, most: int) -> None:
        """`most` is the size that the queue gets then."""
        self._routers, self._dispatcher, self._limits, self._most = routers, dispatcher, limits, most
        self.steppers: list[Stepper] = []
        self._opening, self._closed = threading.Lock(), False

    @cached_property
    def _found(self) -> Pairs:
        return find_pairs(self._routers[0].traits.inputs, self._routers[0].traits.outputs)

    def open(self, session: object, carry: object, latencies: Latencies) -> State:
        """On the device that has the fewest."""
        traits = self._routers[0].traits
        pairs = self._found if carry is None else check_pairs(carry, traits.inputs, traits.outputs)
        with self._opening:
            if self._closed:
                raise ClosedError("the session is closed")
            for router in self._routers[len(self.steppers) :]:
                self.steppers.append(Stepper(router, self._dispatcher, self._limits, latencies))
                self._dispatcher.widen(self._most)
            return min(self.steppers, key=lambda stepper: len(stepper.states)).open(session, pairs)

    def stats(self) -> dict[str, int]:
        """To add to the session's."""
        steppers = self.steppers
        return {
            "requests": sum(stepper.uncounted for stepper in steppers),
            "merged": sum(stepper.merged for stepper in steppers),
            "merged_launches": sum(stepper.launches for stepper in steppers),
            "device_bytes": sum(stepper.account.nbytes for stepper in steppers if stepper.is_on_host),
            "states": sum(len(stepper.states) for stepper in steppers),
            "state_bytes": sum(stepper.account.nbytes for stepper in steppers),
        }

    def explain(self) -> Iterator[str]:
        for stepper in self.steppers:
            yield from stepper.explain()

    def close(self) -> None:
        with self._opening:
            self._closed = True
        for stepper in self.steppers:
            stepper.close()
