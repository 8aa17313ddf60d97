"""What the tuner does with MIGraphX."""

from contextlib import closing

from headrace.tune.bench import Bench, Job
from tests.engines.migraphx.cases import DENSE, rows
from tests.models import assert_same, plain


def test_a_mapped_session_is_right_whether_or_not_the_driver_takes_its_graph(start, caplog):
    session = start(DENSE, staging="mapped")
    session.warmup(rows(4))
    assert_same(session.run(rows(4, 1)), plain(DENSE)(rows(4, 1)))
    assert (session.stats()["replays"], session.stats()["uploads"]) == (1, "are copied" in caplog.text)


def test_a_candidate_is_guarded_and_timed(fake, device):
    given = {"graphs": True, "options": {"target": "ref"} if device.driver.is_host else {}}
    with closing(Bench(Job(DENSE, device, [rows(4)], "latency", given))) as bench:
        outcome = bench.attempt(given | {"staging": "mapped"}, None, 0)
    assert (bench.facts.engine, outcome.fault) == ("MigraphxEngine", None)
