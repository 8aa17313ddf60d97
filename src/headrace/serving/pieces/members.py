"""The routers of a model's pieces. Each is opened when a request first reaches it, and so shows its inputs' ranks."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from headrace.backends import SUBSTITUTE, engine_for, opener
from headrace.device.device import Device
from headrace.device.tensor import Tensor
from headrace.errors import ClosedError, InputError, ModelError, OutOfMemoryError
from headrace.models.onnx.cut import Kind, Piece
from headrace.models.onnx.cut.footprint import Footprint
from headrace.models.onnx.cut.noise import PRIME
from headrace.models.onnx.cut.steps import Signature
from headrace.models.onnx.load import ELEMENT_TYPES
from headrace.runtime.options import Options
from headrace.serving.pieces import Recipe
from headrace.serving.pieces.shares import Share, SharedBudget
from headrace.serving.router import Router
from headrace.shapes.specs import Array, Shape, format_bytes

_TENSORS = (np.ndarray, Tensor)
_MOST_FORMS = 4
_MOST_LENGTHS = 16
_LIGHT_WEIGHTS = 1 << 20
"""An eager piece with no more loads quickly, so it is tried on the CPU at once. A selection is often quicker there."""
_LONGEST_NUMBER = 1 << 20
"""Of a number that makes no tensor so long, such as the time at which a Range starts."""
_WORK_PER_ROW = 4096
"""The bytes of input that each row of a predicted length counts for, when buckets are compared."""
_BYTES_PER_ROW, _BYTES_PER_PAIR = 1 << 20, 64
"""More than a model is likely to need for each row of a predicted length, and for each pair of rows."""


class Unfit(Exception):
    """The pieces cannot run this request, so the model runs whole."""

    def __init__(self, reason: str, *, is_lasting: bool = False) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class Member:
    """A piece that is open."""

    def __init__(self, piece: Piece, router: Router, model: bytes) -> None:
        self.piece, self.router = piece, router
        self._model = model if piece.sizes else b""
        self._footprint: Footprint | None = None
        self._random = np.random.default_rng()

    def made_inputs(self, given: Sequence[Any], sizes: Sequence[Array], budget: SharedBudget) -> list[Array]:
        """Those that follow the given ones: one of each length among the sizes, and then fresh seeds."""
        lengths = [length for size in sizes for length in size.ravel().tolist()]
        if not all(0 <= length < 2**63 and length == int(length) for length in lengths):
            raise Unfit(f"a size among {lengths} is negative or not whole")
        shapes: list[Shape] = [(int(length),) for length in lengths]
        if lengths and (longest := max(lengths)) * (_BYTES_PER_ROW + longest * _BYTES_PER_PAIR) > budget.limit:
            self._check_memory([value.shape for value in given] + shapes, int(longest), budget)
        made: list[Array] = [np.zeros(shape, np.uint8) for shape in shapes]
        if self.piece.seeds is not None:
            made.append(self._random.integers(1, PRIME, self.piece.seeds, np.int64))
        return made

    def _check_memory(self, shapes: list[Shape], longest: int, budget: SharedBudget) -> None:
        """An engine would take the memory first and fail later, or have the process killed."""
        named = dict(zip(self.router.intake.names, [*shapes, self.piece.seeds or ()], strict=False))
        if self._footprint is None:
            with suppress(Exception):  # the passes cannot follow every graph, and the length itself is checked too
                self._footprint = Footprint(self._model, named)
        peak = self._footprint.peak(named) if self._footprint else 0
        if self._footprint and self._footprint.is_complete and longest > max(peak, _LONGEST_NUMBER):
            raise Unfit(f"{longest:,} decides a size without being one, and is too large to pass as a length")
        nbytes = max(2 * longest, peak)
        if nbytes > budget.limit - budget.weight_bytes or longest > budget.largest_request // 2:
            need = f"about {format_bytes(int(nbytes))}" if nbytes < 2**63 else "more memory than there is"
            raise OutOfMemoryError(
                f"the model predicts a size of {longest:,} for this request, which needs {need}, and {budget.name} "
                f"allows {format_bytes(budget.limit - budget.weight_bytes)}; send less or raise memory_limit"
            )


class Members:
    """Owns the routers of the pieces, and the whole model's if a request has needed it."""

    def __init__(
        self, device: Device, options: Options, model: Callable[[], bytes], recipe: Recipe, budget: SharedBudget
    ) -> None:
        self._device, self._options, self._recipe, self._budget = device, options, recipe, budget
        self._model = model
        self.by_piece: dict[Piece, dict[object, Member]] = {}
        """For each piece that is open, a member for each set of types and ranks that its inputs have had."""
        self.whole: Router | None = None
        self._opening = threading.Lock()
        self._closed = False

    def routers(self) -> list[Router]:
        """Those on the session's device."""
        members = [member for forms in list(self.by_piece.values()) for member in list(forms.values())]
        routers = [member.router for member in members if member.piece.kind is not Kind.HOST]
        return routers + ([] if self.whole is None else [self.whole])

    def get(self, piece: Piece, given: Sequence[Any], sizes: Sequence[Array]) -> Member:
        if not all(isinstance(value, _TENSORS) for value in given):
            raise Unfit("a value between two of them is not a tensor", is_lasting=True)
        form = (*[(value.dtype, len(value.shape)) for value in given], *[(size.dtype, size.shape) for size in sizes])
        if (member := self.by_piece.get(piece, {}).get(form)) is not None:
            return member
        with self._opening:
            self._check_open()
            forms = self.by_piece.setdefault(piece, {})
            if form not in forms:
                if len(forms) >= _MOST_FORMS:
                    raise Unfit("the ranks of the values between them keep changing")
                values = zip((*piece.inputs, *piece.sizes), (*given, *sizes), strict=True)
                forms[form] = self._open(piece, {name: (value.dtype, value.shape) for name, value in values})
            return forms[form]

    def _open(self, piece: Piece, signature: Signature) -> Member:
        if not all(dtype in ELEMENT_TYPES for dtype, _ in signature.values()):
            raise Unfit("a value between two of them is not a tensor of ordinary numbers", is_lasting=True)
        if not all(0 < prod(signature[name][1]) <= _MOST_LENGTHS for name in piece.sizes):
            raise Unfit("a shape that depends on values has no axes, or too many")
        model = piece.model(signature)
        try:
            router = self._open_router(piece, model)
        except (ModelError, InputError) as error:
            raise Unfit(f"a piece could not be opened ({error})", is_lasting=True) from error
        try:
            if router.traits.plain_reason is not None:
                raise Unfit(router.traits.plain_reason, is_lasting=True)
            if piece.kind is Kind.CAPTURED:
                assert isinstance(router.budget, Share)
                router.budget.builds = True
                router.backend.traits = replace(router.backend.traits, may_flip=piece.labels)
                last = len(router.intake.names) - (piece.seeds is not None)
                for index in range(len(piece.inputs), last):  # the lengths, which are padded from the start
                    router.table.varied.add((index, 0))
                    router.table.itemsizes[index] = _WORK_PER_ROW
                self._recipe.resume(router, model)
            else:
                router.table.limits = router.table.limits._replace(obstacle=piece.reason)
                if router.fallback is not None and router.traits.weight_bytes <= _LIGHT_WEIGHTS:
                    router.fallback.first_look_seconds = 0
        except BaseException:
            router.close()
            raise
        return Member(piece, router, model)

    def _open_router(self, piece: Piece, model: bytes) -> Router:
        options = self._options
        unnamed = replace(options, named={}, pad={}, lossy=False, auto=options.auto or bool(options.named))
        if piece.kind is Kind.HOST:
            alone, cpu = replace(unnamed, graphs=False, memory_limit=None), Device("cpu")
            return Router(opener("onnxruntime", model, cpu, {"intra_op_num_threads": 1}), cpu, alone)
        if piece.kind is Kind.EAGER:
            compiles = engine_for(self._recipe.engine, model, self._device, self._recipe.settings) == "migraphx"
            return self._on_device(model, replace(unnamed, graphs=False), SUBSTITUTE if compiles else None)
        if options.named and not piece.sizes:
            with suppress(InputError):  # the user's sizes hold for a piece that has the inputs which they name
                return self._on_device(model, options)
        return self._on_device(model, unnamed)

    def _on_device(self, model: Any, options: Options, engine: str | None = None) -> Router:
        backend = opener(engine or self._recipe.engine, model, self._device, self._recipe.settings)
        return Router(backend, self._device, options, self._budget.share)

    def open_whole(self) -> Router:
        """It takes a second copy of the weights."""
        if self.whole is None:
            with self._opening:
                self._check_open()
                self.whole = self.whole or self._on_device(self._model(), replace(self._options, graphs=False))
        return self.whole

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the session is closed")

    def close(self) -> None:
        with self._opening:
            self._closed = True
        for forms in self.by_piece.values():
            for member in forms.values():
                member.router.close()
        if self.whole is not None:
            self.whole.close()


def stand_ins(piece: Piece, specs: Mapping[str, Any]) -> list[Array] | None:
    """Arrays of the types and ranks that a piece will get, if it takes only inputs that the model declares."""
    given = [specs.get(name) for name in piece.inputs]
    if piece.sizes or not all(spec is not None and spec.dims is not None for spec in given):
        return None
    return [np.empty([0] * len(spec.dims), spec.dtype) for spec in given if spec is not None]
