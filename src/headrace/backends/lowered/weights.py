"""The tensors that stay the same from run to run, which all the graphs of a session share."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir
import torch

from headrace.models.onnx.load import DTYPES
from headrace.models.torch.tensors import from_array
from headrace.shapes.specs import Array

TORCH_TYPES: dict[int, torch.dtype] = {kind: getattr(torch, dtype.name) for kind, dtype in DTYPES.items()}
NUMPY_TYPES = {TORCH_TYPES[kind]: dtype for kind, dtype in DTYPES.items()}


class Weight:
    """A constant on the device. It is made when a run first needs it, so one that only yields others costs nothing."""

    __slots__ = ("__weakref__", "key", "known_shape", "make", "nbytes", "tensor")

    def __init__(self, key: Hashable, make: Callable[[], tuple[torch.Tensor, bool]], shape: Sequence[int] | None):
        """`make` gives the tensor, and whether its memory is lent."""
        self.key, self.make, self.known_shape = key, make, None if shape is None else tuple(shape)
        self.tensor: torch.Tensor | None = None
        self.nbytes = 0

    def peek(self) -> tuple[torch.Tensor, bool]:
        """As `make`, and nothing more is kept."""
        return self.make() if self.tensor is None else (self.tensor, not self.nbytes)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.known_shape is None:
            self.known_shape = tuple(self.peek()[0].shape)
        return self.known_shape


def key_of(constant: Weight | Array | None) -> Hashable:
    if isinstance(constant, np.ndarray):
        return constant.dtype, constant.shape, constant.tobytes()
    return constant


class Weights:
    """One copy of each constant, for as long as some graph uses it."""

    def __init__(self, where: torch.device, lend: Callable[[ir.TensorProtocol], torch.Tensor | None]) -> None:
        self.where, self._lend = where, lend
        self._weights: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        """The memory that was not lent."""
        with self._lock:
            return sum(weight.nbytes for weight in self._weights.values())

    def of(self, source: ir.TensorProtocol) -> Weight:
        def make() -> tuple[torch.Tensor, bool]:
            lent = self._lend(source)
            return (from_array(source.numpy(), self.where), False) if lent is None else (lent, True)

        return self._find(id(source), make, source.shape.numpy())  # `make` holds the source, so its id stays its own

    def of_array(self, array: Array) -> Weight:
        kept = array.copy()  # it may be a caller's input
        return self._find(key_of(array), lambda: (from_array(kept, self.where), False), array.shape)

    def derive(
        self,
        tag: Hashable,
        function: Callable[..., torch.Tensor],
        sources: Sequence[Weight | Array | None],
        shape: Sequence[int] | None = None,
    ) -> Weight:
        """`function` of the sources' tensors. Equal tags must stand for equal functions."""
        weights = [self.of_array(each) if isinstance(each, np.ndarray) else each for each in sources]
        return self._find((tag, *weights), partial(_derived, function, weights), shape)

    def load(self, weight: Weight) -> torch.Tensor:
        with self._lock:
            if weight.tensor is None:
                tensor, is_lent = weight.make()
                if tensor.is_cuda and tensor.numel():
                    tensor[(0,) * tensor.ndim].cpu()  # Other streams will read it, so it must be complete.
                weight.nbytes = 0 if is_lent else tensor.untyped_storage().nbytes()
                weight.tensor = tensor
            return weight.tensor

    def _find(self, key: Hashable, make: Any, shape: Sequence[int] | None) -> Weight:
        with self._lock:
            return self._weights.setdefault(key, Weight(key, make, shape))


def _derived(function: Callable[..., torch.Tensor], sources: Sequence[Weight | None]) -> tuple[torch.Tensor, bool]:
    peeked = [(None, False) if source is None else source.peek() for source in sources]
    result = function(*(tensor for tensor, _ in peeked))
    for tensor, is_lent in peeked:
        if tensor is not None and tensor.untyped_storage().data_ptr() == result.untyped_storage().data_ptr():
            # Compiled code expects the same strides and alignment, whether a weight was lent or not.
            if is_lent and result.numel() == tensor.numel() and 0 not in result.stride():
                return result.detach(), True  # a trace tells its constants apart by their objects
            return result.clone(), False
    return result, False
