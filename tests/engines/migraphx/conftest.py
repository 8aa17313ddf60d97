import gc
import shutil

import pytest

import headrace as hr
from tests.engines.migraphx.library import LATEST, Fake
from tests.watched import open_device


@pytest.fixture
def install(monkeypatch):
    """Makes a version of the test library the one that Headrace finds."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")

    def install(version=LATEST):
        fake = Fake(version)
        monkeypatch.setenv("MIGRAPHX_PATH", str(fake.prefix))
        return fake

    return install


@pytest.fixture
def fake(install):
    return install()


@pytest.fixture(params=["late", pytest.param("hip", marks=[pytest.mark.hip, pytest.mark.standin])])
def device(request):
    return open_device(request.param)


@pytest.fixture
def start(fake, device):
    """Opens a session with the default engine: on the `ref` target, or on the GPU's if `device` is one."""
    sessions = []

    def start(source, options=None, **keywords):
        target = {"target": "ref"} if device.driver.is_host else {}
        keywords = {"graphs": True, "cold": "device", "options": target | (options or {})} | keywords
        sessions.append(hr.Session(source, device, **keywords))
        return sessions[-1]

    if fake.live_programs:
        gc.collect()
    before = fake.live_programs
    yield start
    for session in sessions:
        session.close()
    assert fake.live_programs == before
