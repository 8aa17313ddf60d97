"""Whether `close` may wait is told from facts, and not from names."""

import threading

import pytest

from tests.models import add_one, filled, is_right, open_session
from tests.watched import open_device


@pytest.fixture
def session():
    session = open_session(add_one(), open_device("late"))
    session.warmup(filled(0))
    assert session.stats()["device_bytes"]
    return session


def test_a_thread_named_like_ours_closes_at_once(session):
    closers = []
    session.router.ends.append(lambda: closers.append(threading.current_thread()))
    (thread := threading.Thread(target=session.close, name="headrace-worker")).start()
    thread.join()
    assert closers == [thread]


def test_a_module_named_like_ours_closes_at_once(session):
    scope = {"__name__": "headrace.session.mine", "session": session}
    exec("session.close(); held = session.stats()['device_bytes']", scope)
    assert not scope["held"]


@pytest.mark.timeout(60)
def test_a_renamed_thread_of_ours_does_not_wait_for_itself(session):
    def close_from_the_waiter():
        threading.current_thread().name = "renamed"
        session.close()

    pending = session._start(filled(1), session._everything, None, False)
    assert is_right(session._dispatcher.track(pending, None, close_from_the_waiter).result(10), 1)
