import pytest
from hypothesis import settings

import headrace as hr
from tests.libraries import gpu, jax, library  # noqa: F401
from tests.watched import open_device

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if "cuda:0" not in hr.devices():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["late", "seeded", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each schedule that exposes a missing wait, and the GPU."""
    return open_device(request.param)
