"""A model on a device."""

from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from typing import Any, Literal

from headrace.device.device import Device
from headrace.device.stream import Stream
from headrace.session import report
from headrace.session.futures import Pending
from headrace.session.intake import Want, choose_outputs
from headrace.session.opening import open_router
from headrace.session.options import Buckets, Cold, Graphs, Staging
from headrace.session.runner import Feed, Outputs, Runner
from headrace.session.warmup import warm_up
from headrace.shapes.specs import Spec

MOST_BYTES_IN_FLIGHT = 256 << 20


class Session(Runner[Want]):
    """Runs a model. Any number of threads may share it.

    model: ONNX as a path, bytes or a `ModelProto`; or a PyTorch module, function, `ExportedProgram` or compiled .pt2.
    device: "auto" for the best there is, "cuda:N", "hip:N" or "cpu".
    buckets: "auto" pads a batch axis where that is safe and pays; None pads nothing; a dict gives the sizes for each
        dimension name or "input:axis".
    pad: for an input, the number that pads an axis whose rows are not independent, or "edge". The default is 0.
    lossy: pad the named axes even if that changes results.
    graphs: "auto" captures on a GPU, True on the CPU too, "warmup" only inside `warmup`, False never.
    cold: "auto" lets the CPU answer a new shape when it is sooner; "device" does not.
    lanes: the requests of one shape that may run at once. By default lanes are added as concurrency calls for them.
    memory_limit: bytes, or a size such as "2GiB", for weights, buffers, graphs and engine instances.
    engine: "auto", "onnxruntime", "migraphx" or "torch".
    options: the engine's own.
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
        device: str | Device = "auto",
        *,
        buckets: Buckets = "auto",
        pad: Mapping[str, Any] | None = None,
        lossy: bool = False,
        graphs: Graphs = "auto",
        cold: Cold = "auto",
        lanes: int | None = None,
        memory_limit: int | str | None = None,
        engine: str = "auto",
        options: Mapping[str, Any] | None = None,
        example: Feed | None = None,
        staging: Staging = "copied",
        staging_threads: int | None = None,
        plan: Any = None,
        cache_dir: str | PathLike[str] | Literal[False] | None = None,
    ) -> None:
        self._router = router = open_router(
            model,
            Device(device),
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
        self.inputs, self.outputs = router.traits.inputs, router.traits.outputs
        in_flight = min(MOST_BYTES_IN_FLIGHT, router.pools.pinned.limit // 4)
        super().__init__(router.device, in_flight, router.close)
        self._start = router.start  # type: ignore[method-assign,assignment]  # one call fewer on every request

    def _choose(self, outputs: Outputs, to: str) -> Want:
        return choose_outputs([spec.name for spec in self.outputs], outputs, to)

    def _start(self, feed: Feed, want: Want, stream: Stream | None, waits: bool) -> Pending:
        return self._router.start(feed, want, stream, waits)

    def warmup(self, *feeds: Feed) -> None:
        """Build the buckets of these feeds now, and wait for that and for any other build under way."""
        self._enter()
        warm_up(self._router, feeds, self._everything)

    def explain(self) -> str:
        """Which axes are padded, which route each shape takes, and why."""
        return report.explain(self._router)

    def stats(self) -> dict[str, int]:
        router, promoter = self._router, self._router.promoter
        return {
            **asdict(router.counts),
            "builds": promoter.builds,
            "building": promoter.pending,
            "buckets": len(promoter.built),
            "lanes": max(len(bucket.lanes) for bucket in [promoter.any_shape, *promoter.built]),
            **asdict(router.pools.traffic),
            **router.budget.held(),
        }
