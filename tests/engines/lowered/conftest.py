import pytest

from tests.watched import open_device


@pytest.fixture(params=["late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return open_device(request.param)
