"""Requests for a model, from a file or made from its signature."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from headrace.cli import flags
from headrace.cli.files import check_size, read_feed
from headrace.errors import EngineError, InputError
from headrace.models.onnx.load import read, signature
from headrace.session.session import Session
from headrace.shapes.specs import Array, Shape, Spec, format_names, format_shape

Feed = dict[str, Array]

_FREE_SIZE, _AUDIO_SAMPLES = 64, 512
_SAMPLE_RATE = r"^sr$|sampl(e|ing)_rate"
_NO_NAME = (None, "?")
_ROTATION, _ROTATION_BYTES = 4, 256 << 20
_CONSTANTS = {r"mask": 1, r"token_type|segment|use_cache": 0, _SAMPLE_RATE: 16_000}
"""By a pattern in the name of an input that is not floating-point."""


def samples(
    model: Path, files: Sequence[Path] | None, shapes: list[str] | None, values: list[str] | None
) -> list[Feed]:
    """A feed from each file, or some made from the signature. The model is not run."""
    inputs, _ = signature(read(model)[1].graph)
    return _feeds(inputs, files or (), shapes, values)


def _feeds(
    inputs: Sequence[Spec], files: Sequence[Path], shapes: list[str] | None, values: list[str] | None
) -> list[Feed]:
    if not files:
        return make_feeds([spec for spec in inputs if spec.required], shapes, values)
    if shapes or values:
        raise InputError("--inputs gives the shapes and values; drop it, or drop --shape and --value")
    return [read_feed(file, inputs) for file in files]


def prepare(session: Session, file: Path | None, shapes: list[str] | None, values: list[str] | None) -> list[Feed]:
    """Feeds of one shape, the first of which the session has run."""
    feeds = _feeds(session.inputs, [file] if file else [], shapes, values)
    with blaming(feeds[0], is_made_up=file is None):
        session.run(feeds[0])
    return feeds


@contextmanager
def blaming(feed: Feed, *, is_made_up: bool) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if not is_made_up:
            raise
        raise InputError(
            f"the model failed on made-up inputs ({in_words(feed)}); give sizes with --shape NAME=SIZE, "
            f"constants with --value INPUT=NUMBER, or real inputs with --inputs FILE. {error}"
        ) from error


def in_words(feed: Feed, most: int = 6) -> str:
    parts = [f"{name!r} {format_shape(array.shape)}" for name, array in feed.items()]
    return ", ".join(parts[:most]) + f" and {len(parts) - most} more" * (len(parts) > most) or "no inputs"


def describe(arrays: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    return {name: {"dtype": str(array.dtype), "shape": array.shape} for name, array in arrays.items()}


def make_feeds(specs: Sequence[Spec], shape_flags: list[str] | None, value_flags: list[str] | None) -> list[Feed]:
    for spec in specs:
        if spec.dtype is None and not spec.is_text:
            raise InputError(f"input {spec.name!r} is not a tensor of numbers or strings; use headrace.Session for it")
    shapes, constants = _choose_shapes(specs, shape_flags), _constants(specs, value_flags)
    nbytes = sum(prod(size or 1 for size in shapes[spec.name]) * np.dtype(spec.dtype).itemsize for spec in specs)
    check_size("inputs of these shapes", nbytes)
    random = np.random.default_rng(0)
    return [
        {spec.name: _values(spec, shapes[spec.name], constants.get(spec.name), random) for spec in specs}
        for _ in range(_ROTATION if nbytes * _ROTATION <= _ROTATION_BYTES else 1)
    ]


def _choose_shapes(specs: Sequence[Spec], given: list[str] | None) -> dict[str, Shape]:
    by_name = {spec.name: spec for spec in specs}
    free = {
        f"{spec.name}:{axis}": dim
        for spec in specs
        for axis, dim in enumerate(spec.dims or ())
        if not isinstance(dim, int)
    }
    whole: dict[str, Shape] = {}
    sizes: dict[str | None, int] = {}
    for name, text in flags.pairs("--shape", given, "x=1x3x48x320"):
        shape = flags.sizes("--shape", name, text)
        if name in by_name:
            if not by_name[name].admits(shape):
                raise InputError(f"--shape gives {name!r} {format_shape(shape)}, but the model wants {by_name[name]}")
            whole[name] = shape
            sizes |= {f"{name}:{axis}": size for axis, size in enumerate(shape)}
        elif name not in free and name not in free.values():
            valid = format_names([*dict.fromkeys(filter(None, free.values())), *by_name, *free], 16)
            raise InputError(f"--shape names {name!r}, which is no input or free dimension; the names are {valid}")
        elif len(shape) != 1:
            raise InputError(f"--shape gives {name!r} {format_shape(shape)}, but it is one dimension; give one size")
        else:
            sizes[name] = shape[0]
    for key, dim in free.items():
        if key in sizes and dim not in _NO_NAME:
            sizes.setdefault(dim, sizes[key])
    default = _AUDIO_SAMPLES if any(re.search(_SAMPLE_RATE, name.lower()) for name in by_name) else _FREE_SIZE

    def size(spec: Spec, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        chosen = sizes.get(f"{spec.name}:{axis}", sizes.get(dim, 1 if _is_batch(spec, axis) else default))
        if dim not in _NO_NAME:
            sizes.setdefault(dim, chosen)
        return chosen

    # A decoder's mask covers its cache and its new tokens. Exporters say so only in the name of that axis.
    axes = [(spec, axis, dim) for spec in specs for axis, dim in enumerate(spec.dims or ()) if axis]
    pasts = [each for each in axes if "past" in str(each[2]) and "mask" not in each[0].name]
    tokens = [each for each in axes if each[1] == 1 and re.search("ids|embeds", each[0].name)]
    for spec, _, total in axes if pasts and tokens else ():
        if "mask" in spec.name and re.search("past|total", str(total)) and total != pasts[0][2]:
            sizes.setdefault(str(total), size(*pasts[0]) + size(*tokens[0]))
    for spec in specs:
        if spec.name not in whole:
            if spec.dims is None:
                raise InputError(f"the model gives no shape for {spec.name!r}; pass one, as in --shape {spec.name}=1x8")
            whole[spec.name] = tuple(size(spec, axis, dim) for axis, dim in enumerate(spec.dims))
    return whole


def _is_batch(spec: Spec, axis: int) -> bool:
    dims = spec.dims or ()
    if dims[axis] in _NO_NAME and axis < len(dims) - 1 and sum(not isinstance(dim, int) for dim in dims) == 1:
        return True  # as in a recurrent state of [layers, batch, width]
    name = str(dims[axis]).lower()
    return "batch" in name or (axis == 0 and not re.search("seq|len", name))


def _constants(specs: Sequence[Spec], given: list[str] | None) -> dict[str, Array]:
    dtypes, constants = {spec.name: spec.dtype for spec in specs}, {}
    for name, text in flags.pairs("--value", given, "sr=16000"):
        if name not in dtypes:
            raise InputError(f"--value names {name!r}; the inputs are {format_names(list(dtypes))}")
        dtype = dtypes[name] or np.dtype(object)
        parse: Any = {"O": str, "i": int, "u": int, "b": lambda word: ("0", "1").index(word)}.get(dtype.kind, float)
        try:
            with np.errstate(over="raise"):
                constants[name] = np.array(parse(text), dtype)
        except (ValueError, ArithmeticError):
            raise InputError(f"--value gives {name!r} {text!r}, which is not a number of type {dtype}") from None
    return constants


def _values(spec: Spec, shape: Shape, constant: Array | None, random: np.random.Generator) -> Array:
    if constant is not None:
        return np.full(shape, constant)
    if spec.dtype is None:
        return np.full(shape, "text", object)
    name = spec.name.lower()
    if spec.dtype.kind not in "biu" and "mask" not in name:
        return random.random(shape, np.float32).astype(spec.dtype, copy=False)  # a root or a logarithm takes these too
    for pattern, number in _CONSTANTS.items():
        if re.search(pattern, name):
            return np.full(shape, np.array(number).astype(spec.dtype))
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(spec.dtype, order="C")
    return random.integers(256 if spec.dtype == np.uint8 else 2, size=shape, dtype=spec.dtype)  # any table has 2 rows
