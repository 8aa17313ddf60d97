"""A retired lane's engine instance serves the next bucket."""

import numpy as np
import pytest

import headrace as hr
from headrace.engines.protocol import Reusable
from headrace.session import roster
from tests.models import DEPTHWISE, add_one, assert_same, counted, floats, open_session, plain
from tests.watched import open_device


def promote(session, feed):
    """Until it is busy enough to displace another bucket."""
    for _ in range(500):
        if counted(session, lambda: session.run(feed))["replays"]:
            return
        session.warmup()
    pytest.fail(f"it was never built: {session.explain()}")


@pytest.mark.parametrize("staging", ["copied", "mapped"])
def test_buckets_that_take_turns_reuse_instances_and_stay_right(device, monkeypatch, staging):
    monkeypatch.setattr(roster, "MOST_BUCKETS", 2)
    expected, made = plain(DEPTHWISE, device), []
    with hr.check(), open_session(DEPTHWISE, device, buckets=None, staging=staging) as session:
        create = session._router.engine.instance
        monkeypatch.setattr(session._router.engine, "instance", lambda stream: made.append(1) or create(stream))
        earlier = []
        for rows in (3, 16, 1, 40, 2):
            promote(session, {"x": floats(rows, 4, 8, 8)})
            for size in (*earlier[-1:], rows):
                feed = {"x": floats(size, 4, 8, 8, seed=rows)}
                assert_same(session.run(feed), expected(feed))
            earlier.append(rows)
        assert (session.stats()["builds"], session.stats()["buckets"], len(made)) == (5, 2, 3)


@pytest.mark.parametrize("rows", [1, 200_000])
def test_a_spare_counts_against_the_limit_and_goes_when_it_does_not_fit(monkeypatch, rows):
    monkeypatch.setattr(roster, "MOST_BUCKETS", 1)
    device = open_device("late")
    session = open_session(add_one(), device, buckets=None, memory_limit="24MiB")
    promote(session, {"x": floats(2, 4)})
    (bucket,) = session._router.promoter.built
    bucket.lanes[0].instance_bytes = 8 << 20  # the CPU driver does not see what an engine allocates
    promote(session, feed := {"x": floats(rows, 4)})
    assert np.array_equal(session.run(feed)["y"], feed["x"] + 1)
    assert session._router.budget.spare_bytes == ((8 << 20) if rows == 1 else 0)
    assert session._router.budget.spare_bytes < session.stats()["device_bytes"] <= 24 << 20
    session.close()
    assert session.stats()["device_bytes"] == 0 and not device.driver.blocks


@pytest.mark.parametrize("fixed", [False, True])
def test_on_the_cpu_an_instance_that_can_be_reused_keeps_no_working_memory(fixed):
    with open_session(add_one(), open_device("late"), options={"fixed_dimensions": fixed}) as session:
        session.warmup({"x": floats(2, 4)})
        (bucket,) = session._router.promoter.built
        instance = bucket.lanes[0].instance
        options = (instance._instance if fixed else instance).session.get_session_options()
        assert (isinstance(instance, Reusable), options.enable_cpu_mem_arena) == (not fixed, fixed)
