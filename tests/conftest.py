import os
from pathlib import Path

import pytest
from hypothesis import settings

import headrace as hr
from tests.check.fixtures import no_swallowed_race  # noqa: F401
from tests.hip import standin
from tests.libraries import gpu, jax, library  # noqa: F401
from tests.watched import cpu_devices, open_device

os.environ["HEADRACE_CACHE_DIR"] = "off"  # subprocesses inherit it
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


NEEDS_NO_ENGINE = [Path(__file__).with_name(folder) for folder in ("device", "hip")]


def pytest_collection_modifyitems(config, items):
    devices = hr.devices()

    def can_run(item):
        return "hip:0" in devices and (standin.ACTIVE or not item.get_closest_marker("standin"))

    if "cuda:0" not in devices:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
    for item in items:
        if item.nodeid.startswith(standin.WITHOUT_HIP_TESTS) and item.get_closest_marker("hip") and fits_hip(item):
            raise pytest.UsageError(f"{item.nodeid} needs its folder taken out of standin.WITHOUT_HIP_TESTS")
    unfit = {item for item in items if item.get_closest_marker("hip") and not (can_run(item) and fits_hip(item))}
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


def fits_hip(item):
    """Most users of `device` run ONNX Runtime, which has no provider for HIP. Others opt in by a `hip` mark."""
    marks = list(item.iter_markers("hip"))
    return item.path.parent in NEEDS_NO_ENGINE or not all(mark.kwargs.get("by_fixture") for mark in marks)


GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip(by_fixture=True))]


@pytest.fixture(params=["late", "seeded", *GPUS])
def device(request):
    """Each schedule that exposes a missing wait, and each GPU."""
    return open_device(request.param)


@pytest.fixture
def cpu():
    return cpu_devices(order="threads")[0]
