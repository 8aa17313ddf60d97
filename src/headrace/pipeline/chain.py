"""The short way through a line of built sessions on one stream.

Their programs are joined into one: each one's outputs are copied straight into the next one's inputs, and one event
ends the whole request. That halves the driver calls of a stage and leaves out its tensors and pools. Whatever is
unusual is left to a `PipelineRun`.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from headrace.buckets.bucket import Compiled
from headrace.buckets.plan import Plan
from headrace.buckets.scheduler import CROWDED
from headrace.device.staging import inspect
from headrace.device.stream import Stream
from headrace.pipeline.wiring import Stage
from headrace.runtime.outputs import OnDevice, Output
from headrace.runtime.placement import Placement, cut
from headrace.runtime.program import GraphProgram, Replay
from headrace.runtime.request import Request, Want
from headrace.runtime.route import Route
from headrace.runtime.steps import Copy, Step
from headrace.serving.router import Router
from headrace.session.session import Session

_MOST_SHAPES = 1024


class _Link(NamedTuple):
    """One stage, at the shapes that reach it."""

    router: Router
    plan: Plan
    compiled: Compiled
    placement: Placement
    sources: list[tuple[int, Output]]
    """For each input, the number of the stage that makes it, and as which output."""


class _Line:
    """The stages for one shape of the feed, and their joined steps for each choice of lanes."""

    def __init__(self, links: list[_Link]) -> None:
        first, last = links[0].placement, links[-1].placement
        self.links, self.placement = links, Placement(first.packing, first.sizes, last.places, last.cuts)
        self._replays: dict[tuple[GraphProgram, ...], Replay] = {}

    def replay(self, programs: list[GraphProgram]) -> Replay:
        if (replay := self._replays.get(key := tuple(programs))) is None:
            lanes, steps = [program.lane for program in programs], list[Step]()
            for link, program in zip(self.links, programs, strict=True):
                packing = link.placement.packing
                for (maker, output), place, fill in zip(link.sources, packing.places, packing.fills, strict=False):
                    steps.append(Copy(output, programs[maker].replay.outputs, place, program.replay.inputs, fill))
                steps += program.replay.steps
            if len(self._replays) >= _MOST_SHAPES:
                self._replays.clear()
            replay = self._replays[key] = Replay(lanes, programs[0].replay.inputs, steps, programs[-1].replay.outputs)
        return replay


class Chain:
    """A pipeline's stages, where each feeds only later ones and the last gives all the results."""

    def __init__(self, stages: Sequence[Stage], want: Want) -> None:
        self._stages, self._want = stages, want
        self._routers = [stage.step.router for stage in stages if isinstance(stage.step, Session)]
        # Pipelines that share sessions lock their lanes in the same order.
        self._locking_order = sorted(range(len(stages)), key=lambda index: id(self._routers[index]))
        self._lines: dict[Hashable, _Line] = {}

    def start(self, feed: Any, stream: Stream, is_callers: bool, blocks: bool) -> OnDevice | None:
        """None, with nothing queued, unless every stage can replay."""
        first = self._routers[0]
        if (seen := inspect(feed, first.intake.names, first.intake.dtypes)) is None:
            return None
        key, values = seen
        if (line := self._lines.get(key) or self._link(key)) is None:
            return None
        if any(mask.hides_a_whole_row(values) for mask in line.links[0].plan.masks):
            return None
        programs = []
        for router, plan, compiled, _, _ in line.links:
            program = compiled.pick(stream)
            is_stale = router.table.epoch != plan.epoch or compiled.crowding >= CROWDED
            # Other kernels are tried on a request's values, which only a stage's own router sees.
            is_due = plan.bucket.demand.requests >= plan.bucket.demand.review_at
            if not isinstance(program, GraphProgram) or is_stale or is_due:
                self._lines.pop(key, None)
                return None
            programs.append(program)
        request, pools = Request(values, self._want, (), stream, blocks), line.links[-1].router.pools
        queue = partial(line.replay(programs).queue, request, line.placement, pools, None, stream, False)
        if (pending := _holding([programs[index] for index in self._locking_order], queue)) is None:
            return None
        for link in line.links:
            link.router.requests += 1
            link.router.note(link.plan, Route.REPLAY, None)
        pending.waits = not is_callers or bool(self._want.host)
        return pending

    def _link(self, key: Hashable) -> _Line | None:
        links: list[_Link] = []
        latest: dict[str, tuple[int, Output]] = {}
        for stage, router in zip(self._stages, self._routers, strict=True):
            sources = [latest[stage.reads[name]] for name in router.intake.names] if links else []
            plan = router.table.plans.get(tuple(output.shape for _, output in sources) if links else key)
            if plan is None or plan.split or plan.routes[False] is not Route.REPLAY:
                return None
            compiled, placement = plan.compiled, plan.placement
            # True sizes travel in an upload, which only the first stage has.
            if compiled is None or placement is None or (links and placement.sizes):
                return None
            latest.update((name, (len(links), out)) for name, out in cut(placement.places, placement.cuts).items())
            links.append(_Link(router, plan, compiled, placement, sources))
        if len(self._lines) >= _MOST_SHAPES:
            self._lines.clear()
        self._lines[key] = line = _Line(links)
        return line


def _holding(programs: list[GraphProgram], queue: partial[OnDevice]) -> OnDevice | None:
    """Nested `with` blocks, which unlike a list of acquired locks cannot lose one to Ctrl-C."""
    if not programs:
        return queue()
    with (program := programs.pop()).lane.lock:
        return None if program.instance is None else _holding(programs, queue)
