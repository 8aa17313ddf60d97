"""A private copy of a model's Python side, over the same weights, for the runs that no user asked for."""

import copy
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from headrace.errors import ModelError
from headrace.models.torch.package import Package
from headrace.models.torch.watch import (
    BUFFERS,
    CONTAINERS,
    FILES,
    GENERATORS,
    SCALARS,
    Watch,
    global_names,
    is_holder,
    is_machinery,
    is_users,
    join,
)


class Double:
    """Unlike `deepcopy` it follows closures and globals, shares what it cannot copy, and never pickles.

    What `torch.compile` wrapped is unwrapped, since a rehearsal cannot see into compiled kernels.
    """

    def __init__(self, model: Any, move_to: Any = None) -> None:
        self.originals, self.copies = Watch(), Watch()
        self.modules: dict[str, Any] = {}
        self.tensors: dict[Any, str] = {}
        """With the path of each."""
        self.twins: list[Any] = []
        """The copy's own tensor objects, over the same memory."""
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
            return self._tuple(thing, path)
        if type(thing) is MappingProxyType:
            self.originals.add(path, thing)
            return MappingProxyType({key: self._copy(value, join(path, key)) for key, value in thing.items()})
        if isinstance(thing, (*BUFFERS, *GENERATORS)) and not isinstance(thing, random.SystemRandom):
            return self._watch(path, thing, copy.deepcopy(thing))
        if isinstance(thing, FILES) and not thing.closed:
            return self._watch(path, thing, copy.copy(thing))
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
        if type(thing) is BuiltinMethodType and isinstance(thing.__self__, CONTAINERS):  # as in `log = seen.append`
            return getattr(self._copy(thing.__self__, path), thing.__name__)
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
        self.twins.append(twin)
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

    def _tuple(self, thing: Any, path: str) -> Any:
        items = [self._copy(item, join(path, index)) for index, item in enumerate(thing)]
        if (twin := self._blank(thing, tuple, items)) is thing:
            return thing
        return self._attributes(thing, twin, path)

    def _container(self, thing: Any, path: str) -> Any:
        """Through the built-in base's methods, since a subclass's own may do anything."""
        base: Any = next(kind for kind in (OrderedDict, defaultdict, *CONTAINERS) if isinstance(thing, kind))
        if (twin := self._blank(thing, base)) is thing:
            return thing
        if isinstance(thing, dict):
            if base is defaultdict:
                base.__init__(twin, self._copy(vars(base)["default_factory"].__get__(thing), path))
            for key, value in list(base.items(thing)):
                is_part = isinstance(key, torch.nn.Module | torch.Tensor)
                base.__setitem__(twin, self._copy(key, path) if is_part else key, self._copy(value, join(path, key)))
        elif base is set:
            base.update(twin, thing)
        else:
            items = [self._copy(item, join(path, index)) for index, item in enumerate(list(base.__iter__(thing)))]
            base.__init__(twin, items, *([thing.maxlen] if base is deque else []))
        return twin if type(thing) is base else self._attributes(thing, twin, path)

    def _blank(self, thing: Any, base: Any, *arguments: Any) -> Any:
        """A new object of the same class, made without its constructor; or else the thing itself."""
        if hasattr(type(thing), "__del__") and not isinstance(thing, torch.nn.Module):  # it would free what both use
            return thing
        try:
            return self._keep(thing, base.__new__(type(thing), *arguments))
        except TypeError:  # it is written in C
            return thing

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
        elif isinstance(thing, type | Enum) or (is_machinery(kind.__module__) and not is_holder(thing)):
            return thing
        twin = self._blank(thing, SimpleNamespace if isinstance(thing, SimpleNamespace) else object)
        return thing if twin is thing else self._attributes(thing, twin, path)

    def _attributes(self, thing: Any, twin: Any, path: str) -> Any:
        kind = type(thing)
        if isinstance(thing, SimpleNamespace):  # its dict cannot be replaced
            vars(twin).update(self._copy(vars(thing), path))
            self.copies.add(path, vars(twin))
        elif kind.__dictoffset__:
            object.__setattr__(twin, "__dict__", self._copy(vars(thing), path))
        for base in kind.__mro__[:-1] if hasattr(kind, "__slots__") else ():
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType and "__slots__" in vars(base):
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
