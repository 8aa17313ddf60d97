"""How a model's inputs are passed, and what its outputs are called."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from headrace.errors import InputError, ModelError
from headrace.models.torch.nesting import Nesting
from headrace.models.torch.tensors import DTYPES, TORCH_DTYPES, Named, to_array
from headrace.shapes.specs import Array, format_names

Call = Callable[[Any, Named], Any]
"""Calls the model, or a copy of it, with inputs by name."""


def read_example(example: object) -> tuple[dict[str, Array], Nesting]:
    if not isinstance(example, Mapping) or not example or not all(isinstance(name, str) for name in example):
        given = "none was given" if example is None else f"this {type(example).__name__} is not one"
        raise InputError(
            f"a PyTorch model needs an example, a dict of arrays by input name, and {given}; "
            "pass example={'x': array}"
        )
    arrays, nesting = {}, Nesting(example)
    for name, value in (nesting.leaves or example).items():
        if isinstance(value, torch.Tensor) and value.dtype in DTYPES:
            arrays[name] = to_array(value.detach())
        elif isinstance(value, np.ndarray | np.generic) and (dtype := value.dtype.newbyteorder("=")) in TORCH_DTYPES:
            arrays[name] = np.array(value, dtype, order="C")
        else:
            raise InputError(
                f"example[{name!r}] is of type {getattr(value, 'dtype', type(value).__name__)}; give an array or a "
                "tensor of real numbers, and bind any other argument with functools.partial"
            )
    return arrays, nesting


def calling(model: Any, nesting: Nesting) -> Call:
    call = _passing(model, nesting.names)
    if nesting.is_flat:
        return call
    return lambda module, inputs: nesting.without_strings(call(module, nesting.nest(inputs)))


def _passing(model: Any, names: Sequence[str]) -> Call:
    """By keyword. Inputs go in order only where that cannot mix them up: there is one, or the model names none.

    A model with one parameter, after which no input is named, gets them all in a dict or a list.
    """
    try:
        signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # a built-in function
        return _in_order if len(names) == 1 else _by_keyword
    first = next(iter(signature.parameters.values()), None)
    if first and [first.name] == list(names) and first.kind is first.POSITIONAL_OR_KEYWORD:
        with suppress(TypeError):
            signature.bind(None)
            return _in_order  # a hook sees only positional arguments
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        parameters = signature.parameters.values()
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        required = sum(p.default is p.empty for p in parameters if p.name in named)
        if first and required == 1 and first.name in named and set(names).isdisjoint(named):  # noqa: SIM102
            if (packed := _packing(first, len(names))) is not None:
                return packed
        if not named or (len(names) == 1 and required <= 1 and names[0] not in named):
            return _in_order
        raise InputError(
            f"example names {format_names(list(names))}, but the model takes {format_names(named)} ({error}); "
            "name each input after its parameter"
        ) from None
    return _by_keyword


def _packing(parameter: inspect.Parameter, count: int) -> Call | None:
    """By its annotation, which may be text. With none, several inputs make a dict."""
    kind = "" if parameter.annotation is parameter.empty else inspect.formatannotation(parameter.annotation)
    outermost = re.sub(r"\[.*", "", kind).lower()
    if re.search("dict|mapping|batchencoding", outermost) or (not kind and count > 1):
        return lambda model, inputs: model(dict(inputs))
    if re.search("list|sequence|tuple", outermost):
        return lambda model, inputs: model(list(inputs.values()))
    return None


def _by_keyword(model: Any, inputs: Named) -> Any:
    return model(**inputs)


def _in_order(model: Any, inputs: Named) -> Any:
    return model(*inputs.values())


def name_outputs(result: Any) -> Named:
    outputs: Named = {}
    for path, value in _leaves(result, ()):
        name = "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        if not isinstance(value, torch.Tensor):
            fix = "pass use_cache=False" if "Cache" in type(value).__name__ else "wrap the model in a function"
            raise ModelError(f"output {name!r} is a {type(value).__name__}, not a tensor; {fix} to leave it out")
        if value.dtype not in DTYPES or value.layout != torch.strided or value.is_nested:
            raise ModelError(f"output {name!r} is {value.dtype}, {value.layout}; return a dense tensor of real numbers")
        if name in outputs:
            raise ModelError(f"two outputs would be named {name!r}; return a flat dict of tensors")
        outputs[name] = value.detach()
    if not outputs:
        raise ModelError("the model returned no tensor; return one, or a tuple or a dict of them")
    return outputs


def _leaves(value: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Any]]:
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        if value is not None:
            yield path, value
        return
    for key, item in items:
        yield from _leaves(item, (*path, key))
