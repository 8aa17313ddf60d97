"""For comparing a drop-in session with a plain one."""

import numpy as np
import pytest

from headrace.buckets.builder import builder
from headrace.dropin import summaries

MOST_PASSES = 10


def counts(key, models=1):
    return [summary["stats"][key] for summary in summaries()[-models:]]


def until_replayed(work, models=1):
    """The results of each pass, up to one in which every request was a replay."""
    yield work()
    for _ in range(MOST_PASSES):
        before = np.subtract(counts("requests", models), counts("replays", models))
        yield work()
        if (before == np.subtract(counts("requests", models), counts("replays", models))).all():
            return
        builder.wait_until(lambda: not any(counts("building", models)))
    pytest.fail(str(summaries()[-models:]))


def replayed_share(work, models=1):
    def totals():
        return np.array([sum(counts(key, models)) for key in ("replays", "requests", "passed_on")])

    before = totals()
    work()
    replays, requests, passed_on = totals() - before
    return replays / (requests + passed_on)


def failure(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    assert caught.value.__context__ is None
    return caught.type, str(caught.value)


def has_own_session(session):
    return session._standby is None or session._standby.session is not None
