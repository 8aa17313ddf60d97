"""Whether a model's requests may share a launch: along which axis, and at which sizes."""

from typing import Any, NamedTuple

from headrace.buckets.builder import Steps
from headrace.buckets.evidence import Experiment
from headrace.buckets.padding import Candidate, Padding, Verdict
from headrace.errors import HeadraceError
from headrace.runtime.request import snapshot
from headrace.serving.router import Router

_LARGEST_SURVEYED = 16
"""Of an opaque model's axis that was named without sizes."""


class Rows(NamedTuple):
    """An axis whose rows are shown not to depend on each other."""

    inputs: dict[int, int]
    """For the index of each input that has the axis, where."""
    outputs: dict[str, int]
    sizes: tuple[int, ...]
    """That a merged launch may have."""
    most: int


class Permit:
    """The decision for one router. The graph must show independent rows, and an experiment must agree."""

    def __init__(self, router: Router, largest: int) -> None:
        self._router, self._largest = router, largest
        self.rows: Rows | None = None
        self.reason: str | None = None
        """Why requests will never be merged."""
        self._setback: str | None = None
        self._due = self.asked = 0
        self._verdict: Verdict | None = None
        self._testing = False
        self._candidate: Candidate | None = None
        traits = router.traits
        if traits.plain_reason is not None:
            self.reason = traits.plain_reason
        elif traits.is_random or traits.keeps_cache:
            self.reason = "the model draws random numbers or keeps state, so a result depends on the other requests"
        elif traits.opaque:
            self._choose(router.table.declared)

    def _choose(self, padding: Padding) -> Candidate | None:
        named = [candidate for candidate in padding.candidates if candidate.named]
        self._candidate = next((candidate for candidate in named if candidate.axis.obstacle is None), None)
        if self._router.traits.opaque:
            found = [f"{candidate.label}: {candidate.axis.obstacle}" for candidate in named]
            reason = "the model's structure cannot be read; name its batch axis in buckets"
        else:
            self._candidate = self._candidate or padding.rows()
            found = [f"{padding.label(axis)}: {axis.obstacle}" for axis in padding.axes]
            reason = "the model has no dynamic axis"
        if self._candidate is None:
            self.reason = found[0] if found else reason
        return self._candidate

    def has_lapsed(self) -> bool:
        """Any run of an opaque model may show that it has state."""
        if (opaque := self._router.traits.opaque) and opaque.obstacle is not None:
            self.rows, self.reason = None, opaque.obstacle
        return self.reason is not None

    def ask(self, values: list[Any], now: bool = False) -> None:
        """While there is neither an axis nor a reason: start the experiment on these inputs, or read its verdict."""
        if self.has_lapsed() or self.rows:
            return
        self.asked += 1
        if self._router.traits.opaque:  # the router surveys a named axis, with hostile neighbours and at each size
            if (candidate := self._candidate) is not None and (verdict := candidate.verdict) is not None:
                self._decide(candidate, verdict, verdict.pads)
            return
        if (now or self.asked > self._due) and not self._testing and all(value.size for value in values):
            sample, self._testing = snapshot(values), True
            self._router.scheduler.add_job(self._test(sample))

    def _test(self, sample: list[Any]) -> Steps:
        router, shapes = self._router, tuple(value.shape for value in sample)
        try:
            if (rewriter := router.traits.rewriter) is not None and rewriter.guards:
                self.reason = f"{rewriter.guards[0]!r} decides a branch or a size, so what the rows do can change"
                return
            padding = router.table.padding(()) or router.studies.study(shapes, ())
            if padding.rows() is None:  # a request that the engine rejects says nothing about the model
                router.backend.run_on_cpu(
                    dict(zip(router.intake.names, sample, strict=True)), router.traits.output_names
                )
                padding = router.studies.study(shapes, ())
            if (candidate := self._choose(padding)) is not None and candidate.size(shapes):
                verdict = Experiment(router.backend, padding, candidate, sample).judge()
                self._decide(candidate, verdict, verdict.splits)
        except HeadraceError as error:  # the request may have been a bad one, so a later one is tried, ever more rarely
            self._setback, self._due = str(error), 2 * self.asked - 1
        finally:
            self._testing = False
        yield None

    def _decide(self, candidate: Candidate, verdict: Verdict, apart: bool) -> None:
        if not apart:
            why = "a row gave another result alone than beside others" if verdict.pads else verdict.reason
            self.reason = f"{candidate.label}: {why}"
            return
        largest = self._largest
        if self._router.traits.opaque and not candidate.sizes:
            largest = min(largest, _LARGEST_SURVEYED)
        sizes = candidate.sizes or (*(1 << power for power in range((largest - 1).bit_length())), largest)
        sizes = sizes[: sum(size < largest for size in sizes) + 1]
        self._verdict = verdict
        self.rows = Rows(dict(candidate.members), dict(candidate.axis.outputs), sizes, min(largest, sizes[-1]))

    def explain(self) -> str:
        if self.has_lapsed():
            return f"Requests are not merged: {self.reason}."
        if self.rows is None or self._verdict is None or self._candidate is None:
            state = f"could not run ({self._setback})" if self._setback else "awaits a request"
            return f"Requests are not merged yet: the experiment {'is running' if self._testing else state}."
        return f"Requests are merged along {self._candidate.label}, up to {self.rows.most}: {self._verdict.reason}."
