"""The model before its cut, for whatever asks a session about it: the tuner, a merger or the command line."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from headrace.backends import open_backend
from headrace.backends.protocol import Backend, Call, Instance, Tuning
from headrace.device.device import Device
from headrace.errors import ClosedError, EngineError
from headrace.serving.pieces import Recipe
from headrace.serving.router import Router


class WholeBackend:
    """A backend that holds no weights, until a run of the whole model is asked of it."""

    def __init__(
        self, whole: Router, model: Callable[[], bytes], recipe: Recipe, open_whole: Callable[[], Router]
    ) -> None:
        """It keeps nothing of the router that it is made from."""
        self.traits = replace(whole.traits, rewriter=None, rivals=None, explain=lambda: None, replans=False)
        self.traits = replace(self.traits, compiler=None, refusals=None, added_weight_bytes=lambda: 0)
        stand_in = SimpleNamespace(stream=whole.device.stream(), host_inputs=whole.backend.shared.host_inputs)
        self.shared = cast(Instance, stand_in)  # no request reaches it
        self._recipe, self._open_whole, self._tuning = recipe, open_whole, whole.backend.tuning()
        self._model = model
        self._on_cpu: Backend | None = None
        self._opening, self._closed = threading.Lock(), False

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self._open_whole().backend.run(feed, outputs)

    rehearse = run

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        with self._opening:
            if self._closed:
                raise ClosedError("the session is closed")
            if (backend := self._on_cpu) is None:
                cpu, settings = Device("cpu"), {**self._recipe.settings, "session.force_spinning_stop": 1}
                settings.pop("compile", None)
                settings.pop("fp16", None)
                backend = open_backend("onnxruntime", self._model(), cpu, cpu.own, settings, instances=False)
                self._on_cpu = backend
        return backend.run(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        return {}

    def tuning(self) -> Tuning:
        return self._tuning

    def instance(self, stream: object, rewritten: object = None) -> NoReturn:
        raise EngineError("only the model's pieces have instances")

    def trim(self) -> None:
        """Each piece trims its own."""

    def close(self) -> None:
        with self._opening:
            backend, self._on_cpu, self._closed = self._on_cpu, None, True
        if backend is not None:
            backend.close()
