import pytest

import headrace as hr


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    hr.uninstall()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The keywords of `install` that put requests on the staged routes, on the CPU driver or on the GPU."""
    return {"device": "cpu", "graphs": True} if request.param == "cpu" else {"device": "cuda:0"}
