"""For comparing a drop-in session with a plain one."""

import pytest


def failure(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    assert caught.value.__context__ is None
    return caught.type, str(caught.value)


def has_own_session(session):
    return session._standby is None or session._standby.session is not None
