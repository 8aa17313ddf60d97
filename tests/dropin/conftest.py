import onnxruntime as ort
import pytest

import headrace as hr
from tests.models import EXACT


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    hr.uninstall()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The keywords of `install` that put requests on the staged routes, on the CPU driver or on the GPU."""
    return {"device": "cpu", "graphs": True} if request.param == "cpu" else {"device": "cuda:0"}


@pytest.fixture
def pair(target):
    """Makes ours and the plain one from the same arguments."""
    providers = ["CPUExecutionProvider"] if target["device"] == "cpu" else [("CUDAExecutionProvider", EXACT)]

    def make(source, options=None, **keywords):
        ours = hr.InferenceSession(source, options, providers, headrace=target | {"cold": "device"}, **keywords)
        return ours, ort.InferenceSession(source, options, providers, **keywords)

    return make
