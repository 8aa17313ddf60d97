"""Whether a program gives ONNX Runtime's answers."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from headrace.errors import EngineError
from headrace.shapes.compare import OTHER_KERNELS, agree, is_exact, is_mostly_near, is_near
from headrace.shapes.specs import Array, format_shape

Arrays = Mapping[str, Array]
Run = Callable[[Arrays], Arrays]
_SLACKS = {False: OTHER_KERNELS, True: 10 * OTHER_KERNELS}
_FLIPS = {False: 0.001, True: 0.02}
"""The share of labels or indices that rounding may change."""
_NUDGES = {False: 2**-20, True: 2**-8}


class Leeway(NamedTuple):
    """What may differ by more than float32's rounding."""

    is_rough: bool = False
    """Whether it computes in fp16 or bf16, or quantises. The tables above go by this."""
    labels: Collection[str] = ()
    """The outputs that hold labels, whatever their type."""


class Check:
    """ONNX Runtime's answers to one request, and to one of the same shapes with other floats.

    A request alone can hide a mistake: zeros show no weights, and positive numbers no lower bound.
    """

    def __init__(self, reference: Run, feed: Arrays, fixed: Collection[str], leeway: Leeway) -> None:
        """The `fixed` inputs keep their values. Raises EngineError if ONNX Runtime rejects the request."""
        self._reference, (self._is_rough, self._labels) = reference, leeway
        self._floats = [name for name, a in feed.items() if not is_exact(a) and a.size > 1 and name not in fixed]
        self._random = np.random.default_rng(0)
        self.expected = reference(feed)
        self._cases = [(feed, self.expected)]
        if self._floats:
            with suppress(EngineError):  # Not every model takes any values.
                answer = reference(other := self._changed(feed, self._scrambled))
                is_finite = all(is_exact(array) or np.isfinite(array).all() for array in answer.values())
                if is_finite and all(answer[name].shape == array.shape for name, array in self.expected.items()):
                    self._cases.append((other, answer))

    def _changed(self, feed: Arrays, change: Callable[[Array], Array]) -> Arrays:
        with np.errstate(all="ignore"):
            return {**feed, **{name: change(feed[name]).astype(feed[name].dtype) for name in self._floats}}

    def _scrambled(self, array: Array) -> Array:
        size = np.median(np.abs(array.reshape(-1)[:: 1 + array.size // 4096].astype(np.float64)))
        return self._random.standard_normal(array.shape, np.float32) * np.float32(size if 0 < size < 1e4 else 1)

    def _nudged(self, array: Array) -> Array:
        return array * (1 + _NUDGES[self._is_rough] * self._random.standard_normal(array.shape, np.float32))

    def fault(self, run: Run) -> str | None:
        """What the program gets wrong."""
        for feed, expected in self._cases:
            actual, second = run(feed), None
            for name, right in expected.items():
                if actual[name].shape != right.shape:
                    shapes = format_shape(actual[name].shape), format_shape(right.shape)
                    return "it gives {!r} the shape {}, and ONNX Runtime {}".format(name, *shapes)
                if not self._agrees(name, actual[name], right):
                    # A deep model can magnify rounding past any fixed bound. It then magnifies a nudge too.
                    second = second or self._reference(self._changed(feed, self._nudged))
                    if not is_near(actual[name], right, second[name]):
                        return f"it gives other values for {name!r} than ONNX Runtime"
        return None

    def _agrees(self, name: str, actual: Array, right: Array) -> bool:
        if name in self._labels and is_mostly_near(actual, right):
            return True
        if is_exact(right):
            return bool((actual != right).sum() <= _FLIPS[self._is_rough] * right.size)
        return agree(actual, right, _SLACKS[self._is_rough])
