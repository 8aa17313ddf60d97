import pytest

import headrace as hr
from tests.models import open_session
from tests.watched import open_device

ROUTES = ["late", "seeded", "arrays", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def opened(route):
    """Opens sessions with graphs, or on the CPU's default route. Nothing hides the GPU's driver, so its kernel runs."""
    device, sessions = hr.Device("cuda") if route == "cuda" else open_device(route.replace("arrays", "threads")), []

    def opened(source, **keywords):
        sessions.append(open_session(source, device, **{"graphs": "auto" if route == "arrays" else True} | keywords))
        return sessions[-1]

    yield opened
    for session in sessions:
        session.close()
