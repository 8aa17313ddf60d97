"""The lowered model for requests with no graph."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.backends.lowered.graph import Lowered
from headrace.backends.lowered.instance import Target
from headrace.backends.protocol import Call
from headrace.device.stream import Stream
from headrace.errors import EngineError
from headrace.models.torch.tensors import from_array, to_array
from headrace.shapes.compare import OTHER_KERNELS, agree


class AnyShape:
    """ONNX Runtime checks its first answer for each output, and answers any request that it cannot."""

    obstacle = None

    def __init__(self, lowered: Lowered | None, reference: Call, stream: Stream, target: Target) -> None:
        self._lowered, self._reference, self._stream, self._target = lowered, reference, stream, target
        self.host_inputs = frozenset[str]() if lowered is None else lowered.host_inputs
        self.fault: str | None = None
        """Why it no longer runs any request itself."""
        self.failure: str | None = None
        """Why it last left a valid request to ONNX Runtime."""
        self._checked: set[str] = set()
        self._turn = threading.RLock()

    def __call__(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        results = failure = None
        if self._lowered is not None and self.fault is None:
            try:
                with self._turn, self._target.on(self._stream):
                    results = self._lowered(inputs, outputs)
            except EngineError as error:
                failure = str(error).partition("\n")[0]
        if results is not None and self._checked.issuperset(outputs):
            return results
        feed = {name: each if isinstance(each, np.ndarray) else to_array(each) for name, each in inputs.items()}
        expected = self._reference(feed, outputs)
        self.failure = failure or self.failure
        for name, result, array in zip(outputs, results or (), expected, strict=False):
            if (actual := to_array(result)).dtype != array.dtype or not agree(actual, array, OTHER_KERNELS):
                self.fault = f"PyTorch's kernels gave another result for {name!r} than ONNX Runtime"
        if results is not None and all(array.size for array in expected):
            self._checked.update(outputs)
        return [from_array(array, self._target.where) for array in expected]

    def run_on_host(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        with self._target.on(self._stream):
            inputs = {n: a if n in self.host_inputs else from_array(a, self._target.where) for n, a in feed.items()}
            return list(map(to_array, self(inputs, outputs)))
