"""The benchmarks and the example run, and compare like with like. Nothing here asserts a time."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from benchmarks import race, workloads
from benchmarks.__main__ import main
from benchmarks.agreement import FLOAT32, TF32, WrongResultError, compare, compare_detections, compare_speech, verify
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result
from benchmarks.suites import latency


@pytest.fixture
def run_ranker(monkeypatch, tmp_path):
    """Runs the command behind `make run`, briefly, and gives its exit code and JSON."""
    monkeypatch.setattr(latency, "SECONDS", 0.05)

    def run(suite="latency"):
        path = tmp_path / "results.json"
        code = main([suite, "--only", "ranker", "--device", "cpu", "--json", str(path)])
        return code, json.loads(path.read_text())

    return run


@pytest.mark.parametrize(("name", "size"), [("ranker", (5,)), ("resnet", (2,)), ("upscale", (2, 24, 40))])
def test_torch_twin_matches_its_onnx_model(name, size):
    torch = pytest.importorskip("torch")
    from benchmarks.twins import twin

    workload = getattr(workloads, name)()
    feed = workload.feed(*size)
    output = twin(workload, "cpu")(*map(torch.from_numpy, feed.values()))
    compare(name, [output.numpy()], ort_run(workload.model, "cpu")(feed), FLOAT32)


@pytest.mark.parametrize("suite", ["latency", "torch"])
def test_ranker_on_the_cpu_gives_a_table_and_json(run_ranker, capsys, suite):
    if suite == "torch":
        pytest.importorskip("torch")
    code, document = run_ranker(suite)
    table = capsys.readouterr().out
    assert code == 0
    assert "On CPU" in table and "\x1b" not in table
    assert "onnxruntime" in document["machine"]["versions"]
    assert [row["name"] for row in document["rows"]] == ["ranker, B 8", "ranker, B 64", "ranker, B 512"]
    for row in document["rows"]:
        assert row["name"] in table
        assert ("structure cannot be read" in row["details"]["explain"]) == (suite == "torch")
        assert [figure["name"] for figure in row["figures"]] == ["Headrace", "ORT run", "over best peer (ORT run)"]
        assert all(figure["name"] in table and figure["target"] is None for figure in row["figures"])


def test_a_wrong_result_fails_its_row_and_the_rest_go_on(run_ranker, monkeypatch, capsys):
    run = hr.Session.run

    def wrong_at_batch_8(session, feed):
        return {name: array + (len(array) == 8) for name, array in run(session, feed).items()}

    monkeypatch.setattr(hr.Session, "run", wrong_at_batch_8)
    code, document = run_ranker()
    assert code == 1
    assert [bool(row["errors"]) for row in document["rows"]] == [True, False, False]
    assert [bool(row["figures"]) for row in document["rows"]] == [False, True, True]
    assert "WrongResultError" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [np.array([1, 1.1]), np.array([1, np.nan]), np.ones(1), np.ones(2, np.float32)])
def test_a_wrong_value_shape_or_type_is_refused(wrong):
    with pytest.raises(WrongResultError):
        compare("peer", [wrong], [np.ones(2)], TF32)


def test_a_result_that_the_next_call_overwrites_is_refused():
    buffer, feeds = np.zeros(2), [{"x": np.ones(2)}, {"x": np.full(2, 2.0)}]
    with pytest.raises(WrongResultError):
        verify("peer", lambda feed: [np.positive(feed["x"], out=buffer)], lambda feed: feed, feeds, TF32)


@pytest.mark.parametrize("wrong", [False, True])
def test_real_traffic_on_the_cpu(monkeypatch, tmp_path, wrong):
    run, path = hr.Session.run, tmp_path / "results.json"
    monkeypatch.setattr(hr.Session, "run", lambda *given: {name: array + wrong for name, array in run(*given).items()})
    assert main(["traffic", "--only", "silero", "--seconds", "0.1", "--device", "cpu", "--json", str(path)]) == wrong
    document = json.loads(path.read_text())
    (row,) = document["rows"]
    assert document["machine"]["traffic_seconds"] == 0.1
    if wrong:
        assert "WrongResultError" in row["errors"][0] and not row["figures"]
    else:
        figures = {figure["name"]: figure["value"] for figure in row["figures"]}
        assert {"ORT on the CPU", "over the best peer", "replays in the last third", "builds"} <= set(figures)
        assert figures["results compared in full"] >= 1


def test_peers_get_the_last_requests_and_one_that_has_lost_stops(monkeypatch):
    clock, sent = [0], {"ours": [], "slow": [], "quick": []}
    monkeypatch.setattr(race, "perf_counter", lambda: clock[0])

    def episode(rng):
        state = 0
        for _ in range(7):
            state = yield state + rng.random()

    def contender(name, seconds):
        def run(request):
            clock[0] += seconds
            sent[name].append(request)
            return request

        return run

    thirds = []
    log = race.drive(contender("ours", 1), episode, 300, 100, lambda: thirds.append(clock[0]))
    openers = {"slow": lambda: contender("slow", 9), "quick": lambda: contender("quick", 2)}
    peers = race.race(openers, episode, log, 300, lambda: 0)
    assert (thirds, len(log.seconds)) == ([200], 300)
    assert [(name, peer.seconds) for name, peer in peers.items()] == [("quick", [2] * 100), ("slow", [9])]
    assert sent["quick"][-100:] == sent["ours"][-100:]
    result = Result("suite", "row")
    race.report_peers(result, log, peers, target=3)
    assert (result.figures[-1].value, result.figures[-1].met) == (2, False)
    assert result.notes == ["slow was stopped after 1 of the 100 requests"]


def test_boxes_and_speech_may_differ_only_as_rounding_explains():
    boxes, speech = np.random.default_rng(0).random((20, 5)), np.ones(40 * 2048)
    compare_detections("peer", [boxes[:0:-1]], [boxes], TF32)
    for wrong in (boxes[:10], boxes + 0.1, boxes[:0], np.tile(boxes, (2, 1)), boxes * np.nan):
        with pytest.raises(WrongResultError):
            compare_detections("peer", [wrong], [boxes], TF32)
    assert compare_speech("peer", [speech], [speech], TF32)
    assert not compare_speech("peer", [speech[256:]], [speech], TF32)
    cut_short = speech * (np.arange(speech.size) < 39 * 2048)
    click = speech + 0.5 * (np.arange(speech.size) == 7)
    assert compare_speech("peer", [click], [speech], TF32)
    with pytest.raises(WrongResultError):
        compare_speech("peer", [click], [speech], FLOAT32)
    for wrong in (speech[1280:], -speech, 0.7 * speech, speech * np.nan, speech.astype("f4"), cut_short):
        with pytest.raises(WrongResultError):
            compare_speech("peer", [wrong], [speech], TF32)


def test_a_cold_request_is_counted(tmp_path):
    path = tmp_path / "results.json"
    assert main(["cost", "--only", "one cold request", "--device", "cpu", "--json", str(path)]) == 0
    (row,) = json.loads(path.read_text())["rows"]
    calls, files = (figure["value"] for figure in row["figures"])
    assert calls >= files == len(row["details"]["calls"]) > 0


def test_the_chart_shows_every_row_of_real_traffic_and_a_loss_too():
    def row(suite, name, gain):
        return {"suite": suite, "name": name, "figures": [{"name": "over the best peer", "value": gain}]}

    pytest.importorskip("matplotlib")
    from benchmarks.chart import draw

    rows = [row("traffic", "ocr", 8), row("fused", "ocr", 12), row("state", "decoder", 0.9), row("dropin", "other", 2)]
    (axes,) = draw({"machine": {"description": "a GPU"}, "rows": rows}).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["decoder", "ocr"]
    assert [text.get_text() for text in axes.texts] == ["12.0x", "0.9x", "8.0x"]
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [12, 0.9, 8]


def test_verdicts():
    result = Result("suite", "row")
    for bound in ({"least": 2}, {"least": 4}, {"most": 2}, {"most": 4}, {}):
        result.add("ratio", 3, **bound)
    assert [figure.met for figure in result.figures] == [True, False, False, True, None]


@pytest.mark.parametrize("arguments", [["speed"], ["latency", "--only", "ranker", "--only", "ocr"]])
def test_an_unknown_selection_lists_the_choices(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert ("resnet, B 1" if "--only" in arguments else "throughput") in capsys.readouterr().err


def test_the_example_pairs_sentences_by_meaning(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "embed_sentences.py"))
    printed = capsys.readouterr().out
    assert "A cat is asleep on the sofa. -> A kitten naps on the couch." in printed
    assert "How do I reset my password? -> I cannot log in to my account." in printed
