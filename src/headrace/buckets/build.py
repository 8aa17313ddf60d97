"""Making a bucket's programs: the model is rewritten, and each instance of it is checked, warmed and captured."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from headrace.backends.protocol import Backend, Rewritten
from headrace.buckets.bucket import Compiled, Key
from headrace.buckets.builder import builder
from headrace.buckets.capture import Capture, record_on_cache, time_graph
from headrace.buckets.verify import Reference
from headrace.device.pool import Pools
from headrace.errors import CaptureError, EngineError, RewriteError
from headrace.runtime.eager import EagerProgram
from headrace.runtime.inputs import Packing
from headrace.runtime.lane import Lane
from headrace.runtime.options import Options
from headrace.runtime.pending import Results
from headrace.runtime.placement import Placement
from headrace.runtime.program import GraphProgram, Program
from headrace.runtime.request import Request, Want
from headrace.shapes.compare import is_exact
from headrace.shapes.layout import Layout
from headrace.shapes.padding import Fill, corner
from headrace.shapes.specs import Array, Shape


class Build:
    """One sample request, and the programs that are made and checked with it."""

    def __init__(self, backend: Backend, pools: Pools, options: Options, key: Key, sample: list[Array]) -> None:
        """The sample has the key's shapes, but may be shorter on masked axes."""
        self._backend, self._pools, self._options, self._key, self.sample = backend, pools, options, key, sample
        self._device = pools.device.device
        self._names = [spec.name for spec in backend.traits.inputs if spec.required]
        self._want = Want(names := backend.traits.output_names, names, ())
        self._nbytes = 0
        self.compile_seconds = 0.0
        self.expected: Results = {}
        """The sample's results."""
        self.discard_saved: Callable[[], bool] = lambda: False
        """Whether the rewriting came from a cache. If so, the next one is made anew and replaces it."""

    def rewrite(self, guards: dict[str, Array]) -> tuple[Rewritten, str | None]:
        rewriter, key = self._backend.traits.rewriter, self._key
        assert rewriter is not None
        masked = [(self._names[index], axis) for index, axis in key.masked]
        self.discard_saved = partial(rewriter.discard, self._named(key.shapes), masked, guards)
        try:
            rewritten, obstacle = rewriter.rewrite(self._named(key.shapes), masked, guards, self._shapes(self.sample))
            if rewritten.fit(self._shapes(self.sample)) is None:
                raise RewriteError("its rewriting does not hold for the request that it was made from")
        except RewriteError:
            self._reference(self.sample, True)  # a request that the engine rejects says nothing about the bucket
            raise
        return rewritten, obstacle

    def compiled(self, rewritten: Rewritten | None, fills: Sequence[Fill]) -> Compiled:
        masked = [frozenset(axis for at, axis in self._key.masked if at == index) for index in range(len(fills))]
        fills = [replace(fill, masked=axes) for fill, axes in zip(fills, masked, strict=True)]
        return Compiled(self._packing(rewritten, fills), rewritten)

    def _packing(self, rewritten: Rewritten | None, fills: Sequence[Fill]) -> Packing:
        sizes = list(rewritten.size_inputs.values()) if rewritten else []
        shapes = [*self._key.shapes, *(shape for shape, _ in sizes)]
        dtypes = [*(array.dtype for array in self.sample), *(dtype for _, dtype in sizes)]
        return Packing(shapes, dtypes, [*fills, *[Fill()] * len(sizes)], self._options.staging_threads)

    def program(
        self, compiled: Compiled, lane: Lane | None, *, verifies: bool
    ) -> Generator[bool | None, None, Program]:
        """A graph on the lane, or without one an eager program. If it `verifies`, that is against the engine's answer.

        Raises CaptureError if there can be no graph, and RewriteError if the rewritten model is at fault.
        """
        rewritten, self._nbytes = compiled.rewritten, 0
        if (compiler := self._backend.traits.compiler) is not None:
            started, feed = perf_counter(), dict(zip(self._names, self.sample, strict=True))
            yield from builder.until(prepared := compiler.prepare(rewritten, feed))
            self.compile_seconds = perf_counter() - started
            prepared.result()
        checks = [
            *(self._shorter(rewritten) if verifies and rewritten else ()),
            (self.sample, self._reference(self.sample, rewritten is not None) if verifies else None),
        ]
        yield None
        with self._blaming(rewritten if verifies else None), self._measuring():
            stream = lane.build_stream if lane else self._device.stream()
            instance = (compiled.kernels or self._backend).instance(stream, rewritten)
        names = [*self._names, *(rewritten.size_inputs if rewritten else ())]
        eager = EagerProgram(instance, names)
        obstacle = instance.obstacle
        del instance  # only its program may let go of it, at a safe moment
        try:
            if lane is not None and obstacle is not None:
                raise CaptureError(obstacle)
            yield None
            # The wider bound saves the engine a run on the GPU, which is slow only if it plans for each new shape.
            is_proven = compiled.is_proven and self._backend.traits.replans
            for sample, reference in checks:
                with self._blaming(rewritten if verifies else None), self._measuring():
                    self._run_eagerly(eager, compiled, sample)
                name = reference and reference.disagreement(self.expected, is_proven=is_proven)
                if name is not None:
                    kind, what = (RewriteError, "its rewriting") if rewritten else (CaptureError, "a second instance")
                    raise kind(f"{what} gave another result for {name!r} than the engine")
            program: Program = eager
            if lane is not None:
                capture = Capture(eager, names, compiled, self._pools, self._measuring)
                request, placement = Request(self.sample, self._want), self._placement(compiled, self.sample)
                maps, traits = self._options.staging == "mapped", self._backend.traits
                compiles = traits.compiles and traits.opaque is not None
                program = yield from capture.steps(lane, request, placement, self.expected, maps, compiles)
                if self._backend.traits.keeps_cache:
                    yield from record_on_cache(program)
        except BaseException:
            eager.close()
            raise
        assert program.instance is not None
        told = program.instance.graph_bytes()
        program.nbytes += self._nbytes if told is None else told
        return program

    def replay(self, program: Program, compiled: Compiled, values: list[Array]) -> Results:
        pending = program.run(Request(values, self._want), self._placement(compiled, values), self._pools)
        assert pending is not None
        return pending.finish()

    def time(self, program: Program, compiled: Compiled) -> float:
        assert isinstance(program, GraphProgram)
        request, placement = Request(self.sample, self._want), self._placement(compiled, self.sample)
        return time_graph(program, request, placement, self._pools)

    def _named(self, shapes: Sequence[Shape]) -> dict[str, Shape]:
        return dict(zip(self._names, shapes, strict=True))

    def _shapes(self, arrays: list[Array]) -> dict[str, Shape]:
        return self._named([array.shape for array in arrays])

    def _reference(self, sample: list[Array], is_rewritten: bool) -> Reference:
        """A new shape on the device may take seconds, and would make the cold route plan again too."""
        feed = dict(zip(self._names, sample, strict=True))
        return Reference(self._backend, feed, prefers_cpu=is_rewritten and self._backend.traits.replans)

    def _shorter(self, rewritten: Rewritten) -> list[tuple[list[Array], Reference]]:
        """A sample that fills a masked axis does not try its masks, so one that is cut short is checked too."""
        full = [
            (i, axis) for i, axis in self._key.masked if 1 < self.sample[i].shape[axis] == self._key.shapes[i][axis]
        ]
        for share in (0.75, 0.5, 0.9999) if full else ():
            shapes = [list(array.shape) for array in self.sample]
            for index, axis in full:
                shapes[index][axis] = int(share * shapes[index][axis])
            cut = [np.require(a[corner(tuple(shape))], None, "C") for a, shape in zip(self.sample, shapes, strict=True)]
            if rewritten.fit(self._shapes(cut)) is not None:
                with suppress(EngineError):  # its values may refer to what was cut off
                    return [(cut, self._reference(cut, True))]
        return []

    def _placement(self, compiled: Compiled, sample: list[Array]) -> Placement:
        """With NaN in the padding, which shows through wherever a mask is missing."""
        if compiled.rewritten is None or not self._key.masked:
            assert compiled.packing is not None
            return Placement(compiled.packing, (), compiled.outputs)
        if (fit := compiled.rewritten.fit(self._shapes(sample))) is None:
            raise EngineError("the request does not fit the bucket")
        fills = [
            Fill() if is_exact(a) else Fill(frozenset(range(a.ndim)), np.array(np.nan, a.dtype).tobytes())
            for a in sample
        ]
        cuts = {name: list(enumerate(shape or ())) for name, shape in fit.output_shapes.items()}
        sizes = () if fit.sizes is None else (fit.sizes,)
        return Placement(self._packing(compiled.rewritten, fills), sizes, compiled.outputs, cuts)

    def _run_eagerly(self, eager: EagerProgram, compiled: Compiled, sample: list[Array]) -> None:
        pending = eager.run(Request(sample, self._want), self._placement(compiled, sample), self._pools)
        assert pending is not None
        self.expected = pending.finish()
        if not compiled.programs:
            places = [output.place for output in pending.readout.on_host]
            layout = Layout([place.shape for place in places], [place.dtype for place in places])
            compiled.outputs = dict(zip(self._want.names, layout.places, strict=True))

    @contextmanager
    def _blaming(self, rewritten: Rewritten | None) -> Iterator[None]:
        """The engine has just run this request on the model as it is."""
        try:
            yield
        except EngineError as error:
            if rewritten is None:
                raise
            raise RewriteError(f"the engine cannot run its rewriting: {error}") from error

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """For an engine that does not say what it allocates: the device's count, with whatever others add to it."""

        def used() -> int:
            return self._device.driver.memory()[0] - self._pools.device.held

        before = used()
        yield
        self._nbytes += max(0, used() - before)
