"""The route of each request."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from headrace.device.device import PINNED_LIMIT, Device
from headrace.device.pool import Pools
from headrace.device.staging import inspect
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.engines import open_engine
from headrace.errors import ClosedError, DeviceError, EngineError
from headrace.session import routes
from headrace.session.budget import Budget
from headrace.session.catalog import Catalog
from headrace.session.cold import CpuRoute
from headrace.session.futures import Chore, Pending
from headrace.session.intake import Intake, Want
from headrace.session.lanes import Bucket
from headrace.session.options import Options
from headrace.session.packing import Packing
from headrace.session.pieces import in_pieces
from headrace.session.plain import Plain
from headrace.session.plan import Plan
from headrace.session.policy import Policy
from headrace.session.prebuild import Prebuilder
from headrace.session.promoter import CROWDED, Promoter
from headrace.session.readout import Flight
from headrace.session.stopwatch import Mark, Stopwatch
from headrace.session.survey import Survey

_AGING_MASK = 4096 - 1
_NO_GAIN = "on the CPU there are no copies or launches to save"


@dataclass(slots=True)
class Counts:
    requests: int = 0
    replays: int = 0
    eager_runs: int = 0
    cold_runs: int = 0
    padded: int = 0


class Router:
    def __init__(
        self, model: Any, device: Device, options: Options, engine: str, settings: Mapping[str, Any], example: Any
    ) -> None:
        self.device, self.options, self.counts = device, options, Counts()
        is_host = device.driver.is_host
        self.is_direct = is_host and not options.named and options.graphs in ("auto", False)
        building = Pools(device, 1 << 62, PINNED_LIMIT)
        self.engine = open_engine(
            engine, model, device, building, settings, instances=not self.is_direct, example=example
        )
        try:
            self.traits = traits = self.engine.traits
            self.budget = Budget(device, options.memory_limit, traits.weight_bytes, building)
            self.is_direct &= not (traits.compiles and options.graphs)
            pads = options.graphs and traits.capture_obstacle is None
            study = Survey(self.engine, traits.opaque.example).study if traits.opaque and pads else None
            self.policy = Policy(traits, options, study)
        except BaseException:
            self.engine.close()
            raise
        self.pools = self.budget.pools
        self.intake = Intake(traits, device, self.budget.largest_request, self.budget.name)
        self.catalog = Catalog(self.policy, pads_at_any_cost=is_host or traits.replans or not options.auto)
        self.promoter = Promoter(self.engine, options, self.policy, self.catalog, self.budget, building)
        self.prebuilder = Prebuilder(self.engine, self.intake, self.policy, self.catalog, self.promoter)
        self.notes: list[str] = []
        """For `explain`, on the plan and the cache."""
        self.ends: list[Callable[[], object]] = []
        if self.is_direct:
            self.promoter.obstacle = _NO_GAIN
        self.cpu = CpuRoute(self.engine, self.promoter, options.cold == "auto" and not is_host)
        self.plain = Plain(self.engine, self.intake, self.pools, self.is_direct)
        self.plain_reason = traits.plain_reason or (_NO_GAIN if self.is_direct else None)
        self.stopwatch = Stopwatch(device)
        self.overridden: str | None = None
        self._names, self._dtypes = self.intake.names, self.intake.dtypes

    def start(self, feed: Any, want: Want, given: Stream | None, waits: bool) -> Pending:
        """Host inputs have been read on return, unless the caller `waits`, which means that it finishes at once."""
        if (seen := inspect(feed, self._names, self._dtypes)) is not None:
            key, values = seen
            plan = self.catalog.plans.get(key) or self._plan(key, values)
            self.counts.requests += 1
            return self._route(plan, values, (), want, given, waits)
        on_device: Sequence[int]
        producers: list[Stream] = []
        if (tensors := self.intake.own_tensors(feed)) is not None:
            values, on_device = tensors, range(len(tensors))
        else:
            converted, producers = self.intake.convert(feed, given)
            if self.needs_plain(converted):
                self.counts.requests += 1
                return self.plain.start(converted, want, given, waits)
            values = [converted[name] for name in self._names]
            on_device = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
        plan = self.plan_for(values)
        self.counts.requests += 1
        pending = self._route(plan, values, on_device, want, given, waits)
        for producer in producers:
            producer.wait(pending.done)
        return pending

    def needs_plain(self, converted: Mapping[str, Any]) -> bool:
        if len(converted) > len(self._names):
            self.overridden = next(name for name in converted if name not in self._names)
            return True
        return self.traits.plain_reason is not None

    def plan_for(self, values: list[Any]) -> Plan:
        key = tuple([value.shape for value in values])
        return self.catalog.plans.get(key) or self._plan(key, values)

    def _plan(self, key: Hashable, values: list[Any]) -> Plan:
        shapes = tuple(value.shape for value in values)
        nbytes = self.intake.check(self.intake.required, shapes)
        pads = self.plain_reason is None and self.promoter.by_shape
        tests = pads or (self.options.named and not self.plain_reason and not self.traits.opaque)
        for candidate in self.policy.to_test(shapes) if tests else ():
            self.promoter.test(candidate, values)
        return self.catalog.plan(key, shapes, nbytes, pads)

    def _route(
        self, plan: Plan, values: list[Any], on_device: Sequence[int], want: Want, given: Stream | None, waits: bool
    ) -> Pending:
        for mask in plan.masks:
            if mask.hides_a_whole_row(values):
                plan = self.catalog.exact(plan.shapes, plan.nbytes)
        bucket = plan.bucket
        if self.promoter.obstacle is not None or plan.split is not None or bucket.refusal is not None:
            return self._slow_route(plan, values, on_device, want, given, waits)
        if (lane := bucket.pick(given)) is None:
            flight = None
        elif bucket.requests < bucket.next_timing:
            flight = routes.replay(lane, plan, values, on_device, want, given, waits, self.pools)
        else:
            replay = partial(routes.replay, lane, plan, values, on_device, want, given, waits, self.pools)
            flight = self.stopwatch.time(bucket, replay)
        if flight is None:
            return self._slow_route(plan, values, on_device, want, given, waits)
        # The device is at work by now, so what follows costs no latency.
        self.note_replay(plan)
        if bucket.crowding >= CROWDED:
            self.promoter.widen(bucket, values)
        if given is not None and not want.host:
            flight.waits = False
        return flight

    def note_replay(self, plan: Plan) -> None:
        self.counts.replays += 1
        self.counts.padded += plan.padded
        self._note(plan.bucket)

    def _note(self, bucket: Bucket) -> None:
        bucket.uses += 1
        bucket.requests += 1
        if not self.counts.requests & _AGING_MASK:
            self.catalog.age()
            self.promoter.keep_within_limit()

    def _slow_route(
        self, plan: Plan, values: list[Any], on_device: Sequence[int], want: Want, given: Stream | None, waits: bool
    ) -> Pending:
        host_to_host = not on_device and not want.device and given is None
        if self.traits.plain_reason is not None or (self.is_direct and host_to_host):
            self._note(plan.bucket)
            return self.plain.start(dict(zip(self._names, values, strict=True)), want, given, waits)
        deferred = not waits and not on_device and given is None
        if deferred and (plan.split or not self.traits.needs_order):
            copies = routes.snapshot(values)
            return Chore(lambda: self._route(plan, copies, (), want, None, True).finish(), plan.nbytes)
        if (split := plan.split) is not None:
            if host_to_host:
                return Chore(partial(in_pieces, split, values, want, self._start_piece), plan.nbytes)
            return self._route(self.catalog.exact(plan.shapes, plan.nbytes), values, on_device, want, given, waits)
        bucket, promoter = plan.bucket, self.promoter
        self._note(bucket)
        pending: Pending | None = None
        try:
            if (lane := bucket.pick(given)) is not None and lane.graph is None and bucket.packing is not None:
                request = (values, on_device, want, given, waits, self.pools, self.traits)
                pending = self._eagerly(bucket, partial(routes.eager, lane, bucket.packing, plan.cuts, *request))
            if pending is not None:
                self.counts.padded += plan.padded
            elif host_to_host and self.cpu.is_sooner(plan):
                pending = self.cpu.run(plan, dict(zip(self._names, values, strict=True)), want)
            if pending is None:
                bucket = promoter.any_shape
                pending = self._at_exact_shape(plan, values, on_device, want, given, waits)
        except EngineError as error:
            blame = partial(self.plain.blame, dict(zip(self._names, values, strict=True)), error)
            return Chore(blame, 0) if deferred else blame()
        finally:
            promoter.heed()
        if bucket.crowding >= CROWDED and not self.is_direct:
            promoter.widen(bucket, values)
        if promoter.by_shape and not plan.bucket.lanes:
            promoter.consider(plan, values)
        if plan.bucket.refusal is None and (promoter.obstacle is None or (promoter.by_shape and lane is None)):
            self.counts.cold_runs += 1
        else:
            self.counts.eager_runs += 1
        promoter.keep_within_limit()
        if isinstance(pending, Flight) and given is not None and not want.host:
            pending.waits = False
        return pending

    def _eagerly(self, bucket: Bucket, run: Callable[[Mark | None], Flight | None]) -> Flight | None:
        """A shape's first run is not typical of it."""
        return self.stopwatch.time(bucket, run) if bucket.requests > max(1, bucket.next_timing) else run(None)

    def _at_exact_shape(
        self, plan: Plan, values: list[Any], on_device: Sequence[int], want: Want, given: Stream | None, waits: bool
    ) -> Flight:
        packing = plan.packing = plan.packing or Packing(
            plan.shapes, self._dtypes, self.policy.fills, self.options.staging_threads
        )
        bucket = self.promoter.any_shape
        bucket.requests += 1
        while (lane := bucket.pick(given)) is not None:
            started = perf_counter()
            run = partial(
                routes.eager, lane, packing, {}, values, on_device, want, given, waits, self.pools, self.traits
            )
            if (flight := run() if self.promoter.by_shape else self._eagerly(plan.bucket, run)) is not None:
                self.cpu.ran_on_device(plan, perf_counter() - started)
                return flight
        raise ClosedError("the session is closed")

    def _start_piece(self, piece: list[Any], want: Want) -> Pending:
        return self._route(self.plan_for(piece), piece, (), want, None, True)

    def close(self) -> None:
        self.promoter.close()
        steps: list[Callable[[], None]] = [
            self.stopwatch.close,
            self.engine.close,
            self.budget.close,
            self.device.sweep,
            self.device.driver.free_graph_memory,
        ]
        for step in steps:
            with no_capture, suppress(DeviceError):  # after a fatal error nothing can be freed
                step()
        self.catalog.forget_plans()
        while self.ends:
            self.ends.pop(0)()
