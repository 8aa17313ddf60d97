"""Finding out, in the background, which axes may be padded: by reading the graph, or else by experiment."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from headrace.backends.protocol import Backend
from headrace.buckets.bucket import Guards
from headrace.buckets.builder import Steps
from headrace.buckets.evidence import Experiment
from headrace.buckets.padding import Candidate, Padding, has_values
from headrace.buckets.scheduler import Scheduler
from headrace.buckets.table import Table
from headrace.errors import InputError, RewriteError
from headrace.runtime.request import on_host, snapshot
from headrace.shapes.specs import Shape

_TRIES = 3
log = logging.getLogger("headrace")


class Studies:
    """Starts each when it is first needed, so that a model which sees one shape pays for none."""

    def __init__(self, backend: Backend, table: Table, scheduler: Scheduler) -> None:
        self._backend, self._table, self._scheduler = backend, table, scheduler
        self._options = table.declared.options
        self._running: set[object] = set()
        self._doubtful: dict[Guards, list[tuple[Shape, ...]]] = {}
        """The samples of each study that found an axis with no rule. The sample, not the model, may have been odd."""
        self._starting = threading.Lock()

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def is_due(self, shapes: tuple[Shape, ...], guards: Guards) -> bool:
        table, tried = self._table, self._doubtful.get(guards)
        is_wanted = self._options.named or (self._options.auto and table.varied and table.by_shape)
        is_open = table.padding(guards) is None or (tried is not None and len(tried) < _TRIES and shapes not in tried)
        return bool(is_wanted and is_open and has_values(shapes))

    def note(self, shapes: tuple[Shape, ...], guards: Guards, values: list[Any]) -> None:
        """After a request of new shapes."""
        # The branch for an encoder-decoder's first step only ever gets an empty cache, which it ignores.
        whole = tuple(tuple(max(1, size) for size in shape) for shape in shapes) if guards else shapes
        if self.is_due(whole, guards):
            self._start(guards, partial(self._study_then_test, whole, guards), values)
        elif (padding := self._table.padding(guards)) is not None and self._table.by_shape:
            for candidate in padding.to_test(shapes):
                self._start(candidate, partial(self._test, padding, candidate), values)

    def _start(self, subject: object, job: Callable[[list[Any]], Steps], values: list[Any]) -> None:
        if subject not in self._running:
            sample = snapshot(values)  # first, since Ctrl-C here would leave the subject claimed
            if self._claim(subject):
                self._scheduler.add_job(job(sample))

    def _claim(self, subject: object) -> bool:
        with self._starting:
            is_new = subject not in self._running
            self._running.add(subject)
        return is_new

    def study(self, shapes: tuple[Shape, ...], guards: Guards) -> Padding:
        """On the builder's thread."""
        table, rewriter, specs = self._table, self._backend.traits.rewriter, self._table.declared.specs
        try:
            if rewriter is None:
                raise RewriteError(str(self._backend.traits.capture_obstacle))
            named = {spec.name: shape for spec, shape in zip(specs, shapes, strict=True)}
            padding = Padding(specs, rewriter.study(named, table.guards.arrays(guards, shapes)), self._options)
        except (RewriteError, InputError) as error:  # two names may turn out to be one axis
            axes = [replace(axis, obstacle=str(error), no_rule=str(error)) for axis in table.declared.axes]
            padding = Padding(specs, axes, self._options)
        tried = [*self._doubtful.pop(guards, []), shapes]
        if rewriter is not None and any(axis.no_rule for axis in padding.axes) and not self._options.lossy:
            self._doubtful[guards] = tried
        padding.mask(warns=len(tried) == 1)
        table.studied[guards] = padding
        table.forget_plans()
        return padding

    def _study_then_test(self, shapes: tuple[Shape, ...], guards: Guards, sample: list[Any]) -> Steps:
        try:
            padding = self.study(shapes, guards)
            for candidate in filter(self._claim, padding.to_test(shapes) if self._table.by_shape else ()):
                yield from self._test(padding, candidate, sample)
        finally:
            self._running.discard(guards)
        yield None

    def _test(self, padding: Padding, candidate: Candidate, sample: list[Any]) -> Steps:
        try:
            candidate.decide(Experiment(self._backend, padding, candidate, list(map(on_host, sample))).judge())
        except Exception as error:
            candidate.note_failure(error)
        finally:
            self._scheduler.notice_obstacle()
            self._table.forget_plans()
            self._running.discard(candidate)
        yield None
