"""Finding MIGraphX's C library and calling it. Unlike its Python module, a call through ctypes releases the GIL."""

import ctypes
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from headrace.errors import DeviceError, EngineError

Version = tuple[int, int, int]
OLDEST: Version = (2, 10, 0)  # ROCm 6.2
HAS_BF16: Version = (2, 13, 0)  # ROCm 7.0
_HAS_FP4: Version = (2, 14, 0)  # ROCm 7.1, whose new type renumbered all the others
_LISTS_OPERATORS: Version = (2, 15, 0)  # ROCm 7.2
KEEPS_64_BITS: Version = (2, 16, 0)  # ROCm 7.13
USES_OUR_STREAM: Version = (2, 16, 0)  # ROCm 7.13

_FILE = "libmigraphx_c.so.3"
_FIX = "install MIGraphX 2.10 (ROCm 6.2) or later, and set ROCM_PATH or MIGRAPHX_PATH unless it is in /opt/rocm"
_TYPES = "bool float16 float32 float64 uint8 int8 uint16 int16 int32 int64 uint32 uint64"
_BF16_AFTER_BOOL = 15

_HANDLE, _NEW, _SIZES = c_void_p, POINTER(c_void_p), POINTER(c_size_t)
_OWNED = "argument arguments compile_options file_options onnx_options program program_parameter_shapes"
_OWNED += " program_parameters shapes target"
SIGNATURES: dict[str, tuple[Any, ...]] = {
    **{f"{kind}_destroy": (_HANDLE,) for kind in _OWNED.split()},
    "argument_buffer": (_NEW, _HANDLE),
    "argument_create": (_NEW, _HANDLE, c_void_p),
    "arguments_get": (_NEW, _HANDLE, c_size_t),
    "compile_options_create": (_NEW,),
    "compile_options_set_exhaustive_tune_flag": (_HANDLE, c_bool),
    "compile_options_set_fast_math": (_HANDLE, c_bool),
    "compile_options_set_offload_copy": (_HANDLE, c_bool),
    "file_options_create": (_NEW,),
    "get_onnx_operator_name_at_index": (POINTER(c_char_p), c_size_t),
    "get_onnx_operators_size": (_SIZES,),
    "load": (_NEW, c_char_p, _HANDLE),
    "onnx_options_create": (_NEW,),
    "onnx_options_set_external_data_path": (_HANDLE, c_char_p),
    "onnx_options_set_input_parameter_shape": (_HANDLE, c_char_p, _SIZES, c_size_t),
    "parse_onnx_buffer": (_NEW, c_void_p, c_size_t, _HANDLE),
    "program_compile": (_HANDLE, _HANDLE, _HANDLE),
    "program_get_output_shapes": (_NEW, _HANDLE),
    "program_get_parameter_shapes": (_NEW, _HANDLE),
    "program_parameter_shapes_get": (_NEW, _HANDLE, c_char_p),
    "program_parameter_shapes_names": (POINTER(c_char_p), _HANDLE),
    "program_parameter_shapes_size": (_SIZES, _HANDLE),
    "program_parameters_add": (_HANDLE, c_char_p, _HANDLE),
    "program_parameters_create": (_NEW,),
    "program_run_async": (_NEW, _HANDLE, _HANDLE, c_void_p, c_char_p),
    "quantize_bf16": (_HANDLE,),
    "quantize_fp16": (_HANDLE,),
    "save": (_HANDLE, c_char_p, _HANDLE),
    "shape_bytes": (_SIZES, _HANDLE),
    "shape_dynamic": (POINTER(c_bool), _HANDLE),
    "shape_lengths": (POINTER(_SIZES), _SIZES, _HANDLE),
    "shape_strides": (POINTER(_SIZES), _SIZES, _HANDLE),
    "shape_type": (POINTER(c_int), _HANDLE),
    "shapes_get": (_NEW, _HANDLE, c_size_t),
    "shapes_size": (_SIZES, _HANDLE),
    "target_create": (_NEW, c_char_p),
}
"""Each function's parameters, by its name without `migraphx_`. All return a status, and a result comes first."""


class Owned:
    """A handle that is destroyed with this object."""

    def __init__(self, address: int, destroy: Any) -> None:
        self._as_parameter_, self._destroy = c_void_p(address), destroy

    def destroy(self) -> None:
        if self._as_parameter_:
            self._destroy(self._as_parameter_)
            self._as_parameter_ = c_void_p()

    __del__ = destroy

    @contextmanager
    def destroyed_on_error(self) -> Iterator[None]:
        """Or the error's traceback would keep a program's device memory."""
        try:
            yield
        except BaseException:
            self.destroy()
            raise


class Library:
    """One build of MIGraphX's C library, loaded."""

    def __init__(self, path: Path) -> None:
        try:
            content = path.read_bytes()
            self.path, self.version = path, _version(path, content)
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(f"cannot load MIGraphX from {str(path)!r} ({error}); {_FIX}") from error
        self.build = hashlib.sha256(content).hexdigest()
        """Several releases of ROCm share one version."""
        self.name = "MIGraphX {}.{}.{}".format(*self.version)
        first = 2 if self.version >= _HAS_FP4 else 1
        self.type_names = dict(enumerate(_TYPES.split(), first)) | {first + _BF16_AFTER_BOOL: "bfloat16"}
        self._functions: dict[str, Any] = {}

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            try:
                function = self._library[f"migraphx_{name}"]
            except AttributeError as error:
                raise DeviceError(f"{str(self.path)!r} has no migraphx_{name}; {_FIX}") from error
            function.argtypes = SIGNATURES[name]
            self._functions[name] = function
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise EngineError(f"migraphx_{name} failed with status {status}; {self.name} wrote why to standard error")

    def get(self, name: str, *arguments: Any) -> Any:
        """A call's result. If that is a handle, its parent owns it."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, result, *arguments)
        return result.value

    def own(self, kind: str, name: str, *arguments: Any) -> Owned:
        return Owned(self.get(name, *arguments), self._function(f"{kind}_destroy"))

    def create(self, kind: str, *arguments: Any) -> Owned:
        return self.own(kind, f"{kind}_create", *arguments)

    def sizes(self, name: str, shape: int) -> tuple[int, ...]:
        values, count = _SIZES(), c_size_t()
        self.call(name, values, count, shape)
        return tuple(values[: count.value])

    def parameters(self, shapes: Owned) -> dict[bytes, int]:
        """The shape of each buffer that a program must be given. `shapes` owns them."""
        names = (c_char_p * self.get("program_parameter_shapes_size", shapes))()
        self.call("program_parameter_shapes_names", names, shapes)
        return {name: self.get("program_parameter_shapes_get", shapes, name) for name in names}

    @cached_property
    def operators(self) -> set[str] | None:
        """The ONNX operators that it parses, if it tells."""
        if self.version < _LISTS_OPERATORS:
            return None
        count = self.get("get_onnx_operators_size")
        return {self.get("get_onnx_operator_name_at_index", index).decode() for index in range(count)}


def _version(path: Path, content: bytes) -> Version:
    """No call gives it, but the library names the one that it wraps: libmigraphx.so.2016000 is 2.16.0."""
    needed = re.search(rb"libmigraphx\.so\.(\d+)(\d{3})(\d{3})", content)
    if needed is None:
        raise DeviceError(f"{str(path)!r} is not MIGraphX, or is one from before ROCm 6.2; {_FIX}")
    major, minor, patch = map(int, needed.groups())
    if (major, minor, patch) < OLDEST:
        raise DeviceError(f"MIGraphX {major}.{minor}.{patch} at {str(path)!r} is too old; {_FIX}")
    return major, minor, patch


_load = cache(Library)


def load() -> Library:
    """MIGRAPHX_PATH names the file, its folder or the prefix above that. It comes before ROCM_PATH."""
    variable = next((name for name in ("MIGRAPHX_PATH", "ROCM_PATH") if os.environ.get(name)), None)
    root = Path(os.environ[variable] if variable else "/opt/rocm").absolute()
    for path in (root, root / _FILE, root / "lib" / _FILE, root / "lib64" / _FILE):
        if os.path.isfile(path):
            return _load(path)
    where = f"{variable}={str(root)!r}" if variable else str(root)
    raise DeviceError(f"MIGraphX is not installed: there is no {_FILE} in {where}; {_FIX}")


def describe() -> str:
    """The version and the path. Raises DeviceError, with the fix, if there is no usable library."""
    library = load()
    return f"{library.name} at {library.path}"
