"""`headrace doctor`. Whatever may be broken is imported inside its own check."""

import platform
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np

from headrace.cli import driver_checks, flags
from headrace.cli.terminal import show, table, working
from headrace.device import staging
from headrace.device.device import Device, copy
from headrace.drivers import VENDORS, parse_name, rocm
from headrace.errors import HeadraceError
from headrace.session.session import Session
from headrace.shapes.compare import agree
from headrace.shapes.specs import Array, format_bytes
from headrace.tune.timing import take_turns

NVIDIA_DRIVER, AMD_DRIVER = Path("/dev/nvidiactl"), Path("/dev/kfd")
_EXTRAS = {"cuda": "cuda", "hip": "rocm"}
_GPU_FIXES = {
    "cuda": "for a GPU, install NVIDIA's driver 580 or later and Headrace's `cuda` extra, or 525 and `cuda12`",
    "hip": "for an AMD GPU, install ROCm 6 or later and Headrace's `rocm` extra",
}
_REPORT = "send us the output of `headrace doctor --json`"
_ENGINE_PACKAGES = {f"onnxruntime{flavour}" for flavour in ("", "-gpu", "-rocm", "-migraphx", "-openvino", "-training")}
_GPU_PACKAGES = r"rocm-bindings-hip|cuda-bindings|nvidia-(cuda-runtime|cuda-nvrtc|cublas|cudnn|cufft|curand)(-cu\d+)?"
_NEWEST_ENGINE_RUN_ON_A_GPU = (1, 32)
_COPY_BYTES = 64 << 20
_TF32_SLACK = 100


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, and what to do about it."""

    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def doctor(device: flags.DeviceName = "auto", as_json: flags.Json = False) -> int:
    """Check this installation, and say how to fix it.

    The exit code is 1 if there is a problem. Having no GPU is one only if the machine has NVIDIA's driver, or
    AMD's and the `rocm` extra, or if --device asks for one. On an AMD GPU the driver is tested too; please send us
    that output, whatever it says.

    \b
    Examples:
      headrace doctor
      headrace doctor --device cuda:1 --json
      headrace doctor --device hip --json
    """
    kind, index = (device, 0) if device == "auto" else parse_name(device)
    with working("Checking the installation"):
        packages = {name.lower().replace("_", "-"): d.version for d in metadata.distributions() if (name := d.name)}
        vendor, gpus = _find_gpus(kind, "rocm-bindings-hip" in packages)
        has_gpu = gpus.status == "ok" and kind != "cpu"
        engines = sorted(_ENGINE_PACKAGES.intersection(packages))
        reinstall = f"pip uninstall -y {' '.join(engines)}, then " * bool(engines)
        reinstall += (
            f"install Headrace with its `{_EXTRAS[vendor] if has_gpu or gpus.status == 'problem' else 'cpu'}` extra"
        )
        findings = {
            "libraries": _libraries(packages),
            "native module": _native_module(),
            "devices": gpus,
            "onnxruntime": _attempt(partial(_engine, engines, reinstall), reinstall),
        }
        if findings["onnxruntime"].facts:
            findings["providers"] = _attempt(
                partial(_providers, has_gpu and vendor == "cuda", index, reinstall), reinstall
            )
    target = device if has_gpu or kind == "cpu" else "cpu"
    if has_gpu and vendor == "hip":
        with working("Testing the driver"):
            findings |= _amd(target)
    with working("Measuring copies", 1):
        findings["bandwidth"] = _attempt(partial(_bandwidth, target), "choose a --device from those listed above")
    if "providers" in findings and ("migraphx" not in findings or findings["migraphx"].status == "ok"):
        with working("Running the self-test"):
            findings["self-test"] = _attempt(
                partial(_self_test, target), _REPORT if "migraphx" in findings else reinstall
            )
            if findings["self-test"].status == "ok" and "migraphx" not in findings:
                findings["many inputs"] = _attempt(partial(_many_inputs, target), _REPORT)
    problems = sum(finding.status == "problem" for finding in findings.values())
    rows: list[tuple[str, str, str]] = []
    for name, finding in findings.items():
        rows += [(finding.status, name, finding.detail)] + [("", "", f"Fix: {finding.fix}.")] * bool(finding.fix)
    verdict = f"{problems or 'No'} problem{'' if problems == 1 else 's'} found."
    data = {"ok": not problems, "checks": {name: asdict(finding) for name, finding in findings.items()}}
    show(data, f"{table(rows)}\n\n{verdict}", as_json)
    return int(problems > 0)


def _attempt(check: Callable[[], Finding], fix: str, matters: bool = True) -> Finding:
    try:
        return check()
    except Exception as error:  # a broken installation can raise anything
        cause = str(error) if isinstance(error, HeadraceError) else f"{type(error).__name__}: {error}"
        return Finding("problem" if matters else "note", " ".join(cause.split()), fix)


def _libraries(packages: dict[str, str]) -> Finding:
    names = ["headrace", "numpy", "onnx", *sorted(name for name in packages if re.fullmatch(_GPU_PACKAGES, name))]
    versions = {"python": platform.python_version()} | {name: packages[name] for name in names if name in packages}
    return Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()), facts=versions)


def _native_module() -> Finding:
    if not staging.IS_NATIVE:
        return Finding("note", "missing, so NumPy does the host copies", "install a C compiler and reinstall Headrace")
    return Finding("ok", f"loaded; threads for a large copy: {staging.THREADS}", facts={"threads": staging.THREADS})


def _find_gpus(kind: str, has_amd_bindings: bool) -> tuple[str, Finding]:
    """The vendor whose GPUs were found, or else the one whose were most to be expected."""
    if kind in VENDORS:
        return kind, _attempt(partial(_gpus, kind), _GPU_FIXES[kind])
    # Many laptops have AMD's driver for their display alone.
    expected = {"cuda": NVIDIA_DRIVER.exists(), "hip": AMD_DRIVER.exists() and has_amd_bindings}
    found = {}
    for vendor in VENDORS:
        found[vendor] = _attempt(partial(_gpus, vendor), _GPU_FIXES[vendor], kind == "auto" and expected[vendor])
        if found[vendor].status == "ok":
            return vendor, found[vendor]
    vendor = "hip" if AMD_DRIVER.exists() and not expected["cuda"] else "cuda"
    return vendor, found[vendor]


def _gpus(vendor: str) -> Finding:
    gpus = {}
    for index in range(VENDORS[vendor].count_devices()):
        gpu = Device(f"{vendor}:{index}")
        gpus[gpu.name] = f"{gpu.description}, {format_bytes(gpu.driver.memory()[1])}"
    return Finding("ok", "; ".join([*(f"{name} ({about})" for name, about in gpus.items()), "cpu"]), facts=gpus)


def _amd(name: str) -> dict[str, Finding]:
    runtime = rocm.load()
    facts = {"version": runtime.version, "path": runtime.path, "system": platform.platform()}
    findings = {"hip": Finding("ok", "{version} at {path}, on {system}".format(**facts), facts=facts)}
    for check in driver_checks.CHECKS:
        findings[check.__name__] = _attempt(partial(_driver_check, check, name), _REPORT)
    return findings | {"migraphx": _attempt(_migraphx, "install ROCm's `migraphx` package")}


def _driver_check(check: Callable[[Device], str], name: str) -> Finding:
    return Finding("ok", check(Device(name)))


def _migraphx() -> Finding:
    from headrace.backends.migraphx.library import describe

    return Finding("ok", describe())


def _engine(packages: list[str], fix: str) -> Finding:
    if len(packages) > 1:
        return Finding("problem", f"{' and '.join(packages)} are installed at once, and overwrite each other", fix)
    from headrace.backends.ort import probe, releases

    version = probe.version()
    release = tuple(map(int, version.split(".")[:2]))
    if release < releases.OLDEST:
        return Finding("problem", "{} is older than {}.{}".format(version, *releases.OLDEST), fix)
    detail, facts = " ".join([*packages, version]), {"version": version, "packages": packages}
    if release > _NEWEST_ENGINE_RUN_ON_A_GPU:
        newest = "{}.{}".format(*_NEWEST_ENGINE_RUN_ON_A_GPU)
        detail += f" is newer than {newest}, the newest that Headrace has been run with on a GPU"
        return Finding("note", detail, f"if a model is slower or does not replay, install {newest}", facts)
    return Finding("ok", detail, facts=facts)


def _providers(has_gpu: bool, index: int, fix: str) -> Finding:
    from headrace.backends.lowered.loading import may_use_a_gpu
    from headrace.backends.ort import probe, settings

    names = probe.providers()
    if has_gpu and "CUDAExecutionProvider" not in names:
        if may_use_a_gpu():
            return Finding(
                "note", "only PyTorch's kernels can use the GPU", f"for more models, {fix}", {"available": names}
            )
        return Finding("problem", f"there is a GPU, but only {', '.join(names)}", fix, {"available": names})
    if has_gpu:
        try:
            settings.require_supported_gpu(index)
        except HeadraceError as error:
            return Finding("problem", str(error), fix.replace("`cuda`", "`cuda12`"), {"available": names})
    return Finding("ok", ", ".join(names), facts={"available": names})


def _bandwidth(name: str) -> Finding:
    device, ordinary = Device(name), np.ones(_COPY_BYTES, np.uint8)
    pinned, tensor = device.pinned(_COPY_BYTES, np.uint8), device.upload(ordinary)
    pinned.fill(1)
    ends: dict[str, tuple[Any, Any]] = {"copy within CPU memory": (tensor, ordinary)}
    if not device.driver.is_host:
        ends = {
            "upload": (tensor, ordinary),
            "download": (ordinary, tensor),
            "pinned upload": (tensor, pinned),
            "pinned download": (pinned, tensor),
        }

    def move(way: str, _: None) -> None:
        copy(*ends[way]).synchronize()

    timings = take_turns({way: partial(move, way) for way in ends}, [None], 0.1 * len(ends), lambda _: None)
    rates = {way: _COPY_BYTES / timing.median_us / 1e3 for way, timing in timings.items()}
    figures = ", ".join(f"{way} {rate:.1f} GB/s" for way, rate in rates.items())
    return Finding("ok", f"on {device.name}: {figures}", facts={"device": device.name, "gb_per_second": rates})


def _self_test(name: str) -> Finding:
    from headrace.backends.ort import probe

    model, random = probe.small_model(), np.random.default_rng(0)
    feeds: list[dict[str, Array]] = [{"x": random.random((rows, 8, 16, 16), np.float32)} for rows in (4, 3)]
    start = partial(Session, model, cache_dir=False)
    with start(name, graphs=True, cold="device", buckets={"n": [4]}) as session, start("cpu") as cpu:
        session.warmup(*feeds)
        agrees = all(agree(session.run(feed)["y"], cpu.run(feed)["y"], _TF32_SLACK) for feed in feeds)
        if not agrees:
            raise HeadraceError(f"a small model gave other results on {session.device.name} than ONNX Runtime's own")
        if session.stats()["replays"] < len(feeds):
            unreplayed = f"a small model was not replayed. {session.explain()}"
            if session.device.driver.kind != "hip":  # some versions of MIGraphX cannot be captured
                raise HeadraceError(unreplayed)
            return Finding("note", " ".join(f"with the right results, {unreplayed}".split()), _REPORT)
    detail = f"on {session.device.name}: a small model was padded, captured and replayed, with the right results"
    return Finding("ok", detail, facts={"device": session.device.name})


def _many_inputs(name: str) -> Finding:
    """What an engine accepts during a capture changes between its releases, and ranking models meet that first."""
    from headrace.backends.ort import probe

    what, random = f"a model with {probe.MANY_INPUTS} inputs", np.random.default_rng(0)
    with Session(probe.many_input_model(), name, graphs=True, cold="device", cache_dir=False) as session:
        first, second = (
            {spec.name: random.random((2, 1 + index % 2), np.float32) for index, spec in enumerate(session.inputs)}
            for _ in range(2)
        )
        session.warmup(first)
        replays = session.stats()["replays"]
        if not np.array_equal(session.run(second)["y"], np.concatenate(list(second.values()), axis=1)):
            raise HeadraceError(f"{what} gave a wrong result on {session.device.name}")
        if session.stats()["replays"] == replays:
            raise HeadraceError(f"{what} was not replayed. {session.explain()}")
    return Finding("ok", f"on {session.device.name}: {what} was replayed, with the right result")
