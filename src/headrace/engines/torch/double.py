"""A private copy of a model's Python side, over the same weights, for the runs that no user asked for."""

import copy
import random
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._dynamo.eval_frame import OptimizedModule

from headrace.engines.torch.package import Package
from headrace.engines.torch.watch import (
    CONTAINERS,
    GENERATORS,
    SCALARS,
    Watch,
    global_names,
    is_machinery,
    is_users,
    join,
)
from headrace.errors import ModelError


class Double:
    """Unlike `deepcopy` it follows closures and globals, shares what it cannot copy, and never pickles.

    What `torch.compile` wrapped is unwrapped, since a rehearsal cannot see into compiled kernels.
    """

    def __init__(self, model: Any, move_to: Any = None) -> None:
        self.originals, self.copies = Watch(), Watch()
        self.modules: dict[str, Any] = {}
        self.tensors: dict[Any, str] = {}
        """With the path of each."""
        self.turn = threading.Lock()
        """Held for a run: a model may keep values in itself meanwhile, as hooks that gather features do."""
        self._move_to = move_to
        self._made: dict[int, tuple[Any, Any]] = {}
        self.model = self._copy(model, "")
        self._made.clear()

    def _copy(self, thing: Any, path: str) -> Any:
        if type(thing) in SCALARS:
            return thing
        if id(thing) not in self._made:
            self._keep(thing, self._make(thing, path))
        return self._made[id(thing)][1]

    def _keep(self, thing: Any, twin: Any) -> Any:
        """Before it is filled, so that cycles end."""
        self._made[id(thing)] = thing, twin
        return twin

    def _watch(self, path: str, thing: Any, twin: Any) -> Any:
        self.originals.add(path, thing)
        self.copies.add(path, twin)
        return twin

    def _make(self, thing: Any, path: str) -> Any:
        if isinstance(thing, torch.Tensor):
            return self._tensor(thing, path)
        if isinstance(thing, CONTAINERS):
            return self._watch(path, thing, self._container(thing, path))
        if isinstance(thing, tuple):
            items = [self._copy(item, join(path, index)) for index, item in enumerate(thing)]
            return tuple(items) if type(thing) is tuple else thing._make(items) if hasattr(thing, "_make") else thing
        if isinstance(thing, (np.ndarray, *GENERATORS)) and not isinstance(thing, random.SystemRandom):
            return self._watch(path, thing, copy.deepcopy(thing))
        if isinstance(thing, OptimizedModule):
            return self._copy(thing._orig_mod, path)
        if type(thing) is FunctionType:
            return self._function(thing, path)
        if type(thing) is MethodType:
            return MethodType(thing.__func__, self._copy(thing.__self__, path))
        if type(thing) is partial:
            return partial(
                self._copy(thing.func, path), *self._copy(thing.args, path), **self._copy(thing.keywords, path)
            )
        if type(thing) is weakref.ref and isinstance(thing(), torch.Tensor | torch.nn.Module):
            return weakref.ref(self._copy(thing(), path))
        if isinstance(thing, Package):
            return thing.again()
        if isinstance(thing, torch.ScriptModule):
            return self._script(thing, path)
        if isinstance(thing, torch.ScriptMethod):
            return self._copy(thing.owner, path.rpartition(".")[0])._get_method(thing.name)
        return self._object(thing, path)

    def _tensor(self, tensor: Any, path: str) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            raise ModelError(f"the model's {path!r} is not initialised yet; call the model once before the session")
        self.tensors[tensor] = path
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return tensor
        twin = tensor.detach() if self._move_to is None else tensor.detach().to(self._move_to, copy=True)
        if type(tensor) is torch.nn.Parameter:
            twin = torch.nn.Parameter(twin, tensor.requires_grad)
        vars(twin).update(vars(tensor))
        self.originals.look(path, lambda: {"": tensor.data_ptr()})  # `.data =` and `.to()` keep the object
        self.copies.look(path, lambda: {"": twin.data_ptr()})
        return twin

    def _script(self, module: Any, path: str) -> Any:
        """TorchScript keeps its attributes in C++, and gives a new object for all but tensors and numbers."""
        twin, watched = copy.copy(module), []
        for name, value in torch._C._jit_debug_module_iterators(module)["named_attributes"]:
            if isinstance(value, torch.Tensor | torch.ScriptModule | list | dict):
                twin.setattr(name, self._copy(value, join(path, name)))
            if isinstance(value, (torch.Tensor, *SCALARS)):
                watched.append(name)
        self.originals.look(path, lambda: {name: module.getattr(name) for name in watched})
        self.copies.look(path, lambda: {name: twin.getattr(name) for name in watched})
        return twin

    def _container(self, thing: Any, path: str) -> Any:
        if type(thing) not in (*CONTAINERS, OrderedDict, defaultdict, Counter):
            return thing
        held, twin = thing.copy(), self._keep(thing, thing.copy())
        twin.clear()
        if isinstance(thing, dict):
            for key, value in held.items():
                is_part = isinstance(key, torch.nn.Module | torch.Tensor)
                twin[self._copy(key, path) if is_part else key] = self._copy(value, join(path, key))
        elif isinstance(thing, set):
            twin.update(held)
        else:
            twin.extend([self._copy(item, join(path, index)) for index, item in enumerate(held)])
        return twin

    def _function(self, function: Any, path: str) -> Any:
        if function.__code__.co_name == "compile_wrapper":
            return self._copy(function._torchdynamo_orig_callable, path)
        scope, cells, code = function.__globals__, function.__closure__ or (), function.__code__
        names = [name for name in global_names(code) if name in scope] if is_users(scope.get("__name__")) else []
        if not names and not cells and not function.__defaults__:
            return function
        own = self._made.setdefault(id(scope), (scope, dict(scope)))[1] if names else scope
        fresh = {id(cell) for cell in cells if id(cell) not in self._made}
        own_cells = tuple(self._made.setdefault(id(cell), (cell, CellType()))[1] for cell in cells)
        twin = self._keep(function, FunctionType(code, own, function.__name__, None, own_cells))
        vars(twin).update(vars(function))
        twin.__defaults__ = self._copy(function.__defaults__, path)
        twin.__kwdefaults__ = self._copy(function.__kwdefaults__, path)
        for name, cell, own_cell in zip(code.co_freevars, cells, own_cells, strict=True):
            if id(cell) in fresh and (held := _read(cell, "cell_contents", name)):
                own_cell.cell_contents = self._copy(held[name], name)
                self.originals.look("", partial(_read, cell, "cell_contents", name))
                self.copies.look("", partial(_read, own_cell, "cell_contents", name))
        if names:
            own.update({name: self._copy(scope[name], name) for name in names})
            self.originals.add_names("", scope, names)
            self.copies.add_names("", own, names)
        return twin

    def _object(self, thing: Any, path: str) -> Any:
        kind = type(thing)
        if isinstance(thing, torch.nn.Module):
            if "__." not in f"{path}.":  # a scripted container's `__getitem__` leads to its unscripted source
                self.modules[path if path not in self.modules else f"{path}#{len(self.modules)}"] = thing
        elif (
            isinstance(thing, type | Enum)
            or hasattr(kind, "__del__")
            or (is_machinery(kind.__module__) and kind is not SimpleNamespace)
        ):
            return thing
        try:
            twin = self._keep(thing, SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
        except TypeError:  # it is written in C
            return thing
        if kind.__dictoffset__ and kind is not SimpleNamespace:
            object.__setattr__(twin, "__dict__", self._copy(vars(thing), path))
        elif kind is SimpleNamespace:
            vars(twin).update(self._copy(vars(thing), path))
            self.copies.add(path, vars(twin))
        for base in kind.__mro__[:-1] if hasattr(kind, "__slots__") else ():
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    for value in _read(thing, name, name).values():
                        slot.__set__(twin, self._copy(value, join(path, name)))
                    self.originals.look(path, partial(_read, thing, name, name))
                    self.copies.look(path, partial(_read, twin, name, name))
        return twin


def _read(holder: object, attribute: str, name: str) -> dict[str, Any]:
    try:
        return {name: getattr(holder, attribute)}
    except (AttributeError, ValueError):  # an empty slot or cell
        return {}
