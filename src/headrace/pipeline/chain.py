"""The short way through a line of built sessions on one stream.

Each lane's outputs are copied straight into the next one's inputs, and one event ends the whole request. That halves
the driver calls of a stage and leaves out its tensors and pools. Whatever is unusual is left to a `Trip`.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from headrace.device.batch import Batch
from headrace.device.native_batch import open_batch
from headrace.device.staging import inspect
from headrace.device.stream import Stream
from headrace.pipeline.wiring import Stage
from headrace.session.intake import Want
from headrace.session.lanes import Lane
from headrace.session.packing import put
from headrace.session.plan import Plan, cut
from headrace.session.promoter import CROWDED
from headrace.session.readout import Flight, Output
from headrace.session.router import Router
from headrace.session.session import Session
from headrace.shapes.layout import Place
from headrace.shapes.padding import Fill, Rows, corner_copies, repeat_copies

_MOST_SHAPES = 1024


class _Handover(NamedTuple):
    """One input, from the outputs of the lane numbered `giver`."""

    giver: int
    source: int
    target: int
    constant: bytes
    constants: int
    copies: list[Rows]
    repeats: list[Rows]


def _handover(giver: int, output: Output, place: Place, fill: Fill) -> _Handover:
    shape, itemsize = output.shape, place.dtype.itemsize
    constants = prod(place.shape) if any(shape[axis] != place.shape[axis] for axis in fill.axes) else 0
    copies = list(corner_copies(shape, place.shape, output.place.shape, itemsize))
    repeats = list(repeat_copies(shape, place.shape, itemsize, fill.axes))
    return _Handover(giver, output.place.offset, place.offset, fill.constant, constants, copies, repeats)


class _Link(NamedTuple):
    router: Router
    plans: object
    """The table that `plan` came from. The router replaces it when its plans are out of date."""
    plan: Plan
    handovers: list[_Handover]


class Chain:
    def __init__(self, stages: Sequence[Stage], want: Want) -> None:
        self._stages, self._want = stages, want
        self._routers = [stage.step._router for stage in stages if isinstance(stage.step, Session)]
        # Pipelines that share sessions lock their lanes in the same order.
        self._locking_order = sorted(range(len(stages)), key=lambda index: id(self._routers[index]))
        self._links: dict[Hashable, list[_Link]] = {}

    def start(self, feed: Any, stream: Stream, is_callers: bool, waits: bool) -> Flight | None:
        """None, with nothing queued, unless every stage can replay."""
        intake = self._routers[0].intake
        if (seen := inspect(feed, intake.names, intake.dtypes)) is None:
            return None
        key, values = seen
        if (links := self._links.get(key) or self._link(key)) is None:
            return None
        if any(mask.hides_a_whole_row(values) for mask in links[0].plan.masks):
            return None
        lanes = []
        for router, plans, plan, _ in links:
            lane = plan.bucket.pick(stream)
            if lane is None or plan.bucket.crowding >= CROWDED or router.catalog.plans is not plans:
                self._links.pop(key, None)
                return None
            lanes.append(lane)
        queue = partial(self._queue, links, lanes, values, stream, waits)
        if (flight := _holding([lanes[index] for index in self._locking_order], queue)) is None:
            return None
        for router, _, plan, _ in links:
            router.counts.requests += 1
            router.note_replay(plan)
        flight.waits = not is_callers or bool(self._want.host)
        return flight

    def _link(self, key: Hashable) -> list[_Link] | None:
        links: list[_Link] = []
        latest: dict[str, tuple[int, Output]] = {}
        for stage, router in zip(self._stages, self._routers, strict=True):
            sources = [latest[stage.reads[name]] for name in router.intake.names] if links else []
            plans = router.catalog.plans
            plan = plans.get(tuple(output.shape for _, output in sources) if links else key)
            if plan is None or plan.split or router.promoter.obstacle is not None:
                return None
            if not plan.bucket.lanes or plan.bucket.refusal or (packing := plan.bucket.packing) is None:
                return None
            ends = zip(sources, packing.places, router.policy.fills, strict=False)
            handovers = [_handover(*source, place, fill) for source, place, fill in ends]
            latest.update((name, (len(links), output)) for name, output in cut(plan.bucket.outputs, plan.cuts).items())
            links.append(_Link(router, plans, plan, handovers))
        if len(self._links) >= _MOST_SHAPES:
            self._links.clear()
        self._links[key] = links
        return links

    def _queue(self, links: list[_Link], lanes: list[Lane], values: list[Any], stream: Stream, waits: bool) -> Flight:
        batch = open_batch(stream) if all(lane.graph is not None for lane in lanes) else Batch(stream)
        before = [(lane, lane.on, lane.last) for lane in lanes]
        try:
            return self._fill(batch, links, lanes, values, waits)
        except BaseException:
            if batch.is_behind():  # each lane's next request must still follow the one before this
                for lane, on, last in before:
                    lane.on, lane.last = on, last
            raise

    def _fill(self, batch: Batch, links: list[_Link], lanes: list[Lane], values: list[Any], waits: bool) -> Flight:
        first, last = links[0], links[-1]
        for link, lane in zip(links, lanes, strict=True):
            lane.move_to(batch.stream, batch)
            if link is first:
                assert first.plan.bucket.packing is not None
                held = first.plan.bucket.packing.load(values, (), waits, lane.inputs, batch, first.router.pools)
            for giver, source, target, constant, constants, copies, repeats in link.handovers:
                target += lane.inputs
                if constants:
                    batch.fill(target, constant, constants)
                put(copies, target, lanes[giver].outputs + source, batch)
                if repeats:
                    put(repeats, target, target, batch)
            lane.add_to(batch)
        readout = last.plan.readouts.get(self._want) or last.plan.readout(self._want)
        flight = readout.start(lanes[-1].outputs, held, batch, last.router.pools)
        for lane in lanes:
            lane.last = flight.done
        return flight


def _holding(lanes: list[Lane], queue: partial[Flight]) -> Flight | None:
    """Nested `with` blocks, which unlike a list of acquired locks cannot lose one to Ctrl-C."""
    if not lanes:
        return queue()
    with (lane := lanes.pop()).lock:
        return None if lane.instance is None else _holding(lanes, queue)
