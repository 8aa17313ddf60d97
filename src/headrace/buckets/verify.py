"""Checking a new program's results against the engine's own."""

from collections.abc import Mapping
from contextlib import suppress

from headrace.backends.protocol import Backend, Call
from headrace.errors import EngineError
from headrace.runtime.pending import Results
from headrace.shapes.compare import OTHER_KERNELS, agree, is_mostly_near, is_near
from headrace.shapes.specs import Array

_PROVEN = 5 * OTHER_KERNELS
"""The slack for cached fused kernels that have passed this check before."""


def first_difference(actual: Results, expected: Results, slack: float) -> str | None:
    return next((name for name, array in expected.items() if not agree(actual[name], array, slack)), None)


class Reference:
    """The engine's answer to one request, from the model as it is. Raises EngineError if the engine rejects that."""

    def __init__(self, backend: Backend, feed: Mapping[str, Array], *, prefers_cpu: bool) -> None:
        self._feed, self._names = feed, backend.traits.output_names
        self._may_flip = backend.traits.may_flip
        first, self._second = backend.rehearse, backend.run_on_cpu
        if prefers_cpu:
            with suppress(EngineError):  # some operators and types exist only on the GPU
                self.results, self._second = self._run(backend.run_on_cpu), first
                return
        self.results = self._run(first)

    def _run(self, call: Call) -> Results:
        return dict(zip(self._names, call(self._feed, self._names), strict=True))

    def disagreement(self, actual: Results, *, is_proven: bool = False) -> str | None:
        """The first output that rounding does not explain.

        A deep model can magnify rounding past any fixed bound. The engine's CPU and device answers then differ too.
        The second answer can take seconds, so code that `is_proven` by an earlier check gets a wider bound first.
        """
        flipped = [name for name in self._may_flip if is_mostly_near(actual[name], self.results[name])]
        actual = actual | {name: self.results[name] for name in flipped}
        if (name := first_difference(actual, self.results, _PROVEN if is_proven else OTHER_KERNELS)) is None:
            return None
        with suppress(EngineError):
            other = self._run(self._second)
            return next(
                (name for name in self._names if not is_near(actual[name], self.results[name], other[name])), None
            )
        return name
