"""Building the shapes of a plan or of an earlier run before any request, and so on made-up values."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.engines.protocol import Engine
from headrace.errors import HeadraceError
from headrace.session.build import Build
from headrace.session.builder import Steps
from headrace.session.catalog import Catalog
from headrace.session.evidence import crop
from headrace.session.intake import Intake
from headrace.session.lanes import Lane
from headrace.session.policy import Policy
from headrace.session.promoter import Promoter
from headrace.session.roster import MOST_BUCKETS
from headrace.shapes.compare import OTHER_KERNELS, agree, is_exact, variant
from headrace.shapes.specs import Array, Shape

_AT_ONCE = 2
"""Each holds memory while it waits for a caller to hold, and the shapes of real requests need their turn too."""


class Foreseen(NamedTuple):
    shapes: tuple[Shape, ...]
    lanes: int = 1
    outputs: dict[str, Shape] | None = None
    """As real requests had them."""


class Prebuilder:
    def __init__(self, engine: Engine, intake: Intake, policy: Policy, catalog: Catalog, promoter: Promoter) -> None:
        self._engine, self._intake, self._policy, self._catalog = engine, intake, policy, catalog
        self._promoter, self._outputs = promoter, engine.traits.output_names
        self._queue: deque[Foreseen] = deque()
        self._turns = threading.Semaphore(_AT_ONCE)
        self.built = 0

    def expect(self, samples: Sequence[tuple[Shape, ...]]) -> None:
        """The shapes of requests, which are not yet those of buckets."""
        self._queue += map(Foreseen, self._policy.foresee(samples)[:MOST_BUCKETS])

    def add(self, buckets: Sequence[Foreseen]) -> None:
        self._queue.extendleft(reversed(buckets))
        self.start()

    def start(self, *, in_warmup: bool = False) -> None:
        if self._queue and (in_warmup or not self._promoter.only_in_warmup):
            for _ in range(_AT_ONCE):
                if self._turns.acquire(blocking=False):
                    self._promoter.add_job(self._work())

    def _work(self) -> Steps:
        try:
            while self._queue and self._promoter.by_shape:
                yield from self._build(self._queue.popleft())
        finally:
            self._turns.release()

    def _build(self, foreseen: Foreseen) -> Steps:
        bucket = self._catalog.exact(foreseen.shapes, 0).bucket
        make_up, vet = partial(self._sample, foreseen.shapes), partial(self._vet, foreseen)
        if not bucket.lanes and (yield from self._promoter.prebuild(bucket, foreseen.lanes, make_up, vet)):
            self.built += 1
            self._catalog.forget_plans()
        yield None

    def _sample(self, shapes: tuple[Shape, ...]) -> list[Array]:
        traits = self._engine.traits
        if traits.is_random or (traits.capture_obstacle is not None and not traits.builds_each_shape):
            raise HeadraceError("this model's work may depend on values")
        self._intake.check(self._intake.required, shapes)
        if any(0 in shape for shape in shapes):
            raise HeadraceError("it has no values")
        sample = self._made_up(shapes, is_second=False)
        if any(map(is_exact, sample)):  # an index out of range is an error on the CPU, and can be fatal on a GPU
            members = rows.members if (rows := self._policy.rows()) else ()
            self._engine.run_on_cpu(self._feed(crop(sample, members, 1)), self._outputs)
            if not traits.opaque:  # with two rows, since the first may have no zero
                second = crop(self._made_up(shapes, is_second=True), members, 2)
                self._engine.run_on_cpu(self._feed(second), self._outputs)
        return sample

    def _made_up(self, shapes: tuple[Shape, ...], is_second: bool) -> list[Array]:
        """Positive floats suit a root, a logarithm or a divisor. Integers of 0 and 1 suit an index or a mask."""
        random, arrays = np.random.default_rng(int(is_second)), []
        for spec, shape in zip(self._intake.required, shapes, strict=True):
            if opaque := self._engine.traits.opaque:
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

    def _vet(self, foreseen: Foreseen, build: Build, lane: Lane) -> None:
        """A build's own check shows nothing if the made-up values do not reach the results."""
        expected = build.expected
        if foreseen.outputs and foreseen.outputs != {name: array.shape for name, array in expected.items()}:
            raise HeadraceError("made-up values give its outputs other shapes than requests did")
        if lane.graph is None:
            return
        second = self._made_up(foreseen.shapes, is_second=True)
        replayed = build.replay(lane, second)
        is_blind = all(agree(replayed[name], array) for name, array in expected.items())
        if is_blind or any(np.isnan(array).any() for array in expected.values()):
            raise HeadraceError("made-up values do not show whether its graph is right")
        if any(map(is_exact, second)) and not self._engine.traits.opaque:  # the build had no other integers to try
            plain = self._engine.run(self._feed(second), self._outputs)
            for name, array in zip(self._outputs, plain, strict=True):
                if not agree(replayed[name], array, OTHER_KERNELS):
                    raise HeadraceError(f"its graph gave another result for {name!r}")
