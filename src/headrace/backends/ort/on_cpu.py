"""ONNX Runtime on the CPU, for the cold route and the experiments of an engine that runs elsewhere."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from headrace.backends.ort.instance import our_errors, run_on_host
from headrace.backends.ort.settings import Settings
from headrace.errors import ClosedError
from headrace.models.onnx.load import Source
from headrace.shapes.specs import Spec


class OnCpu:
    """The model on the CPU provider. It is loaded when it is first needed."""

    def __init__(self, source: Source, settings: Settings, specs: Iterable[Spec]) -> None:
        self._source, self._settings = source, settings
        self.bfloat16 = {spec.name for spec in specs if str(spec.dtype) == "bfloat16"}
        self._session: Any = None
        self._closed = False
        self._creating = threading.Lock()

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return run_on_host(self.load(), feed, outputs, self.bfloat16, {})

    def load(self) -> Any:
        with self._creating, our_errors():
            if self._closed:
                raise ClosedError("the session is closed")
            if self._session is None:
                self._source.require_unchanged()
                options = self._settings.session_options()
                options.add_session_config_entry("session.force_spinning_stop", "1")  # staging needs those cores
                self._session = self._settings.create(self._source.content, options, None)
            return self._session

    def close(self) -> None:
        with self._creating:
            self._session, self._closed = None, True
