"""A model on a device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any, Literal

from headrace.device.device import Device
from headrace.runtime.options import Buckets, Cold, Graphs, Staging
from headrace.runtime.request import Want, choose_outputs
from headrace.runtime.route import COUNTS
from headrace.serving.dispatcher import WINDOW, Dispatcher
from headrace.serving.futures import MOST_IN_FLIGHT
from headrace.serving.in_place import on_pytorchs_stream
from headrace.serving.latency import KEYS, Latencies
from headrace.serving.merge.limits import Limits, Merge, check_merge, check_queue, for_states
from headrace.serving.merge.merger import Merger
from headrace.serving.router import Router
from headrace.serving.runner import Feed, Outputs, Runner
from headrace.serving.spread import Spread, Start, check_copyable, choose_devices, on_the_host
from headrace.serving.state.state import State
from headrace.serving.state.states import States
from headrace.serving.warmup import warm_up
from headrace.session import report
from headrace.session.opening import open_router
from headrace.shapes.specs import Spec

MOST_BYTES_IN_FLIGHT = 256 << 20
_BATCHES_IN_FLIGHT = 4


class Session(Runner[Want]):
    """Runs a model. Any number of threads may share it.

    model: ONNX as a path, bytes or a `ModelProto`; or a PyTorch module, function, `ExportedProgram` or compiled .pt2.
    device: "auto" for the best there is, "cuda:N", "hip:N" or "cpu"; or a list, to send each request to the least busy.
    buckets: "auto" pads each axis that varies, with the exact result; None pads nothing; a dict gives the sizes
        for each dimension name or "input:axis".
    pad: for an input, the number that pads a lossy axis or one of a PyTorch model, or "edge". The default is 0.
    lossy: pad the named axes even if that changes results.
    graphs: "auto" captures on a GPU, True on the CPU too, "warmup" only inside `warmup`, False never.
    cold: "auto" lets a request with no graph take the quickest way, the CPU included; "device" does not.
    lanes: the requests that may run at once. By default lanes are added as concurrency calls for them.
    merge: let concurrent requests share a launch where that changes no result. True, or a dict with the
        `longest_wait` in seconds and the `largest_batch` in rows.
    queue: the submitted requests that may be in flight, before `submit` waits or raises BusyError.
    memory_limit: bytes, or a size such as "2GiB", for weights, buffers, graphs and engine instances.
    engine: "auto", "onnxruntime", "migraphx" or "torch".
    options: the engine's own. For ONNX, "compile" is True to fuse each bucket at once, and False never to.
    example: for PyTorch, a feed that gives the inputs' names, types and ranks.
    staging: "mapped" lets a graph read and write pinned memory in place of two copies, which can suit small requests.
    staging_threads: the most threads that gather a large request.
    plan: a `Plan` from `tune`, or its path. It sets the keywords that are left at their defaults.
    cache_dir: where what is learned is kept for the next start. By default the user's cache folder; False for nowhere.
    """

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    def __init__(
        self,
        model: Any,
        device: str | Device | Sequence[str | Device] = "auto",
        *,
        buckets: Buckets = "auto",
        pad: Mapping[str, Any] | None = None,
        lossy: bool = False,
        graphs: Graphs = "auto",
        cold: Cold = "auto",
        lanes: int | None = None,
        merge: Merge = False,
        queue: int | None = None,
        memory_limit: int | str | None = None,
        engine: str = "auto",
        options: Mapping[str, Any] | None = None,
        example: Feed | None = None,
        staging: Staging = "copied",
        staging_threads: int | None = None,
        plan: Any = None,
        cache_dir: str | PathLike[str] | Literal[False] | None = None,
    ) -> None:
        self.devices, limits, queue = tuple(choose_devices(device)), check_merge(merge), check_queue(queue)
        open_on = partial(
            open_router,
            model,
            buckets=buckets,
            pad=pad,
            lossy=lossy,
            graphs=graphs,
            cold=cold,
            lanes=lanes,
            memory_limit=memory_limit,
            engine=engine,
            options=options,
            example=example,
            staging=staging,
            staging_threads=staging_threads,
            plan=plan,
            cache_dir=cache_dir,
        )
        self._routers: list[Router] = []
        with ExitStack() as on_failure:
            for each in self.devices:
                self._routers.append(router := open_on(each))
                on_failure.callback(router.close)
                if len(self.devices) > 1:
                    check_copyable(router.traits)
            on_failure.pop_all()
        self.router = self._routers[0]
        """The first device's. Pipelines, the tuner and the drop-in work through it; it is no part of the public API."""
        self.inputs, self.outputs = router.traits.inputs, router.traits.outputs
        self._serve(limits, for_states(limits, merge), queue)

    def _serve(self, limits: Limits | None, of_states: Limits | None, queue: int | None) -> None:
        """Put in front of the routers only what was asked for, so that the rest costs a request nothing."""
        routers, count = self._routers, len(self._routers)
        most_bytes = min(MOST_BYTES_IN_FLIGHT, self.router.pools.pinned.limit // 4)
        most, window = MOST_IN_FLIGHT, WINDOW
        if limits is not None:
            most = window = max(most, _BATCHES_IN_FLIGHT * limits.largest_batch)
        dispatcher = Dispatcher(most_bytes, queue or most * count, window * count, count)
        self._mergers = mergers = [Merger(router, dispatcher, limits) for router in routers] if limits else []
        starts: list[Start] = [merger.start for merger in mergers] or [router.start for router in routers]
        if self.router.traits.keeps_cache:
            starts = [on_pytorchs_stream(self.router)]
        spreads = [Spread(self.devices, starts)] if count > 1 else []
        launchers = [merger.launcher for merger in mergers]
        with_states = _BATCHES_IN_FLIGHT * of_states.largest_batch if of_states else most
        self._states = States(routers, dispatcher, of_states, queue or with_states * count)
        ends = [part.close for part in (self._states, *launchers, dispatcher, *spreads, *routers)]  # type: ignore[attr-defined]
        super().__init__(self.devices[0], dispatcher, *(router.stop_compiling for router in routers), *ends)
        if spreads:
            self._stream = spreads[0].adopt
        self._latencies = Latencies(spreads[0].start if spreads else starts[0])
        self._start = self._latencies.start

    def _choose(self, outputs: Outputs, to: str) -> Want:
        return choose_outputs([spec.name for spec in self.outputs], outputs, to)

    def state(self, carry: Mapping[str, str] | None = None) -> State:
        """A state to pass to each step of one sequence, such as a decoder's cache. It stays on the device.

        carry: for each carried input, the output that is its next value. By default they are found by name and shape.
        """
        self._enter()
        return self._states.open(self, carry, self._latencies)

    def warmup(self, *feeds: Feed, state: State | None = None) -> None:
        """Build the buckets of these feeds now, and wait for that and for any other build under way.

        With `state`, each feed is a possible next step of that state, which is not advanced.
        """
        self._enter()
        if state is not None:
            want = self._of_state(state, None, "host")
            feeds = tuple(state._stepper.whole_feed(state, feed, want) for feed in feeds)
        if len(self.devices) > 1:  # another library's tensor can be read only on its own device
            feeds = tuple(on_the_host(feed, self.devices) for feed in feeds)
        for router in self._routers:
            warm_up(router, feeds, self._everything)
        for merger in self._mergers:
            merger.warm_up(feeds, self._everything)

    def explain(self) -> str:
        """Which axes are padded, which route each shape takes, whether requests are merged, and why."""
        accounts = [router.explain(report.explain) for router in self._routers]
        for index, merger in enumerate(self._mergers):
            # Steps of states never pass through a merger, so "not merged yet" would be untrue of them.
            if not (self._states.steppers and merger.awaits_a_request):
                accounts[index] += f"\n{merger.explain()}"
        return "\n".join([*accounts, *self._states.explain()])

    def stats(self) -> dict[str, int]:
        """The sums over its devices, but the most `lanes` of any, and each route's latency quantiles."""
        totals = total([router.stats(_stats) for router in self._routers])
        launchers = [merger.launcher for merger in self._mergers]
        totals |= {
            "requests": totals["requests"] + sum(launcher.uncounted for launcher in launchers),
            "merged": sum(launcher.merged for launcher in launchers),
            "merged_launches": sum(launcher.launches for launcher in launchers),
            "refused": self._dispatcher.refused,
            **self._latencies.quantiles(),
        }
        return totals | {name: totals.get(name, 0) + count for name, count in self._states.stats().items()}


def total(each: Sequence[dict[str, int]]) -> dict[str, int]:
    totals = Counter[str]()
    for stats in each:
        totals.update({key: count for key, count in stats.items() if key not in KEYS})
    return {**totals, "lanes": max((stats["lanes"] for stats in each), default=0)}


def _stats(router: Router) -> dict[str, int]:
    scheduler, built = router.scheduler, router.table.built
    return {
        "requests": router.requests,
        **{name: router.counts[route] for route, name in COUNTS.items()},
        "padded": router.padded,
        "fused_replays": router.fused,
        "cpu_runs": router.fallback.cpu_runs if router.fallback else 0,
        "builds": scheduler.builds,
        "building": len(scheduler.challenges.urgent)
        + (scheduler.pending and scheduler.pending + len(router.prebuilder.queue)),
        "buckets": len(built),
        "lanes": max(len(bucket.programs) for bucket in (scheduler.any_shape, *built)),
        **asdict(router.pools.traffic),
        **router.budget.held(),
    }
