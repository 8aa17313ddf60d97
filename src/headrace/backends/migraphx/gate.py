"""No program serves until it has given ONNX Runtime's answers. After a wrong one, MIGraphX loses the model."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from headrace.backends.migraphx.check import Arrays, Check, Leeway
from headrace.backends.migraphx.faults import Refused, Wrong
from headrace.backends.migraphx.instance import MigraphxInstance, run_from_host
from headrace.backends.migraphx.model import Model, Shapes, shapes_of
from headrace.backends.migraphx.program import Program
from headrace.backends.migraphx.store import Store
from headrace.backends.migraphx.substitute import Substitute
from headrace.device.pool import Pool
from headrace.device.stream import no_capture
from headrace.errors import CaptureError, ClosedError, EngineError, RewriteError
from headrace.models.onnx.rewriter import Rewriter
from headrace.models.onnx.specialise import Specialised
from headrace.shapes.padding import corner, pad
from headrace.shapes.specs import Array, format_shape

_MOST_VERDICTS = 4096


class Gate:
    """The verdict on each of a session's programs. It is the `Compiler` that the buckets see."""

    def __init__(
        self,
        model: Model,
        rewriter: Rewriter,
        store: Store,
        substitute: Substitute,
        pool: Pool,
        leeway: Callable[[], Leeway],
    ) -> None:
        self._model, self._rewriter, self._store, self._substitute = model, rewriter, store, substitute
        self._pool, self._stream, self._leeway = pool, pool.device.stream(), leeway
        self._verdicts: dict[str, tuple[type[Refused], str] | None] = {}
        """Why each program that has been tried may not serve, by its key in the store."""
        self._passed: set[Shapes] = set()
        """The shapes at which the model as it is may serve."""
        self._judging: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._threads: set[threading.Thread] = set()
        self._lock, self._recalls = threading.Lock(), False

    @property
    def obstacle(self) -> str | None:
        return self._substitute.obstacle

    def recalls(self) -> bool:
        recalls, self._recalls = self._recalls, False
        return recalls

    def has_passed(self, shapes: Shapes) -> bool:
        return shapes in self._passed and self._substitute.reason is None

    def would_compile(self, feed: Mapping[str, Any]) -> bool:
        return self._substitute.reason is None and shapes_of(feed) not in self._passed

    def admit(self, feed: Arrays) -> None:
        """Wait until the model as it is has passed at these shapes, or it is clear that MIGraphX is not to run them."""
        if self._substitute.reason is None and all(array.size for array in feed.values()):
            with suppress(ClosedError):  # The request is still answered.
                self._aside(partial(self._admit, feed)).result()

    def prepare(self, rewritten: Specialised | None, feed: Arrays) -> Future[None]:
        return self._aside(partial(self._prepare, rewritten, feed))

    def _prepare(self, rewritten: Specialised | None, feed: Arrays) -> None:
        if self._substitute.reason is None:
            self._admit(feed) if rewritten is None else self._admit_rewritten(rewritten, feed)
        if self.obstacle is not None:
            raise CaptureError(self.obstacle)

    def _aside(self, work: Callable[[], None]) -> Future[None]:
        """On a thread of its own, which Ctrl-C does not reach."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            finally:
                self._threads.discard(thread)

        with self._lock:
            if self._store.compiles.is_stopped:
                done.set_exception(ClosedError("the session is closed"))
            else:
                self._threads.add(thread := threading.Thread(target=run, name="headrace-compiler", daemon=True))
                thread.start()
        return done

    def stop(self) -> None:
        with self._lock:
            self._store.compiles.stop()
        for thread in list(self._threads):
            thread.join()

    def _admit(self, feed: Arrays) -> None:
        shapes = shapes_of(feed)
        try:
            if all(array.size for array in feed.values()) and self._judge(self._model, None, feed):
                if len(self._passed) >= _MOST_VERDICTS:
                    self._passed.clear()
                self._passed.add(shapes)
        except Wrong as error:
            self._substitute.take_over(str(error))
            self._recalls = None in list(self._verdicts.values())
        except Refused as error:
            if not self._substitute.take_over(str(error), only_on_gpu=True):
                raise EngineError(f"{error}; {self._substitute.fix}") from None

    def _admit_rewritten(self, rewritten: Specialised, feed: Arrays) -> None:
        """The masks may be what it gets wrong, which costs only this bucket. So the model as it is then decides."""
        model = self.model_for(rewritten)
        try:
            if (problem := model.lack() or model.misreading()) is None and self._judge(model, rewritten, feed):
                return
        except Refused as error:
            problem = str(error)
            with suppress(EngineError):
                self._admit(feed)
        if self._substitute.reason is None:
            raise RewriteError(f"the engine cannot run its rewriting: {problem or 'it is given no empty tensors'}")

    def model_for(self, rewritten: Specialised) -> Model:
        """A graph that never learns the true sizes, and is right at the full ones, is the original at those sizes.

        It then shares the original's program, which an exact bucket or an earlier release may have compiled.
        """
        is_same = not (rewritten.size_inputs or self._model.decides_at_run_time or self._rewriter.guards)
        if is_same and rewritten.fit(_input_shapes(rewritten)) is not None:
            return self._model
        return self._model.rewritten(rewritten.model)

    def _judge(self, model: Model, rewritten: Specialised | None, feed: Arrays) -> bool:
        """False if a tensor is empty. Raises Refused if the program may not serve."""
        given = _padded(rewritten, feed)
        key = self._store.key(model, shapes := shapes_of(given))
        with self._lock:
            judging = self._judging.setdefault(key, threading.Lock())
        with judging:
            if (verdict := self._verdicts.get(key)) is not None:
                raise verdict[0](verdict[1])
            if key in self._verdicts and self._store.holds(key):
                return True
            fixed = () if rewritten is None else self._rewriter.guards
            check = Check(self._substitute.reference, feed, fixed, self._leeway())
            read = [
                given[str(value.name)] for value in model.graph.graph.inputs if value.uses() and value.name in given
            ]
            if not all(array.size for array in (*read, *check.expected.values())):
                return False
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            try:
                self._try(partial(self._store.program, model, shapes, given), rewritten, check)
            except Refused as error:
                self._verdicts[key] = type(error), str(error)
                raise
            self._verdicts[key] = None
            return True

    def _try(self, load: Callable[[], Program], rewritten: Specialised | None, check: Check) -> None:
        program = load()
        instance = MigraphxInstance(lambda _: program, self._stream, self._pool)

        def run(feed: Arrays) -> Arrays:
            results = run_from_host(instance, self._pool, _padded(rewritten, feed), program.names)
            fit = rewritten and rewritten.fit(dict(shapes_of(feed)))
            real = fit.output_shapes if fit else {}
            return {name: a[corner(real.get(name) or ())] for name, a in zip(program.names, results, strict=True)}

        try:
            declared = rewritten.output_shapes if rewritten else {}
            for name, place in zip(program.names, program.layout.places, strict=True):
                if (shape := declared.get(name)) not in (None, place.shape):  # Slicing would hide it.
                    raise Wrong(f"it gives {name!r} the shape {format_shape(place.shape)}, not {format_shape(shape)}")
            if (fault := check.fault(run)) is not None:
                raise Wrong(fault)
        finally:
            with no_capture:  # Freeing waits for the whole device.
                instance.close()
                program.handle.destroy()


def _input_shapes(rewritten: Specialised) -> dict[str, tuple[int, ...]]:
    inputs = [value for value in rewritten.model.graph.inputs if value.name not in rewritten.size_inputs]
    return {str(value.name): value.shape.numpy() for value in inputs if value.shape is not None}


def _padded(rewritten: Specialised | None, feed: Arrays) -> Arrays:
    """The request as the bucket's program takes it."""
    if rewritten is None:
        return feed
    full, fit = _input_shapes(rewritten), rewritten.fit(dict(shapes_of(feed)))
    padded: dict[str, Array] = {
        name: np.require(pad(a, full.get(name, a.shape)), None, "C") for name, a in feed.items()
    }
    if fit is not None and fit.sizes is not None:
        padded |= dict.fromkeys(rewritten.size_inputs, fit.sizes)
    return padded
