import pytest

from tests.cli.conftest import headrace  # noqa: F401
from tests.engines.migraphx.conftest import fake, install  # noqa: F401
from tests.models import open_session
from tests.watched import open_device


@pytest.fixture(params=["late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return open_device(request.param)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Of the default cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(device):
    """Opens a session and warms it up with these feeds."""
    sessions = []

    def start(source, *feeds, **keywords):
        sessions.append(open_session(source, device, **keywords))
        sessions[-1].warmup(*feeds)
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()
