"""A .pt2 package from AOTInductor. PyTorch's Python loaders unpickle parts of an archive, so they are not used."""

import json
import os
import threading
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from headrace.errors import InputError, ModelError
from headrace.shapes.specs import format_names

_COMPILE = "compile it with torch._inductor.aoti_compile_and_package"


def _device_type(path: Any) -> str:
    """From the archive itself, since PyTorch 2.9 has no call that reads it."""
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if "/data/aotinductor/model/" in f"/{n}" and n.endswith("metadata.json")]
        return str(json.loads(archive.read(names[0]))["AOTI_DEVICE_KEY"])


class Package:
    """A compiled package, which is called like a module."""

    @staticmethod
    def check(path: Any) -> None:
        label = repr(os.fsdecode(path))
        try:
            with zipfile.ZipFile(path) as archive:
                names = [f"/{name}" for name in archive.namelist()]
        except zipfile.BadZipFile:
            names = []
        except OSError as error:
            raise ModelError(f"cannot read {label}: {error.strerror}") from error
        if not any("/data/aotinductor/" in name and name.endswith(".so") for name in names):
            raise ModelError(
                f"{label} is not a compiled package, and loading it could unpickle it, which Headrace never does; "
                f"if you trust it, load it yourself and pass the module or ExportedProgram, or {_COMPILE}"
            )
        # The native loader unpickles custom objects, and would run without weights that are kept apart.
        if any("custom_obj" in name or "/data/weights/" in name for name in names):
            raise ModelError(
                f"{label} holds pickled objects or weights; {_COMPILE} with its weights inside the library, "
                "or load it yourself and pass the result"
            )

    def __init__(self, path: Any, where: Any, names: Sequence[str]) -> None:
        self._path, self._where, self._names, self._lock = path, where, names, threading.Lock()
        label, loader = repr(os.fsdecode(path)), torch._C._aoti.AOTIModelPackageLoader
        # Without this, an input of another size is read out of bounds.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        try:
            made_for = _device_type(path)
            if made_for != where.type:
                raise ModelError(f"{label} was compiled for {made_for}, not {where.type}; {_COMPILE} on this device")
            # Its threaded mode waits on events of its own, which a capture forbids.
            self._loader = loader(os.fsdecode(path), "model", True, 1, -1 if where.index is None else where.index)
            takes, self._gives = map(pytree.treespec_loads, self._loader.get_call_spec())
        except (RuntimeError, LookupError, json.JSONDecodeError) as error:
            raise ModelError(f"PyTorch cannot load {label}: {error}") from error
        keywords = pytree.tree_unflatten(range(takes.num_leaves), takes)[1]
        places = {index: key for key, index in keywords.items() if isinstance(index, int)}
        rest = iter([name for name in names if name not in places.values()])
        if len(names) != takes.num_leaves or not set(places.values()) <= set(names):
            known = f", among them {format_names(list(places.values()))}" if places else ""
            raise InputError(f"example has {len(names)} inputs; give the {takes.num_leaves} of {label}{known}")
        self._order = [places.get(index) or next(rest) for index in range(takes.num_leaves)]

    def again(self) -> "Package":
        """Its buffers are out of our sight, so only a second load keeps a run from changing them."""
        return Package(self._path, self._where, self._names)

    def __call__(self, /, **inputs: Any) -> Any:
        with self._lock:
            return pytree.tree_unflatten(self._loader.run([inputs[name] for name in self._order]), self._gives)
