"""A user's `options` for MIGraphX, checked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from headrace.device.device import Device
from headrace.errors import InputError
from headrace.shapes.specs import format_names

_TARGETS = {"hip": "gpu", "cpu": "ref"}


@dataclass(frozen=True)
class Settings:
    """The options of one session on MIGraphX."""

    target: str
    fp16: bool = False
    bf16: bool = False
    exhaustive_tune: bool = False
    mxr_dir: Path | None = None


def check_settings(options: Mapping[str, Any], device: Device) -> Settings:
    names = [field.name for field in fields(Settings)]
    if unknown := [key for key in options if key not in names]:
        raise InputError(f"MIGraphX has no option {unknown[0]!r}; use {format_names(names)}")
    if (target := options.get("target", "gpu")) != _TARGETS.get(device.driver.kind):
        raise InputError(
            f"MIGraphX's target {target!r} cannot run on {device.name}; 'gpu' needs an AMD GPU, such as "
            "device='hip:0', and options={'target': 'ref'} needs device='cpu'"
        )
    switches = {name: options.get(name, False) for name in ("fp16", "bf16", "exhaustive_tune")}
    for name, value in switches.items():
        if not isinstance(value, int) or value not in (0, 1):
            raise InputError(f"options[{name!r}] is {value!r}; use True or False")
    if switches["fp16"] and switches["bf16"]:
        raise InputError("options sets both 'fp16' and 'bf16'; choose one")
    if (folder := options.get("mxr_dir")) is not None:
        if not isinstance(folder, str | os.PathLike) or folder == "" or os.path.isfile(folder):
            raise InputError(f"options['mxr_dir'] is {folder!r}; use the path of a folder")
        folder = Path(folder).absolute()
    return Settings(target, mxr_dir=folder, **{name: bool(value) for name, value in switches.items()})
