"""Noticing that Python state has changed."""

import array
import dis
import io
import random
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from operator import is_
from types import CodeType, MappingProxyType
from typing import Any

import numpy as np

Look = Callable[[], Mapping[Any, Any]]
SCALARS = (bool, int, float, complex, str, bytes, type(None))
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
CONTAINERS = (dict, list, set, deque)
BUFFERS = (np.ndarray, bytearray, array.array)
FILES = (io.StringIO, io.BytesIO)
_HOLDING = frozenset({"argparse", "collections", "configparser", "optparse", "queue", "types"})
"""The standard modules whose objects only hold a program's data."""
_MACHINERY = sys.stdlib_module_names | {"torch", "numpy", "headrace"}
_PLAIN = (*CONTAINERS, OrderedDict)
_UNSPOKEN = ("_modules", "_parameters", "_buffers", "")
_MARK = "_is_torch_compile"
"""What `torch.compile` leaves on a module that it has called."""
_MISSING = object()


def is_machinery(module: object) -> bool:
    """Whether a module, given by name, is one whose own state is no part of a model."""
    return str(module).partition(".")[0] in _MACHINERY


def is_holder(thing: object) -> bool:
    """Whether its class, or a base, is one of the standard library's for holding values in attributes."""
    return any(base.__module__ in _HOLDING for base in type(thing).__mro__)


def is_users(module: object) -> bool:
    """Whether it is the program's own, and not an installed library."""
    return not is_machinery(module) and "-packages" not in str(getattr(sys.modules.get(str(module)), "__file__", ""))


@lru_cache(4096)
def global_names(code: CodeType, verb: str = "_GLOBAL") -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(verb)}
    return frozenset(names.union(*(global_names(inner, verb) for inner in code.co_consts if type(inner) is CodeType)))


def join(path: str, key: object) -> str:
    if not isinstance(key, str | int) or key in _UNSPOKEN:
        return path
    return f"{path}.{key}" if path else str(key)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


class Watch:
    """Each thing is watched one level deep: what it holds must stay the same object, or an equal number or text."""

    def __init__(self) -> None:
        self._looks: list[tuple[str, Look, dict[Any, Any]]] = []
        self._empty: list[Any] = []
        """Most of a module's tables are empty, and checking those is quick."""
        self._empty_paths: list[str] = []

    def look(self, path: str, look: Look) -> None:
        self._looks.append((path, look, dict(look())))

    def add(self, path: str, thing: Any) -> None:
        if type(thing) in _PLAIN and not thing:
            self._empty.append(thing)
            self._empty_paths.append(path)
        elif type(thing) in (dict, OrderedDict, MappingProxyType):
            self.look(path, lambda: thing)
        elif isinstance(thing, dict):  # a subclass's own methods may count, or make new objects
            self.look(path, lambda: dict(dict.items(thing)))
        elif isinstance(thing, CONTAINERS):
            base: Any = next(kind for kind in CONTAINERS if isinstance(thing, kind))
            self.look(path, lambda: dict(enumerate(tuple(base.__iter__(thing)))))
        elif isinstance(thing, np.ndarray):
            self.look(path, lambda: {"": zlib.crc32(thing.tobytes())})
        elif isinstance(thing, BUFFERS):
            self.look(path, lambda: {"": zlib.crc32(bytes(thing))})
        elif isinstance(thing, FILES):
            self.look(path, lambda: {} if thing.closed else {"": thing.getvalue(), "position": thing.tell()})
        elif isinstance(thing, GENERATORS) and not isinstance(thing, random.SystemRandom):
            self.look(path, lambda: {"": str(generator_state(thing))})

    def add_names(self, path: str, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        """Some of a module's globals or of a class's attributes."""
        kept = [name for name in names if not name.startswith("__")]
        self.look(path, lambda: {name: namespace.get(name, _MISSING) for name in kept})
        for name in kept:
            self._add_held(join(path, name), namespace.get(name), set())

    def _add_held(self, path: str, thing: Any, seen: set[int]) -> None:
        """With what a namespace or a dataclass holds, since programs keep their settings in global ones."""
        if id(thing) in seen or isinstance(thing, type):
            return
        seen.add(id(thing))
        if isinstance(thing, (*CONTAINERS, *BUFFERS)):
            self.add(path, thing)
        if (is_holder(thing) or is_dataclass(type(thing))) and type(thing).__dictoffset__:
            self.add(path, vars(thing))
            for name, value in list(vars(thing).items()):
                self._add_held(join(path, name), value, seen)

    def changed(self) -> str | None:
        """The path of something that differs from when it was added."""
        if any(self._empty):
            return next((path for path, thing in zip(self._empty_paths, self._empty, strict=True) if thing), None)
        for path, look, then in self._looks:
            now = look()
            if now.keys() != then.keys() or not all(map(is_, now.values(), then.values())):
                for key in (key for key in [*then, *now] if not (type(key) is str and key == _MARK)):
                    old, new = then.get(key, _MISSING), now.get(key, _MISSING)
                    if old is not new and not (type(old) is type(new) and type(old) in SCALARS and old == new):
                        return join(path, key)
        return None
