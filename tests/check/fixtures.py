import pytest

from headrace.check import for_the_process


@pytest.fixture(autouse=True)
def no_swallowed_race():
    """Under HEADRACE_CHECK=1, a race fails its test even if a handler or another thread got the error."""
    yield
    if for_the_process is not None and for_the_process.races:
        first = for_the_process.races[0]
        for_the_process.races.clear()
        raise first
