"""Products of float32 matrices by cuBLASLt, with or without TF32.

ONNX Runtime uses TF32 by default. PyTorch does so only under a setting of the whole process, which would change the
results of the program's own models too.
"""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any

import torch

from headrace.errors import EngineError

_FLOAT32, _COMPUTE_FLOAT32, _COMPUTE_TF32, _EPILOGUE_BIAS = 0, 68, 77, 4
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _ALIGNMENTS = 1, (5, 6, 7, 8)
_WORKSPACE_BYTES = 4 << 20
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
Matrix = tuple[bool, int, int, int, int, int]
"""As cuBLAS sees it, by columns: whether to transpose it, its rows, columns, leading size, batch stride, alignment."""


class _Choice(ctypes.Structure):
    """An algorithm that the library proposes."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("unread", c_int * 6))


@cache
def _library() -> Any:
    return ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}")  # PyTorch has loaded it


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise EngineError(f"cublasLt{name} failed with status {status}")


def _create(kind: str, *arguments: Any) -> c_void_p:
    _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@cache
def _handle(_device: int) -> c_void_p:
    return _create("")


class _Product:
    """The descriptions and the algorithm of one product."""

    def __init__(self, device: int, batch: int, matrices: tuple[Matrix, ...], has_bias: bool, tf32: bool) -> None:
        self._made: list[tuple[Any, c_void_p]] = []
        self.operation = self._own("MatmulDesc", _COMPUTE_TF32 if tf32 else _COMPUTE_FLOAT32, _FLOAT32)
        _set("MatmulDesc", self.operation, _TRANSPOSE_A, c_int(matrices[0][0]))
        _set("MatmulDesc", self.operation, _TRANSPOSE_B, c_int(matrices[1][0]))
        if has_bias:
            _set("MatmulDesc", self.operation, _EPILOGUE, c_int(_EPILOGUE_BIAS))
        preference, self.layouts = self._own("MatmulPreference"), []
        _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute, (_, rows, columns, leading, stride, alignment) in zip(_ALIGNMENTS, matrices, strict=True):
            layout = self._own("MatrixLayout", _FLOAT32, c_uint64(rows), c_uint64(columns), c_int64(leading))
            _set("MatrixLayout", layout, _BATCH_COUNT, c_int(batch))
            _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(stride))
            _set("MatmulPreference", preference, attribute, c_int(alignment))
            self.layouts.append(layout)
        self.choice, found = _Choice(), c_int()
        question = _handle(device), self.operation, *self.layouts, preference
        _call("MatmulAlgoGetHeuristic", *question, 1, byref(self.choice), byref(found))
        if not found.value:
            raise EngineError("cuBLASLt has no algorithm for a product")

    def _own(self, kind: str, *arguments: Any) -> c_void_p:
        self._made.append((getattr(_library(), f"cublasLt{kind}Destroy"), made := _create(kind, *arguments)))
        return made

    def __del__(self) -> None:
        for destroy, made in self._made:
            destroy(made)


@lru_cache(maxsize=4096)
def _product(
    _stream: int, device: int, batch: int, matrices: tuple[Matrix, ...], has_bias: bool, tf32: bool
) -> _Product:
    """One for each stream, since a call writes its bias's address there and only one thread uses a stream."""
    return _Product(device, batch, matrices, has_bias, tf32)


def _alignment(tensor: Any) -> int:
    address = tensor.data_ptr() | 256
    return int(address & -address)


def _matrix(tensor: Any) -> tuple[Any, Matrix]:
    """A matrix by rows is its transpose by columns. One that is neither is copied."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    stride = tensor.stride(0) if tensor.ndim == 3 and len(tensor) > 1 else 0
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return tensor, (False, columns, rows, down if rows > 1 else columns, stride, _alignment(tensor))
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return tensor, (True, rows, columns, across if columns > 1 else rows, stride, _alignment(tensor))
    return _matrix(tensor.contiguous())


def multiply(a: Any, b: Any, bias: Any, out: Any, tf32: bool) -> None:
    """Two matrices, or two batches of them, none empty. `out` lies by rows, and `bias` is a row or None."""
    (a, left), (b, right), result = _matrix(a), _matrix(b), _matrix(out)[1]
    device, stream = out.device.index, torch.cuda.current_stream(out.device).cuda_stream
    batch = len(out) if out.ndim == 3 else 1
    product = _product(stream, device, batch, (right, left, result, result), bias is not None, tf32)
    if bias is not None:
        bias = (
            bias
            if bias.is_contiguous() and _alignment(bias) >= 16
            else bias.clone(memory_format=torch.contiguous_format)
        )
        _set("MatmulDesc", product.operation, _BIAS_POINTER, c_void_p(bias.data_ptr()))
    workspace = out.new_empty(product.choice.workspace, dtype=torch.uint8)
    first, second, added, written = (
        (c_void_p(tensor.data_ptr()), layout) for tensor, layout in zip((b, a, out, out), product.layouts, strict=True)
    )
    scratch = c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes)
    operands = _ONE, *first, *second, _ZERO, *added, *written
    _call("Matmul", _handle(device), product.operation, *operands, byref(product.choice), *scratch, c_void_p(stream))
