"""One model on one device: from a feed to a started request."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import numpy as np

from headrace.backends import Opener
from headrace.buckets.bucket import Bucket, Compiled, Guards
from headrace.buckets.budget import Budget
from headrace.buckets.guards import GuardInputs
from headrace.buckets.padding import Padding
from headrace.buckets.plan import Plan
from headrace.buckets.prebuild import Prebuilder
from headrace.buckets.scheduler import CROWDED, Scheduler
from headrace.buckets.studies import Studies
from headrace.buckets.survey import Survey
from headrace.buckets.table import Table
from headrace.device.device import PINNED_LIMIT, Device
from headrace.device.pool import Pools
from headrace.device.staging import inspect
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.errors import ClosedError, DeviceError, EngineError, RewriteError
from headrace.runtime.fallback import Fallback
from headrace.runtime.inputs import Packing
from headrace.runtime.intake import Intake
from headrace.runtime.options import Options
from headrace.runtime.outputs import OnDevice
from headrace.runtime.pending import OnThread, Pending, settled
from headrace.runtime.placement import Placement
from headrace.runtime.plain import Plain
from headrace.runtime.prepared import prepare
from headrace.runtime.request import Request, Want, snapshot
from headrace.runtime.route import Limits, Route
from headrace.runtime.stopwatch import Stopwatch
from headrace.serving.compiling import built_plan
from headrace.serving.splitting import in_parts

_AGING_MASK = 4096 - 1
_NO_GAIN = "on the CPU there are no copies or launches to save"
_REPLAY = Route.REPLAY


class Router:
    """Owns the backend and all that is built on it. The layers above start requests through it, and read its parts."""

    warm_up_pieces: Callable[[list[Mapping[str, Any]], Want], None] | None = None
    reads_between_pieces = False
    """Whether a request waits for the device before all its work is queued."""

    def __init__(
        self,
        open_backend: Opener,
        device: Device,
        options: Options,
        budget: Callable[[Device, int | None, int, Pools], Budget] = Budget,
    ) -> None:
        self.device, self.options = device, options
        is_host = device.driver.is_host
        is_direct = is_host and not options.named and options.graphs in ("auto", False)
        building = Pools(device, 1 << 62, PINNED_LIMIT)
        self.backend = backend = open_backend(building, not is_direct)
        try:
            self.traits = traits = backend.traits
            if traits.keeps_cache:
                self.options = options = replace(options, named={}, lanes=1, staging="copied")
            self.budget = budget(device, options.memory_limit, traits.weight_bytes, building)
            self.intake = intake = Intake(traits, device, self.budget.largest_request, self.budget.name)
            limits, guards = self._limits(is_direct and not (traits.compiles and (options.graphs or traits.rivals)))
            survey = Survey(backend, traits.opaque.example) if traits.opaque and limits.obstacle is None else None
            padding = Padding(intake.required, traits.axes, options, survey.study if survey else None)
        except BaseException:
            backend.close()
            building.close()
            raise
        self.pools = self.budget.pools
        self.table = table = Table(traits, padding, GuardInputs(intake.required, guards), limits, is_host)
        self.scheduler = scheduler = Scheduler(backend, table, self.budget, building)
        self.studies = Studies(backend, table, scheduler)
        self.prebuilder = Prebuilder(backend, intake, table, scheduler, self.studies)
        self.plain = Plain(backend, self.blame, self.pools, limits.direct is not None)
        has_choice = options.cold == "auto" and not (is_host or traits.opaque or traits.is_seeded)
        self.fallback = Fallback(backend, scheduler.is_idle, scheduler.add_job) if has_choice else None
        self.stopwatch = Stopwatch(device)
        self.requests = self.padded = self.fused = 0
        self.counts = [0] * len(Route)
        self.notes: list[str] = []
        """For `explain`, on the plan and the cache."""
        self.ends: list[Callable[[], object]] = []
        self.overridden: str | None = None
        self._names, self._dtypes = intake.names, intake.dtypes

    def _limits(self, is_direct: bool) -> tuple[Limits, Sequence[str]]:
        """And the guards. Where the model can be rewritten, only a build shows whether its obstacle remains."""
        traits = self.traits
        limits = Limits(traits.plain_reason, _NO_GAIN if is_direct else None)
        if is_direct or not self.options.graphs:
            return limits._replace(obstacle=limits.direct or "graphs=False"), ()
        if traits.rewriter is not None:
            with suppress(RewriteError):
                return limits, traits.rewriter.guards
        return limits._replace(obstacle=traits.plain_reason or traits.capture_obstacle), ()

    def start(self, feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        """Host inputs have been read on return, unless the caller `blocks`, which means that it finishes at once."""
        if (seen := inspect(feed, self._names, self._dtypes)) is not None:
            key, values = seen
            table = self.table
            if table.guards.seen or (plan := table.plans.get(key)) is None:
                plan = self.plan_for(values, key)
            self.requests += 1
            prepared = plan.prepared.get(want) if blocks and caller_stream is None else None
            if prepared is not None and (pending := prepared.run(values)) is not None:
                self.note(plan, _REPLAY, values)
                return pending
            return self._run(plan, Request(values, want, (), caller_stream, blocks))
        on_device: Sequence[int]
        producers: list[Stream] = []
        if (tensors := self.intake.own_tensors(feed)) is not None:
            values, on_device = tensors, range(len(tensors))
        else:
            converted, producers = self.intake.convert(feed, caller_stream)
            if self.needs_plain(converted):
                self.requests += 1
                self.counts[Route.PLAIN] += 1
                pending = self.plain.start(converted, want, caller_stream, blocks)
                pending.route = Route.PLAIN
                return pending
            values = [converted[name] for name in self._names]
            on_device = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
        if caller_stream is not None and any(index in on_device for index in self.table.guards.seen):
            caller_stream.synchronize()  # the host reads a guard, and the caller's work may still be writing it
        plan = self.plan_for(values)
        self.requests += 1
        pending = self._run(plan, Request(values, want, on_device, caller_stream, blocks))
        for producer in producers:
            producer.wait(pending.done)
        return pending

    def start_planned(self, plan: Plan, request: Request) -> Pending:
        """For a caller that has checked the values, and has their plan."""
        self.requests += 1
        return self._run(plan, request)

    def needs_plain(self, converted: Mapping[str, Any]) -> bool:
        if len(converted) > len(self._names):
            self.overridden = min(converted.keys() - self._names)
            return True
        return self.traits.plain_reason is not None

    def plan_for(self, values: list[Any], key: Hashable = None) -> Plan:
        """`key` stands for the values' shapes."""
        table = self.table
        key = key or tuple([value.shape for value in values])
        guards: Guards = table.guards.read(values) if table.guards.seen else ()
        if (plan := table.plans.get(key := (key, guards) if guards else key)) is not None:
            return plan
        shapes, guards = tuple(value.shape for value in values), table.guards.note(guards)
        self.intake.check(self.intake.required, shapes)
        if table.limits.plain is None and table.limits.direct is None:
            table.note_shapes(shapes)
            self.studies.note(shapes, guards, values)
        return table.plan(key, shapes, guards)

    def _run(self, plan: Plan, request: Request) -> Pending:
        for mask in plan.masks:
            if mask.hides_a_whole_row(request.values):
                plan = self.table.exact(plan)
        if (route := plan.routes[request.is_host_to_host]) is not _REPLAY or plan.split:
            if self._waits_for_a_compile(plan, route, request) and (built := built_plan(self, plan, request.values)):
                return self._run(built, request)
            slower = self._run_without_graph(plan, route, request)
            slower.route = route
            return slower
        compiled = plan.compiled
        assert compiled is not None and plan.placement is not None
        if (pending := self._on_lane(plan.bucket, compiled, plan.placement, request)) is None:
            return self._run(self._replan(request), request)
        # The device is at work by now, so what follows costs no latency.
        self.note(plan, route, request.values)
        if compiled.crowding >= CROWDED:
            self.scheduler.widen(plan.bucket, compiled, request.values)
        if not (plan.prepared or plan.masks) and request.blocks and request.is_host_to_host:
            for program in compiled.programs[:1]:
                timings = plan.bucket.timings
                plan.prepared[request.want] = prepare(program, plan.placement, request.want, self.pools, timings)
        return pending

    def _waits_for_a_compile(self, plan: Plan, route: Route, request: Request) -> bool:
        """On this thread. Other requests from the host are answered by the CPU, or first go to a worker."""
        if (compiler := self.traits.compiler) is None or plan.compiled is not None or route is Route.PLAIN:
            return False
        if not request.blocks and not request.on_device and request.caller_stream is None:
            return False
        return (self.fallback is None or not request.is_host_to_host) and compiler.would_compile(self._feed(request))

    def _replan(self, request: Request) -> Plan:
        """Its bucket was evicted as the request came."""
        if self.scheduler.closed:
            raise ClosedError("the session is closed")
        self.table.forget_plans()
        return self.plan_for(request.values)

    def _on_lane(self, bucket: Bucket, compiled: Compiled, placement: Placement, request: Request) -> OnDevice | None:
        if (program := compiled.pick(request.caller_stream)) is None:
            return None
        timings = bucket.timings
        timings.countdown -= 1
        if timings.countdown > 0:
            pending = program.run(request, placement, self.pools)
        else:
            pending = self.stopwatch.time(timings, partial(program.run, request, placement, self.pools))
        if pending is not None and request.caller_stream is not None and not request.want.host:
            pending.waits = False
        return pending

    def note(self, plan: Plan, route: Route, values: list[Any] | None, seconds: float = 0) -> None:
        """Count a request that has started. It took `seconds` if it had no program of its own."""
        self.counts[route] += 1
        self.padded += plan.is_padded and plan.compiled is not None
        self.fused += plan.is_fused
        demand = plan.bucket.demand
        demand.uses += 1
        demand.requests += 1
        if plan.wanted is not None and values is not None and not self.studies.are_running:
            self.scheduler.consider(plan, plan.wanted, values, plan.gain or seconds)
        if demand.requests >= demand.review_at and values is not None:
            self.scheduler.challenges.review(plan.bucket, values)
        if not self.requests & _AGING_MASK:
            self.table.age()
            self.scheduler.keep_within_limit()

    def _run_without_graph(self, plan: Plan, route: Route, request: Request) -> Pending:
        values, want = request.values, request.want
        if route is Route.PLAIN:
            self.note(plan, route, None)
            return self.plain.start(self._feed(request), want, request.caller_stream, request.blocks)
        is_deferred = not request.blocks and not request.on_device and request.caller_stream is None
        if is_deferred and (plan.split or not self.traits.needs_order):
            later = Request(snapshot(values), want)
            return OnThread(lambda: self._run(self.plan_for(later.values), later).finish(), plan.nbytes)
        if plan.split is not None:
            if route is Route.SPLIT:
                return OnThread(partial(in_parts, plan.split, values, want, self._start_part), plan.nbytes)
            return self._run(self.table.exact(plan), request)
        started = perf_counter()
        try:
            if self.fallback is not None and request.is_host_to_host and request.blocks:
                is_planned = plan.compiled is not None
                staged = lambda: self._run_eagerly(plan, request).finish()  # noqa: E731
                # Trying another way can hold up the builder for seconds, just when it is needed for a graph.
                explores = not (self.studies.are_running or (plan.wanted and plan.wanted.key.masked))
                results = self.fallback.run(self._feed(request), want, plan.nbytes, staged, is_planned, explores)
                pending = settled(results)
            else:
                pending = self._run_eagerly(plan, request)
        except EngineError as error:
            blame = partial(self.blame, self._feed(request), error)
            return OnThread(blame) if is_deferred else blame()
        finally:
            self.scheduler.notice_obstacle()
        self.note(plan, route, values, perf_counter() - started)
        self.scheduler.keep_within_limit()
        if route is Route.COLD:
            self.scheduler.after_cold_run()
        return pending

    def _run_eagerly(self, plan: Plan, request: Request) -> OnDevice:
        bucket, compiled, pending = plan.bucket, plan.compiled, None
        if compiled is not None and plan.placement is not None and not self.traits.opaque:
            pending = self._on_lane(bucket, compiled, plan.placement, request)
        if pending is None:
            if plan.exact is None:
                packing = Packing(plan.shapes, self._dtypes, self.table.declared.fills, self.options.staging_threads)
                plan.exact = Placement(packing, (), {})
            # A shape's first run is not typical of it, and one that waits for its graph is not worth timing.
            if self.table.by_shape or not bucket.demand.requests:
                bucket.timings.countdown = 2
            if (compiled := self.scheduler.any_shape.compiled) is not None:
                pending = self._on_lane(bucket, compiled, plan.exact, request)
            bucket = self.scheduler.any_shape
        if pending is None or compiled is None:
            raise ClosedError("the session is closed")
        if compiled.crowding >= CROWDED and self.table.limits.direct is None:
            self.scheduler.widen(bucket, compiled, request.values)
        return pending

    def _start_part(self, values: list[Any], want: Want) -> Pending:
        return self._run(self.plan_for(values), Request(values, want))

    def _feed(self, request: Request) -> dict[str, Any]:
        return dict(zip(self._names, request.values, strict=True))

    def blame(self, feed: Mapping[str, Any], error: EngineError) -> NoReturn:
        """The inputs if their sizes disagree, or else the engine."""
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray | Tensor)}
        axes = [axis for padding in list(self.table.studied.values()) for axis in padding.axes]
        if (disagreement := self.intake.disagreement(shapes, axes or self.traits.axes)) is not None:
            raise disagreement from error
        raise error

    def stats(self, of_one: Callable[["Router"], dict[str, int]]) -> dict[str, int]:
        """Like `explain`, it is given what to say of one model. A router of pieces has several."""
        return of_one(self)

    def explain(self, of_one: Callable[["Router"], str]) -> str:
        return of_one(self)

    def stop_compiling(self) -> None:
        """Before the wait for the requests in flight, which may be waiting for a compile."""
        if self.traits.compiler is not None:
            self.traits.compiler.stop()

    def close(self) -> None:
        self.stop_compiling()
        self.scheduler.close()
        steps: list[Callable[[], None]] = [
            self.stopwatch.close,
            self.backend.close,
            self.budget.close,
            self.device.sweep,
            self.device.driver.free_graph_memory,
        ]
        for step in steps:
            with no_capture, suppress(DeviceError):  # after a fatal error nothing can be freed
                step()
        self.table.forget_plans()
        while self.ends:
            self.ends.pop(0)()
