"""The passes, as a session uses them: on a background thread, where a failure costs only speed."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import onnx_ir as ir

from headrace.errors import RewriteError
from headrace.models.onnx import screen
from headrace.models.onnx.specialise import Specialised, Unsupported, find_guards, specialise, study
from headrace.shapes.axes import Axis
from headrace.shapes.specs import Array, Shape, Spec

_LONGEST_HOLD_SECONDS = 2e-4


class Rewriter:
    """One model's graph, which is read when it is first needed."""

    def __init__(self, load: Callable[[], ir.Model]) -> None:
        self._load, self._paused_at = load, 0.0

    @cached_property
    def _model(self) -> ir.Model:
        return self._load()

    @cached_property
    def guards(self) -> tuple[str, ...]:
        with _as_rewrite_error():
            return find_guards(self._model)

    def study(self, shapes: Mapping[str, Shape], guards: Mapping[str, Array]) -> list[Axis]:
        with _as_rewrite_error():
            return study(self._model, shapes, guards, self._pause).axes

    def rewrite(
        self,
        shapes: Mapping[str, Shape],
        padded: Collection[tuple[str, int]],
        guards: Mapping[str, Array],
        sample: Mapping[str, Shape],
    ) -> tuple[Specialised, str | None]:
        with _as_rewrite_error():
            specialised = specialise(self._model, shapes, padded, guards, sample, self._pause)
            return specialised, screen.capture_obstacle(specialised.model)

    def _pause(self) -> None:
        """Give up the GIL. A request that wants it back would otherwise wait for the interpreter's 5 ms."""
        if time.perf_counter() - self._paused_at > _LONGEST_HOLD_SECONDS:
            time.sleep(0)
            self._paused_at = time.perf_counter()

    def close(self) -> None:
        """Let go of the weights, which a closed session's traits would otherwise keep."""
        vars(self).pop("_model", None)
        vars(self).pop("_load", None)


@contextmanager
def _as_rewrite_error() -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise RewriteError(str(error)) from error
    except Exception as error:
        raise RewriteError(f"a pass failed with {error!r}") from error


def declared_axes(inputs: Iterable[Spec]) -> tuple[Axis, ...]:
    """Each dynamic axis, with those of other inputs that have its name."""
    groups: defaultdict[object, list[tuple[str, int]]] = defaultdict(list)
    for spec in (spec for spec in inputs if spec.required):
        for axis, dim in enumerate(dims := spec.dims or ()):
            if not isinstance(dim, int):
                is_a_name = dim is not None and dim.isidentifier() and dims.count(dim) == 1
                groups[dim if is_a_name else (spec.name, axis)].append((spec.name, axis))
    return tuple(Axis(tuple(members), (), "no request has shown how it is used") for members in groups.values())
