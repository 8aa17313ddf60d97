"""What the tuner and `headrace bench` do with MIGraphX."""

import json
from contextlib import closing

from headrace.cli import main
from headrace.tune.bench import Bench, Job
from headrace.tune.space import changes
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
    assert outcome.fault is None
    names = [change.name for change in changes(bench.facts, "latency", ("bf16", "fp16"), [], {})]
    assert names[:2] == ["fp16=True", "bf16=True"]
    assert names[-1] == ("graphs=True" if device.driver.is_host else "exhaustive_tune=True")


def test_bench_names_the_engine_that_it_timed(fake, tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(DENSE)
    command = ["bench", str(path), "--device", "cpu", "--option", "target=ref", "--seconds", "0.01"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "\nMIGraphX " in text and "ONNX Runtime" not in text
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["engine"] == "migraphx" and report["plain"] == report["onnxruntime"]
