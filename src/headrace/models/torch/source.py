"""A module, a function, an exported program or a compiled package, brought to one form."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from headrace.errors import InputError, ModelError
from headrace.models.torch.nesting import Nesting
from headrace.models.torch.package import Package
from headrace.models.torch.signature import Call, calling, read_example
from headrace.models.torch.tensors import DTYPES
from headrace.shapes.axes import Axis
from headrace.shapes.specs import Array, Spec, format_names, format_shape

_UNREAD = "the model's structure cannot be read"


@dataclass(frozen=True)
class Source:
    """A model, the way to call it with named inputs, and what is known of those inputs."""

    model: Any
    call: Call
    example: dict[str, Array]
    inputs: tuple[Spec, ...]
    axes: tuple[Axis, ...]
    flatten: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    """For a feed with dicts or lists of tensors."""


def read(model: Any, example: object, where: Any) -> Source:
    if isinstance(model, torch.export.ExportedProgram):
        return _exported(model, example)
    if isinstance(model, str | os.PathLike):
        Package.check(model)
        arrays, nesting = read_example(example)
        model = Package(model, where, list(arrays))
        call = calling(model, Nesting(arrays))  # it knows its own containers
    elif callable(model) and not isinstance(model, type):
        arrays, nesting = read_example(example)
        call = calling(getattr(model, "_orig_mod", model), nesting)
    else:
        raise ModelError(
            f"PyTorch cannot run a {type(model).__name__}; pass a module, a function, an ExportedProgram, "
            "or the path of a compiled .pt2 package"
        )
    inputs = tuple(Spec(name, array.dtype, (None,) * array.ndim) for name, array in arrays.items())
    axes = tuple(Axis(((name, at),), (), _UNREAD) for name, array in arrays.items() for at in range(array.ndim))
    return Source(model, call, arrays, inputs, axes, None if nesting.is_flat else nesting.flatten)


def _exported(program: Any, example: object) -> Source:
    """It declares its inputs' sizes, and which of them are one."""
    declared = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    tree = program.call_spec.in_spec
    keywords = pytree.tree_unflatten(range(len(declared)), tree)[1]
    spelt = {index: key for key, index in keywords.items() if isinstance(index, int)}
    names = {index: spelt.get(index, arg.name) for index, arg in enumerate(declared) if not hasattr(arg, "value")}
    fakes = {name: values[declared[index].name] for index, name in names.items()}
    if example is None and program.example_inputs is not None:
        args, kwargs = program.example_inputs
        leaves = pytree.tree_leaves((args, {key: kwargs[key] for key in keywords}))
        example = {name: leaves[index] for index, name in names.items()}
    arrays, _ = read_example(example)
    if set(arrays) != set(fakes):
        raise InputError(f"example names {format_names(list(arrays))}; the inputs are {format_names(list(fakes))}")
    inputs = tuple(Spec(name, DTYPES[fake.dtype], tuple(map(_dim, fake.shape))) for name, fake in fakes.items())
    members = defaultdict(list)
    for spec in inputs:
        if (array := arrays[spec.name]).dtype != spec.dtype or not spec.admits(array.shape):
            raise InputError(f"example[{spec.name!r}] is {array.dtype} {format_shape(array.shape)}, not {spec}")
        for at, dim in enumerate(spec.dims or ()):
            if isinstance(dim, str):
                members[dim].append((spec.name, at))

    def call(module: Any, given: dict[str, Any]) -> Any:
        flat = [given[names[index]] if index in names else arg.value for index, arg in enumerate(declared)]
        args, kwargs = pytree.tree_unflatten(flat, tree)
        return module(*args, **kwargs)

    axes = tuple(Axis(tuple(tied), (), _UNREAD) for tied in members.values())
    return Source(program.module(), call, {name: arrays[name] for name in fakes}, inputs, axes)


def _dim(size: Any) -> int | str:
    """The name that its `Dim` was given, or else PyTorch's symbol."""
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    symbol, shapes = size.node.expr, size.node.shape_env
    for source in shapes.var_to_sources.get(symbol, ()):
        key = source.name() if callable(source.name) else source.name
        if name := shapes.source_name_to_debug_name.get(key):
            return str(name)
    return str(symbol)
