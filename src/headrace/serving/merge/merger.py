"""Which requests join a batch, and which go alone. It stands in front of one router."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from headrace.device.foreign import is_foreign
from headrace.device.staging import inspect
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.runtime.pending import OnThread, Pending, Results, in_flight
from headrace.runtime.request import Want
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.merge.batch import Kind, row_shapes
from headrace.serving.merge.launcher import Launcher
from headrace.serving.merge.limits import Limits
from headrace.serving.merge.permit import Permit, Rows
from headrace.serving.router import Router
from headrace.serving.warmup import warm_up
from headrace.shapes.padding import resize
from headrace.shapes.specs import Array, Shape

_MOST_BYTES = 64 << 20
"""Of a batch's inputs and results. Far below this, copies cost more than the launches that are saved."""
_MOST_SHAPES = 4096
_as_bytes = np.ndarray.tobytes


class Merger:
    """Takes requests in a router's place."""

    def __init__(self, router: Router, dispatcher: Dispatcher, limits: Limits) -> None:
        self._router, self._dispatcher = router, dispatcher
        self._permit = permit = Permit(router, limits.largest_batch)
        self.launcher = Launcher(router, dispatcher, permit, limits.longest_wait)
        self._names, self._dtypes = router.intake.names, router.intake.dtypes
        self._is_opaque = router.traits.opaque is not None
        self._kinds: dict[tuple[Shape, ...], Kind] = {}
        self._known: dict[bytes, tuple[Kind | None, int]] = {}
        """For each set of shapes, its kind if it can be merged, and its number of rows."""

    def start(self, feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        """As the router's."""
        permit, launcher = self._permit, self.launcher
        if caller_stream is not None or want.device or permit.reason or (self._is_opaque and permit.has_lapsed()):
            return self._router.start(feed, want, caller_stream, blocks)
        if (seen := inspect(feed, self._names, self._dtypes)) is None:
            feed = self._converted(feed)
            if (seen := inspect(feed, self._names, self._dtypes)) is None:
                return self._router.start(feed, want, None, blocks)
        key, values = seen
        kind, rows = self._known.get(key) or self._classify(key, values)
        if kind is None or rows >= kind.most:
            return self._router.start(feed, want, None, blocks)
        nbytes = rows * kind.row_bytes + kind.shared_bytes
        if launcher.unfinished or launcher.flying:
            return in_flight(launcher.join(kind, want, rows, nbytes, [*map(_as_bytes, values)]), nbytes)
        return OnThread(partial(self._run_alone, feed, want)) if blocks else self._submit_alone(feed, want, nbytes)

    def _run_alone(self, feed: Any, want: Want) -> Results:
        token = object()
        try:
            self.launcher.flying.add(token)
            return self._router.start(feed, want, None, True).finish()
        finally:
            self.launcher.flying.discard(token)  # Ctrl-C can strike on entering a function, but not before this
            self.launcher.landed(token)

    def _submit_alone(self, feed: Any, want: Want, nbytes: int) -> Pending:
        landed = partial(self.launcher.landed, token := object())
        try:
            self.launcher.flying.add(token)
            return in_flight(self._dispatcher.track(self._router.start(feed, want, None, False), None, landed), nbytes)
        except BaseException:
            landed()
            raise

    def _converted(self, feed: Any) -> Any:
        """Lists, and arrays of another layout. Other libraries' tensors may be on a device, and go alone."""
        if not isinstance(feed, Mapping) or any(isinstance(v, Tensor) or is_foreign(v) for v in feed.values()):
            return feed
        return self._router.intake.convert(feed, None)[0]

    def _classify(self, key: bytes, values: list[Array]) -> tuple[Kind | None, int]:
        """Raises InputError for shapes that the model does not take."""
        intake = self._router.intake
        intake.check(intake.required, [value.shape for value in values])
        self._permit.ask(values)
        if (rows := self._permit.rows) is None:
            return None, 0
        if len(self._known) >= _MOST_SHAPES:
            self._known, self._kinds = {}, {}
        self._known[key] = known = self._kind(rows, values)
        return known

    def _kind(self, rows: Rows, values: list[Array]) -> tuple[Kind | None, int]:
        sizes = {values[index].shape[axis] for index, axis in rows.inputs.items()}
        if len(sizes) > 1 or not all(value.size for value in values):  # broadcasting would tie rows to others
            return None, 0
        router = self._router
        pads = router.table.by_shape
        kind = Kind(rows, values, pads, min(_MOST_BYTES, router.budget.largest_request))
        return self._kinds.setdefault(row_shapes(rows, values), kind), sizes.pop()

    def warm_up(self, feeds: Iterable[Mapping[str, Any]], want: Want) -> None:
        """Once the feeds' own shapes are built: decide whether to merge, and build the sizes that they merge to."""
        router = self._router
        for feed in feeds:
            arrays = router.intake.on_host(feed)
            if self._permit.reason or (seen := inspect(arrays, self._names, self._dtypes)) is None:
                continue
            self._permit.ask(seen[1], now=True)
            warm_up(router, (), want)
            kind, rows = self._classify(*seen)
            if kind is None or not kind.pads:
                continue
            if (compiled := (plan := router.plan_for(seen[1])).compiled) is not None:
                index, axis = next(iter(kind.rows.inputs.items()))
                output_bytes = sum(place.nbytes for place in compiled.outputs.values())
                kind.fit(output_bytes // plan.bucket.key.shapes[index][axis])
            if rows < kind.most:
                sizes = kind.rows.sizes[: sum(size < kind.most for size in kind.rows.sizes) + 1]
                warm_up(router, [self._resized(seen[1], kind, size) for size in sizes if size > rows], want)

    def _resized(self, values: list[Array], kind: Kind, size: int) -> dict[str, Array]:
        axes = kind.rows.inputs
        resized = [resize(value, axes[index], size) if index in axes else value for index, value in enumerate(values)]
        return dict(zip(self._names, resized, strict=True))

    @property
    def awaits_a_request(self) -> bool:
        """Whether it has nothing to report yet."""
        return not (self._permit.asked or self._permit.reason)

    def explain(self) -> str:
        merged, launches = self.launcher.merged, self.launcher.launches
        shared = f" {merged:,} requests shared {launches:,} launches, each counted above as one." if launches else ""
        return self._permit.explain() + shared
