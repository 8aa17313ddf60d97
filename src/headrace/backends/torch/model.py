"""The user's model, which only requests run, and its double, which rehearsals and graphs run."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from headrace.backends.torch.graph import give_back_memory, keep_workspaces
from headrace.device.calls import model_calls
from headrace.device.stream import Stream, no_capture
from headrace.errors import CaptureError, ClosedError, EngineError, HeadraceError, ModelError
from headrace.models.torch.cache import Storages, blanks_for, key_of, standing_in
from headrace.models.torch.double import Double
from headrace.models.torch.frames import Frames
from headrace.models.torch.operators import Operators
from headrace.models.torch.package import Package
from headrace.models.torch.signature import name_outputs
from headrace.models.torch.source import Source
from headrace.models.torch.tensors import CPU, Named, from_array, running_on, to_array
from headrace.models.torch.watch import Watch
from headrace.shapes.compare import OTHER_KERNELS, agree
from headrace.shapes.specs import Array, format_names

T = TypeVar("T")
log = logging.getLogger("headrace")
_rehearsing = threading.RLock()
"""PyTorch keeps part of a dispatch mode in globals.

Locks are taken in this order: a lane's, `no_capture`, this one, a double's turn, a model's requests.
"""
os.register_at_fork(after_in_child=_rehearsing._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass
class Rehearsal:
    """What one guarded run of the double gave, and what it showed about the model."""

    outputs: Named
    read: str | None
    """Why the host takes part in the run."""
    asks: bool
    """Whether the model asks if it is being captured."""
    writes_inputs: bool
    weights: list[Any]
    """Whatever memory a graph of it would point to."""
    shared: Watch


@contextmanager
def as_if_captured() -> Iterator[list[None]]:
    """Models such as Transformers' take shortcuts that read values, unless they see a capture. Yields each asking."""
    thread, asked = threading.get_ident(), list[None]()
    with _rehearsing:
        real = torch.cuda.graphs._cuda_isCurrentStreamCapturing

        def answer() -> bool:
            if threading.get_ident() != thread:
                return bool(real())
            asked.append(None)
            return True

        torch.cuda.graphs._cuda_isCurrentStreamCapturing = answer
        try:
            yield asked
        finally:
            torch.cuda.graphs._cuda_isCurrentStreamCapturing = real


@model_calls.mark
class Model:
    """A PyTorch model, and what is known about whether graphs may stand in for it."""

    def __init__(self, source: Source, where: Any, stream: Stream) -> None:
        self.example, self.where, self._source, self._stream = source.example, where, source, stream
        self.obstacle: str | None = None
        self.double = Double(source.model)
        self.names: list[str] = []
        self.cache: Storages = {}
        """What its example showed it to keep in place. Graphs write there too."""
        self._requests = threading.RLock()
        self._draws = False
        self._is_relied_on = False
        """Whether a graph or an experiment has taken the model's state to be fixed."""
        self._harmless: set[object] = set()
        """The shapes at which a rehearsal has shown that no values make a run change anything."""
        self._watches = [self.double.originals]
        self._versioned = [tensor for tensor in self.double.tensors if not tensor.is_inference()]
        for tensor in self._versioned:
            if tensor.device != where:  # a graph holds a host scalar's value, not its address
                self.double.originals.look(self.double.tensors[tensor], partial(_version, tensor))

    def try_example(self) -> dict[str, Array]:
        """Twice, which shows some state that is out of sight, as in native code."""
        with running_on(self.where, self._stream):
            inputs = {name: from_array(array, self.where) for name, array in self.example.items()}
            first = _arrays((rehearsal := self.rehearse_capture(inputs)).outputs)
            self._watches.append(rehearsal.shared)
            self.names = list(first)
            if self.obstacle is None and not _agree(self.rehearse_capture(inputs).outputs, first, 1):
                self._rule_out("two runs of the example gave different results")
        return first

    def serve(self, inputs: Named, outputs: Sequence[str], copy_out: Callable[[Any], T]) -> list[T]:
        """A user's request. Nothing says that a module may run on two threads, so they take turns."""
        # PyTorch refuses to draw on a GPU while any graph is being captured.
        with no_capture if self._draws and self.where != CPU else nullcontext(), self._requests:
            # A look takes as long as the model's state is large. Builds, warm-ups and the lookout make their own.
            looks = self._is_relied_on and self.obstacle is None and _shapes(inputs) not in self._harmless
            before = self._versions() if looks else None
            try:
                return list(map(copy_out, self.pick(self._call(self._source.model, inputs), outputs)))
            finally:
                if looks:
                    if before != self._versions():
                        self._rule_out("its tensors changed in place during a request")
                    self.notice_changes()

    def forward(self, inputs: Named, blanks: Storages) -> Named:
        """The double, unguarded, for shapes that have passed a rehearsal. Without blanks it writes the real cache."""
        with self.double.turn, standing_in(blanks, self.double.twins):
            return self._call(self.double.model, inputs)

    def new_double(self) -> tuple[Callable[[Named], Named], list[Any]]:
        """A call of a copy that the caller has to itself, and that copy's tensors."""
        with self.double.turn:
            double = Double(self.double.model)
        return (lambda inputs: self._call(double.model, inputs)), double.twins

    def pick(self, results: Named, outputs: Sequence[str]) -> list[Any]:
        if missing := [name for name in outputs if name not in results]:
            raise EngineError(f"the model gave {format_names(list(results))}, but its example gave {missing[0]!r}")
        if extra := [name for name in results if name not in self.names]:
            raise EngineError(
                f"the model gave {format_names(extra)}, which its example did not; a session's outputs are fixed, so "
                "return the same ones for every request, stacking any whose number varies"
            )
        return [results[name] for name in outputs]

    def rehearse(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self._on_host(lambda: self.double, self.where, feed, outputs)

    def rehearse_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if self.cache and self.where != CPU:
            raise EngineError("the model keeps a cache on the GPU")
        self._rely()
        return self._on_host(lambda: self._cpu_double, CPU, feed, outputs)

    def rehearse_capture(self, inputs: Named) -> Rehearsal:
        """Rehearse as a capture would run. If nothing reads values, the same holds for all values of these shapes."""
        captured = eager = self._rehearse(self.double, self.where, inputs, as_if_captured)
        if captured.read is not None:
            self._rule_out(captured.read)
        elif captured.asks and self.obstacle is None:
            eager = self._rehearse(self.double, self.where, inputs)
            if not _agree(captured.outputs, _arrays(eager.outputs), OTHER_KERNELS):
                self._rule_out("it gives another result when it sees a capture")
        if self.obstacle is None and eager.read is None:
            self._harmless.add(_shapes(inputs))
        return captured

    def _rely(self) -> None:
        """Catch up on the looks that requests have left out so far."""
        if not self._is_relied_on:
            self._is_relied_on = True
            self.notice_changes()

    def require_capturable(self) -> None:
        self._is_relied_on = True
        self.notice_changes()
        if self.obstacle is not None:
            raise CaptureError(self.obstacle)

    def close(self) -> None:
        """Let go of the model, which a closed session's traits would otherwise keep."""
        with self._requests:
            self._source = replace(self._source, model=None, call=_closed)
            self.double, self._versioned, self._watches, self.cache = Double(None), [], [], {}
            vars(self).pop("_cpu_double", None)
        if self.where != CPU:
            with suppress(EngineError), running_on(self.where, self._stream):  # a lost device frees nothing
                give_back_memory()

    @cached_property
    def _cpu_double(self) -> Double:
        if self.where != CPU and isinstance(self._source.model, Package):
            raise EngineError("the package was compiled for the GPU")
        with running_on(self.where, self._stream), self.double.turn:
            return self.double if self.where == CPU else Double(self.double.model, CPU)

    def _on_host(
        self, double: Callable[[], Double], where: Any, feed: Mapping[str, Any], outputs: Sequence[str]
    ) -> list[Any]:
        with running_on(where, self._stream):
            inputs = {name: from_array(feed[name], where) for name in self.example}
            return [to_array(t) for t in self.pick(self._rehearse(double(), where, inputs).outputs, outputs)]

    def _rehearse(self, double: Double, where: Any, inputs: Named, context: Any = nullcontext) -> Rehearsal:
        given, blanks = inputs, blanks_for(self.cache)
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        operators = Operators(inputs, where, isinstance(double.model, Package), blanks.values())
        frames = Frames(where, self._requests)
        with _rehearsing, context() as asked, double.turn:
            if where != CPU:
                keep_workspaces(where)
            try:
                with standing_in(blanks, double.twins), operators, frames.watching():
                    result = self._source.call(double.model, inputs)
            finally:
                self._draws |= operators.draws
                changed = double.copies.changed()
                in_pytorch = None if (is_cache := self._is_cache(operators)) else operators.effect
                if effect := in_pytorch or frames.effect or (changed is not None and f"it changes {changed!r}"):
                    self._rule_out(effect)
        if is_cache:
            self.cache = operators.written
            self._versioned = [tensor for tensor in self._versioned if not self._holds_cache(tensor)]
            return self._rehearse(double, where, given, context)
        outputs, read = self._named(result), operators.read or frames.read
        weights = operators.lasting(outputs)
        return Rehearsal(outputs, read, bool(asked), operators.writes_inputs, weights, frames.shared)

    def _is_cache(self, operators: Operators) -> bool:
        """Whether the example has stored values in place, and only in tensors that blanks can stand in for."""
        if self.names or self.cache or not operators.stores or operators.draws:
            return False
        return operators.written.keys() <= {key_of(twin) for twin in self.double.twins if twin.device == self.where}

    def _holds_cache(self, tensor: Any) -> bool:
        return tensor.layout == torch.strided and key_of(tensor) in self.cache

    def caller_stream(self) -> Any:
        return None if self.where == CPU else torch.cuda.current_stream(self.where)

    def _call(self, model: Any, inputs: Named) -> Named:
        return self._named(self._source.call(model, inputs))

    def _named(self, result: Any) -> Named:
        try:
            return name_outputs(result)
        except HeadraceError as error:
            raise (EngineError if self.names else ModelError)(str(error)) from None

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self._versioned]

    def notice_changes(self) -> None:
        with self._requests:
            for watch in self._watches:
                if self.obstacle is None and (name := watch.changed()) is not None:
                    self._rule_out(f"its {name!r} has changed since the session opened")

    def _rule_out(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle = reason
            if self.names:
                log.warning("This model runs eagerly from now on: %s.", reason)


def _closed(model: Any, inputs: Named) -> Any:
    raise ClosedError("the session is closed")


def _shapes(inputs: Named) -> object:
    return frozenset((name, tensor.shape) for name, tensor in inputs.items())


def _version(tensor: Any) -> dict[str, int]:
    return {"": tensor._version}


def _arrays(tensors: Named) -> dict[str, Array]:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def _agree(actual: Named, expected: Mapping[str, Array], slack: float) -> bool:
    return list(actual) == list(expected) and all(agree(to_array(actual[n]), a, slack) for n, a in expected.items())
