"""What the user, as opposed to the client library, asks of the drop-in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import onnxruntime as ort

from headrace.backends.lowered.loading import may_use_a_gpu
from headrace.backends.migraphx import library
from headrace.backends.ort.settings import AMD, CPU, CUDA, load_cuda, require_supported_gpu
from headrace.device.device import Device
from headrace.errors import InputError
from headrace.runtime.options import check_options
from headrace.stored.cache import open_cache
from headrace.stored.keywords import PLANNED, rereadable

_KEYWORDS = {key: default for key, default in PLANNED.items() if key not in ("engine", "options")}
_ENGINES = ("auto", "onnxruntime", "migraphx", "torch")


@dataclass(frozen=True)
class Wishes:
    """A device and keywords of `Session`, and further ones for the models that match a pattern."""

    device: Device | None
    keywords: Mapping[str, Any]
    models: Mapping[str, "Wishes"] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    migraphx: Mapping[str, bool] = field(default_factory=dict)
    """MIGraphX's `options`, from those that the client gave its provider."""

    def for_model(self, path: str | None) -> "Wishes":
        """Later patterns win. One with a slash is matched against the path, since many files are "model.onnx"."""
        device, keywords = self.device, dict(self.keywords)
        for pattern, wishes in self.models.items():
            if path is not None and fnmatchcase(path if "/" in pattern else os.path.basename(path), _rooted(pattern)):
                self.matched.add(pattern)
                device, keywords = wishes.device or device, keywords | dict(wishes.keywords)
        return Wishes(device, keywords)

    @property
    def unmatched(self) -> list[str]:
        return [pattern for pattern in self.models if pattern not in self.matched]


def _rooted(pattern: str) -> str:
    return f"*/{pattern.removeprefix('./')}" if "/" in pattern and pattern[0] not in "/*" else pattern


def check_wishes(device: str | Device | None = None, models: object = None, **keywords: Any) -> Wishes:
    if unknown := sorted(keywords.keys() - {*_KEYWORDS, "engine", "cache_dir"}):
        raise InputError(f"there is no keyword {unknown[0]!r}; use device, engine, {', '.join(_KEYWORDS)}, cache_dir")
    if keywords.get("engine", "auto") not in _ENGINES:
        raise InputError(f"engine={keywords['engine']!r} is not valid; use {', '.join(map(repr, _ENGINES))}")
    keywords = rereadable(keywords)
    check_options(**{key: keywords.get(key, default) for key, default in _KEYWORDS.items()})
    by_pattern = _check_models({} if models is None else models)
    open_cache(keywords.get("cache_dir", False))
    opened = None if device is None else Device(device)
    if opened is not None and provider_of(opened) == CUDA:
        load_cuda()
        require_supported_gpu(opened.driver.index)
    elif opened is not None and opened.driver.kind == "hip" and keywords.get("engine") != "torch":
        library.load()
    return Wishes(opened, keywords, by_pattern)


def _check_models(models: object) -> dict[str, Wishes]:
    form = "use a dict of keywords for each pattern of file names, as in {'*_rec*.onnx': {'lanes': 2}}"
    if not isinstance(models, Mapping):
        raise InputError(f"models={models!r:.80} is not valid; {form}")
    checked = {}
    for pattern, given in models.items():
        if not (isinstance(pattern, str | os.PathLike) and isinstance(given, Mapping)) or "models" in given:
            raise InputError(f"models[{pattern!r}] is {given!r:.80}; {form}")
        try:
            checked[os.fspath(pattern)] = check_wishes(**{str(key): value for key, value in given.items()})
        except InputError as error:
            raise InputError(f"models[{pattern!r}]: {error}") from None
    return checked


def provider_of(device: Device | None) -> str:
    """The one for a client's own session. Where only our other engines can use the GPU, that is the CPU's."""
    if device is None or (device.driver.kind == "cuda" and only_torch_has_cuda()):
        return CPU
    if device.driver.kind == "hip":
        return next((name for name in AMD if name in ort.get_available_providers()), CPU)
    return {"cpu": CPU, "cuda": CUDA}[device.driver.kind]


def only_torch_has_cuda() -> bool:
    return CUDA not in ort.get_available_providers() and may_use_a_gpu()
