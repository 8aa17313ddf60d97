"""Building the shapes of a plan or of an earlier run before any request, and so on made-up values."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from headrace.backends.protocol import Backend
from headrace.buckets.bucket import Compiled, Key
from headrace.buckets.build import Build
from headrace.buckets.builder import Steps
from headrace.buckets.eviction import MOST_BUCKETS
from headrace.buckets.evidence import crop
from headrace.buckets.padding import has_values
from headrace.buckets.scheduler import Scheduler
from headrace.buckets.studies import Studies
from headrace.buckets.table import Table
from headrace.buckets.verify import Reference
from headrace.errors import HeadraceError
from headrace.runtime.intake import Intake
from headrace.runtime.program import GraphProgram, Program
from headrace.shapes.compare import agree, is_exact, variant
from headrace.shapes.specs import Array, Shape

_AT_ONCE = 2
"""Each holds memory while it waits for a caller to hold, and the shapes of real requests need their turn too."""


class Foreseen(NamedTuple):
    """A bucket that requests are likely to want."""

    key: Key
    lanes: int = 1
    outputs: dict[str, Shape] | None = None
    """As real requests had them."""


class Prebuilder:
    """The queue of such buckets."""

    def __init__(self, backend: Backend, intake: Intake, table: Table, scheduler: Scheduler, studies: Studies) -> None:
        self._backend, self._intake, self._table = backend, intake, table
        self._scheduler, self._studies, self._outputs = scheduler, studies, backend.traits.output_names
        self.queue: deque[Foreseen] = deque()
        self._samples: list[tuple[Shape, ...]] = []
        self._turns = threading.Semaphore(_AT_ONCE)
        self.built = 0

    def expect(self, samples: Sequence[tuple[Shape, ...]]) -> None:
        """The shapes of requests, which are not yet those of buckets. They do not say what a guard will hold."""
        self._samples = [] if self._table.guards.seen else list(filter(has_values, samples))
        for shapes in self._samples:
            self._table.note_shapes(shapes)

    def add(self, buckets: Sequence[Foreseen]) -> None:
        """They come busiest first. Where builds are slow, the largest goes first, since it can serve for the rest."""
        if self._backend.traits.replans and (masked := [each for each in buckets if each.key.masked]):
            largest = max(masked, key=lambda each: sum(map(prod, each.key.shapes)))
            buckets = sorted(buckets, key=lambda each: each is not largest)
        # The axes are studied on the first bucket, and an empty input says little about them.
        buckets = sorted(buckets, key=lambda each: not has_values(each.key.shapes))
        self.queue.extendleft(reversed(buckets))
        self.start()

    def start(self, *, in_warmup: bool = False) -> None:
        if (self.queue or self._samples) and (in_warmup or not self._scheduler.only_in_warmup):
            for _ in range(_AT_ONCE):
                if self._turns.acquire(blocking=False):
                    self._scheduler.add_job(self._work())

    def _work(self) -> Steps:
        try:
            samples, self._samples = self._samples, []
            if samples and self._studies.is_due(samples[0], ()):
                self._studies.study(samples[0], ())
            keys = dict.fromkeys(self._table.own_bucket(shapes, (), hopeful=True).key for shapes in samples)
            self.queue += map(Foreseen, list(keys)[:MOST_BUCKETS])
            while self.queue and self._table.by_shape:
                yield from self._build(self.queue.popleft())
            self.queue.clear()
        finally:
            self._turns.release()

    def _build(self, foreseen: Foreseen) -> Steps:
        key, bucket = foreseen.key, self._table.bucket(foreseen.key)
        if self._table.padding(key.guards) is None and (key.masked or self._studies.is_due(key.shapes, key.guards)):
            self._table.varied.update(key.masked)
            self._studies.study(key.shapes, key.guards)
        make_up, vet = partial(self._sample, key), partial(self._vet, foreseen)
        if not bucket.programs and (yield from self._scheduler.prebuild(bucket, foreseen.lanes, make_up, vet)):
            self.built += 1
        yield None

    def _sample(self, key: Key) -> list[Array]:
        traits = self._backend.traits
        if traits.is_random or (self._table.limits.obstacle is not None and not traits.builds_each_shape):
            raise HeadraceError("this model's work may depend on values")
        if traits.keeps_cache:
            raise HeadraceError("only a request may write this model's cache")
        self._intake.check(self._intake.required, key.shapes)
        if key.shapes and all(0 in shape for shape in key.shapes):  # A prompt has values, though its cache is empty.
            raise HeadraceError("it has no values")
        sample = self._made_up(key, is_second=False)
        if any(map(is_exact, sample)):  # an index out of range is an error on the CPU, and can be fatal on a GPU
            padding = self._table.padding(key.guards)
            members = rows.members if padding and (rows := padding.rows()) else ()
            self._backend.run_on_cpu(self._feed(crop(sample, members, 1)), self._outputs)
            if not traits.opaque:  # with two rows, since the first may have no zero
                second = crop(self._made_up(key, is_second=True), members, 2)
                self._backend.run_on_cpu(self._feed(second), self._outputs)
        return sample

    def _made_up(self, key: Key, is_second: bool) -> list[Array]:
        """Positive floats suit a root, a logarithm or a divisor. Integers of 0 and 1 suit an index or a mask."""
        random, arrays = np.random.default_rng(int(is_second)), []
        guards = self._table.guards.arrays(key.guards, key.shapes)
        for spec, shape in zip(self._intake.required, key.shapes, strict=True):
            if spec.name in guards:
                array = guards[spec.name].copy()
            elif opaque := self._backend.traits.opaque:
                array = np.resize(opaque.example[spec.name], shape)
                array = variant(array) if is_second else array
            elif np.dtype(spec.dtype).kind not in "biu":
                array = np.asarray(random.random(shape, np.float32) + 0.01).astype(spec.dtype)
            else:
                array = np.ones(shape, spec.dtype)
                if is_second:  # every other one, so that a mask hides no whole row
                    array.reshape(-1)[min(1, array.size - 1) :: 2] = 0
            arrays.append(np.require(array, None, "C"))
        return arrays

    def _feed(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return {name: np.require(array, None, "C") for name, array in zip(self._intake.names, arrays, strict=True)}

    def _vet(self, foreseen: Foreseen, build: Build, program: Program, compiled: Compiled) -> None:
        """A build's own check shows nothing if the made-up values do not reach the results."""
        expected, traits = build.expected, self._backend.traits
        if foreseen.outputs and foreseen.outputs != {name: array.shape for name, array in expected.items()}:
            raise HeadraceError("made-up values give its outputs other shapes than requests did")
        if not isinstance(program, GraphProgram):
            return
        second = self._made_up(foreseen.key, is_second=True)
        replayed = build.replay(program, compiled, second)
        is_blind = all(agree(replayed[name], array) for name, array in expected.items())
        if is_blind or any(np.isnan(array).any() for array in expected.values()):
            raise HeadraceError("made-up values do not show whether its graph is right")
        if any(map(is_exact, second)) and not traits.opaque:  # the build had no other integers to try
            reference = Reference(self._backend, self._feed(second), prefers_cpu=traits.replans)
            if (name := reference.disagreement(replayed)) is not None:
                raise HeadraceError(f"its graph gave another result for {name!r}")
