"""A router whose requests run through the pieces of its model."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any, cast

from headrace.backends.protocol import Backend, Call
from headrace.device.staging import inspect
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import EngineError, ModelError
from headrace.models.onnx.cut import Cut, Kind, Piece
from headrace.runtime.pending import Pending, Results
from headrace.runtime.plain import Plain, call_engine
from headrace.runtime.request import Want, on_host
from headrace.runtime.route import COUNTS, Route
from headrace.serving.pieces import Recipe, account, payoff
from headrace.serving.pieces.demand import Demand
from headrace.serving.pieces.members import Members, Unfit, stand_ins
from headrace.serving.pieces.run import Observer, Run
from headrace.serving.pieces.shares import SharedBudget
from headrace.serving.pieces.whole import WholeBackend
from headrace.serving.router import Router
from headrace.serving.warmup import warm_up
from headrace.shapes.specs import Shape

_MOST_WANTS = _MOST_WARMED_SHAPES = 64
_MOST_SHAPES = 4096


class _InPieces(Pending):
    """A request that occupies the thread that finishes it, and that knows its route only then."""

    def __init__(self, work: Callable[[], tuple[Results, Route]], nbytes: int) -> None:
        self._work, self.nbytes = work, nbytes
        self._results: Results | None = None

    def finish(self) -> Results:
        if self._results is None:
            self._results, self.route = self._work()
        return self._results


class PiecesRouter(Router):
    """To the layers above it is the router of a model that cannot be captured. Its own table stays empty."""

    budget: SharedBudget

    def __init__(self, whole: Router, cut: Cut, recipe: Recipe) -> None:
        device, options = whole.device, whole.options
        backend = WholeBackend(whole, cut.whole, recipe, lambda: self._members.open_whole())
        super().__init__(lambda *_: backend, device, options, SharedBudget)
        self._cut, self._members = cut, Members(device, options, cut.whole, recipe, self.budget)
        on_cpu = cast(Backend, SimpleNamespace(run=backend.run_on_cpu, traits=self.traits))
        self._on_cpu = Plain(on_cpu, self.blame, self.pools, is_direct=False)
        self._demands: dict[Want, Demand] = {}
        self._takes_arrays: dict[Piece, bool] = {}
        self._sizes: dict[object, int] = {}
        """The bytes of each set of shapes that has been checked."""
        self._idle_streams: deque[Stream] = deque()
        self._unfit: Unfit | None = None
        self._has_run = False
        self._payoff: payoff.Payoff | None = None
        is_small = self.traits.weight_bytes <= payoff.LARGEST_WEIGHTS
        if self.fallback is not None and is_small and not self.scheduler.only_in_warmup:
            calls: dict[str, Call] = {"on the CPU": backend.run_on_cpu}
            if not (whole.traits.replans or whole.traits.refusals or whole.traits.is_random):  # a look is slow or risky
                calls["on the device"] = backend.run
            self._payoff = payoff.Payoff(calls, self.scheduler.add_job)
        self.fallback = None
        self._only = cut.only_piece()
        self.reads_between_pieces = self._only is None
        self.warm_up_pieces = self._warm_up

    def open_first(self, planned: Sequence[Mapping[str, Shape]]) -> None:
        """With the session, so that it can build what a plan or the cache names."""
        first = self._cut.main.steps[0]
        if isinstance(first, Piece) and (given := stand_ins(first, self.intake.specs)) is not None:
            try:
                router = self._members.get(first, given, ()).router
            except Unfit as unfit:
                self._unfit = unfit
                return
            if first.kind is Kind.CAPTURED:
                seeds = [] if first.seeds is None else [first.seeds]
                router.prebuilder.expect([(*(shapes[name] for name in first.inputs), *seeds) for shapes in planned])
                router.prebuilder.start()

    def start(self, feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        given, nbytes, producers = self._take(feed, caller_stream)
        if self._runs_whole(given):
            return self._start_whole(feed, want, caller_stream, blocks)
        if self._only is not None and all(0 not in value.shape for value in given.values()):
            with suppress(Unfit):  # `_finish` meets it again
                router, feed = self._for_only(self._only, feed, given)
                self.requests += 1
                return router.start(feed, want, caller_stream, blocks)
        if producers or not blocks:
            # The caller may overwrite its inputs once we return. Copying a tensor also holds up its producer.
            given = {
                name: self._own_copy(feed[name], caller_stream) if isinstance(value, Tensor) else value.copy()
                for name, value in given.items()
            }
        pending = _InPieces(partial(self._finish, given, want, caller_stream if blocks else None, nbytes), nbytes)
        if blocks:
            pending.finish()  # now, since the caller's stream must have all the work before what is queued next
        return pending

    def _runs_whole(self, given: Mapping[str, Any]) -> bool:
        return self.needs_plain(given) or (self._unfit is not None and self._unfit.is_lasting)

    def _take(self, feed: Any, caller_stream: Stream | None) -> tuple[dict[str, Any], int, list[Stream]]:
        """The values, their bytes, and the streams of other libraries that are making them."""
        if (seen := inspect(feed, self._names, self._dtypes)) is None:
            given, producers = self.intake.convert(feed, caller_stream)
            return given, sum(getattr(value, "nbytes", 0) for value in given.values()), producers
        key, values = seen
        if (nbytes := self._sizes.get(key)) is None:
            if len(self._sizes) >= _MOST_SHAPES:
                self._sizes = {}
            nbytes = self._sizes[key] = self.intake.check(self.intake.required, [value.shape for value in values])
        return dict(zip(self._names, values, strict=True)), nbytes, []

    def _own_copy(self, tensor: Any, caller_stream: Stream | None) -> Tensor:
        return self.device.upload(tensor, caller_stream or self.device.idle_stream())

    def _start_whole(self, feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        pending = self._members.open_whole().start(feed, want, caller_stream, blocks)
        self._count(Route.EAGER)
        return pending

    def _for_only(self, piece: Piece, feed: Any, given: Mapping[str, Any]) -> tuple[Router, dict[str, Any]]:
        """The router of the model's only piece, and its feed."""
        member = self._members.get(piece, [given[name] for name in piece.inputs], ())
        values = [feed[name] for name in piece.inputs] + member.made_inputs((), (), self.budget)
        return member.router, dict(zip(member.router.intake.names, values, strict=True))

    def _count(self, route: Route) -> None:
        self.requests += 1
        self.counts[route] += 1

    def _finish(
        self, given: dict[str, Any], want: Want, caller_stream: Stream | None, nbytes: int
    ) -> tuple[Results, Route]:
        is_host_to_host = caller_stream is None and not want.device and Tensor not in map(type, given.values())
        others, started = self._payoff if is_host_to_host else None, perf_counter()
        try:
            if others is not None and (way := others.choose(nbytes)) is not None and way.call is not None:
                results, route = call_engine(way.call, given, want), Route.EAGER
            else:
                way, (results, route) = None, self._run_pieces(given, want, caller_stream)
        except (Unfit, EngineError) as error:
            self._give_way(error, given, want)
            return self._finish_whole(given, want, caller_stream), Route.EAGER
        self._count(route)
        if others is not None and route is not Route.COLD:
            others.note(way, given, want, nbytes, perf_counter() - started)
        return results, route

    def _finish_whole(self, given: dict[str, Any], want: Want, caller_stream: Stream | None) -> Results:
        """An odd request may ask for no random numbers. ONNX Runtime's CUDA kernel then ends the process."""
        if self.traits.is_random and not self._runs_whole(given):
            with suppress(EngineError, ModelError):  # some operators and types exist only on the GPU
                results = self._on_cpu.start(given, want, caller_stream, True).finish()
                self._count(Route.EAGER)
                return results
        return self._start_whole(given, want, caller_stream, True).finish()

    def _give_way(self, error: Unfit | EngineError, given: Mapping[str, Any], want: Want) -> None:
        """Raises if the request is at fault. The engine may accept a model and yet fail on a part of it."""
        if isinstance(error, EngineError):
            try:
                self.backend.run_on_cpu({name: on_host(value) for name, value in given.items()}, want.names)
            except (EngineError, ModelError):
                self.blame(given, error)
            error = Unfit(f"a piece failed where the whole does not ({error})", is_lasting=not self._has_run)
        self._unfit = Unfit(str(error), is_lasting=error.is_lasting)  # without the frames, which hold tensors

    def _run_pieces(
        self, given: Mapping[str, Any], want: Want, caller_stream: Stream | None, observer: Observer | None = None
    ) -> tuple[Results, Route]:
        """The request is a replay if every captured piece that it reached was."""
        if (demand := self._demands.get(want)) is None:
            if len(self._demands) >= _MOST_WANTS:
                self._demands = {}
            demand = self._demands[want] = Demand(self._cut.main, want, partial(self._wants_arrays, want))
        stream = caller_stream or self._own_stream()
        try:
            run = Run(self.device, self._members, self.budget, demand, stream, observer)
            results = run.results(self._cut.main, {**self._cut.constants, **given}, want)
            if caller_stream is None and want.device:
                self.pools.wait(stream.record())
        finally:
            if caller_stream is None:
                self._idle_streams.append(stream)
        if not run.takes_arrays.items() <= self._takes_arrays.items():
            self._takes_arrays, self._demands = self._takes_arrays | run.takes_arrays, {}
        self._has_run = True
        self.padded += run.is_padded and observer is None
        if Route.COLD in run.routes:
            return results, Route.COLD
        if run.routes != {Route.REPLAY}:
            return results, Route.EAGER
        self.fused += run.is_fused and observer is None
        return results, Route.REPLAY

    def _own_stream(self) -> Stream:
        """One caller stays on one stream, where its lanes and memory are already in order."""
        try:
            return self._idle_streams.pop()
        except IndexError:
            return self.device.stream()

    def _wants_arrays(self, want: Want, piece: Piece) -> bool:
        return piece.kind is Kind.HOST or (not want.device and self._takes_arrays.get(piece, False))

    def _warm_up(self, feeds: list[Mapping[str, Any]], want: Want) -> None:
        """Only a run shows the shapes that reach a piece. A second run leaves in the pools what a request takes."""
        samples: defaultdict[Router, dict[object, dict[str, Any]]] = defaultdict(dict)

        def note(router: Router, values: Iterable[Any]) -> None:
            if len(samples[router]) < _MOST_WARMED_SHAPES:
                arrays = [on_host(value) for value in values]
                key = tuple(array.shape for array in arrays), router.table.guards.read(arrays)
                samples[router].setdefault(key, dict(zip(router.intake.names, arrays, strict=True)))

        given = [self.intake.on_host(feed) for feed in feeds]
        for observer in (note, lambda *_: None):
            for values in given:
                self._rehearse(values, want, observer)
            for router in self._members.routers():
                names = router.traits.output_names
                warm_up(router, samples.pop(router, {}).values(), Want(names, names, ()))
                router.scheduler.keep_within_limit()

    def _rehearse(self, given: dict[str, Any], want: Want, observer: Observer) -> None:
        try:
            if self._runs_whole(given):
                warm_up(self._members.open_whole(), [given], want)
            elif self._only is None:
                self._run_pieces(given, want, None, observer)
            else:
                router, feed = self._for_only(self._only, given, given)
                observer(router, feed.values())
        except (Unfit, EngineError) as error:
            self._give_way(error, given, want)

    def stats(self, of_one: Callable[[Router], dict[str, int]]) -> dict[str, int]:
        own = of_one(self)
        pieces = [of_one(router) for router in self._members.routers()]
        for each in pieces[:1] if self._only is not None else ():
            own |= {key: own[key] + each[key] for key in ("padded", "fused_replays", *COUNTS.values())}
        return account.with_pieces(own, pieces)

    def explain(self, of_one: Callable[[Router], str]) -> str:
        lines = [of_one(self).splitlines()[0], *self.notes]
        if self.overridden is not None:
            lines.append(f"Requests that give the optional input {self.overridden!r} run the model whole.")
        if (unfit := self._unfit) is not None:
            lines.append(f"{'Requests run' if unfit.is_lasting else 'Some requests ran'} the model whole: {unfit}.")
        if self._payoff is not None and (ways := self._payoff.explain()) is not None:
            lines.append(ways)
        return "\n".join([*lines, *account.describe(self._cut.main, self._members, of_one)])

    def stop_compiling(self) -> None:
        for router in self._members.routers():
            router.stop_compiling()

    def close(self) -> None:
        self.scheduler.close()  # first, since its jobs may run the whole model
        self._members.close()
        self._idle_streams.clear()
        super().close()
