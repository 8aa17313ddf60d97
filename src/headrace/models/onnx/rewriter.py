"""The passes, as a session uses them: on a background thread, where a failure costs only speed."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cached_property

import onnx_ir as ir

from headrace.errors import RewriteError
from headrace.models.onnx import screen
from headrace.models.onnx.cut import needs_cut
from headrace.models.onnx.flow import read_flow
from headrace.models.onnx.load import Source
from headrace.models.onnx.saved import SavedGraphs, Store, tensors_in
from headrace.models.onnx.specialise import LARGEST_READ, Specialised, Unsupported, find_guards, specialise, study
from headrace.shapes.axes import Axis
from headrace.shapes.flow import Flow
from headrace.shapes.specs import Array, Shape, Spec

_LONGEST_HOLD_SECONDS = 2e-4


class Rewriter:
    """One model's graph, which is read when it is first needed."""

    def __init__(self, load: Callable[[], ir.Model]) -> None:
        self._load, self._paused_at = load, 0.0
        self._stores: Sequence[Store] = ()
        self._loaded: set[str] = set()
        self._distrusted: set[str] = set()
        """The names of the saved graphs that were loaded, and of those among them that failed their check."""

    def keep_in(self, stores: Sequence[Store]) -> None:
        self._stores = stores

    @cached_property
    def _model(self) -> ir.Model:
        return self._load()

    @cached_property
    def _saved(self) -> SavedGraphs | None:
        return SavedGraphs(self._model, self._stores) if self._stores else None

    @cached_property
    def guards(self) -> tuple[str, ...]:
        with _as_rewrite_error():
            return find_guards(self._model)

    def needs_cut(self, on_cpu: Set[str]) -> bool:
        with _as_rewrite_error():
            return needs_cut(self._model, on_cpu)

    def study(self, shapes: Mapping[str, Shape], guards: Mapping[str, Array]) -> list[Axis]:
        with _as_rewrite_error():
            return study(self._model, shapes, guards, self._pause).axes

    def flow(self, carry: Mapping[str, str]) -> Flow:
        with _as_rewrite_error():
            return read_flow(self._model, carry)

    def rewrite(
        self,
        shapes: Mapping[str, Shape],
        padded: Collection[tuple[str, int]],
        guards: Mapping[str, Array],
        sample: Mapping[str, Shape],
    ) -> tuple[Specialised, str | None]:
        with _as_rewrite_error():
            saved = self._saved
            name = saved.name(shapes, padded, guards) if saved else ""
            if saved and name not in self._distrusted and (loaded := saved.load(name, sample)):
                self._loaded.add(name)
                return loaded, None
            specialised = specialise(self._model, shapes, padded, guards, sample, self._pause)
            if (obstacle := screen.capture_obstacle(specialised.model)) is None and saved:
                saved.save(name, specialised)
            return specialised, obstacle

    def discard(
        self, shapes: Mapping[str, Shape], padded: Collection[tuple[str, int]], guards: Mapping[str, Array]
    ) -> bool:
        if not self._loaded or not self._saved:
            return False
        name = self._saved.name(shapes, padded, guards)
        if name not in self._loaded or name in self._distrusted:
            return False
        self._distrusted.add(name)
        return True

    def _pause(self) -> None:
        """Give up the GIL. A request that wants it back would otherwise wait for the interpreter's 5 ms."""
        if time.perf_counter() - self._paused_at > _LONGEST_HOLD_SECONDS:
            time.sleep(0)
            self._paused_at = time.perf_counter()

    def close(self) -> None:
        """Let go of the weights, which a closed session's traits would otherwise keep."""
        for name in ("_model", "_saved", "_load"):
            vars(self).pop(name, None)


def with_small_weights(model: ir.Model, source: Source) -> ir.Model:
    """Read those external weights that the passes may look at, from beside the model. `model` is changed."""
    for tensor, replace in tensors_in(model) if source.weight_files else ():
        if isinstance(tensor, ir.ExternalTensor) and tensor.size <= LARGEST_READ:
            tensor.base_dir = os.path.dirname(os.fsdecode(source.content))
            replace(ir.external_data.convert_tensors_from_external([tensor])[0])
    source.require_unchanged(weights_only=True)
    return model


@contextmanager
def _as_rewrite_error() -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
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
