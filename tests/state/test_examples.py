"""The two examples and a benchmark give what plain ONNX Runtime does."""

import asyncio
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from benchmarks.__main__ import main
from examples.audio_streams import serve
from examples.generate import generate
from tests.models import floats, plain
from tests.state.sequences import ByHand, decoder, greedy


def test_generating_text():
    source, prompts, expected = decoder("llama"), [], []
    for length in (3, 8):
        engine, feeds = ByHand(source), greedy("llama", length)
        prompts.append((feed := next(feeds))["input_ids"][0].tolist())
        expected.append([(feed := feeds.send(engine(feed)))["input_ids"].item() for _ in range(12)])
    with hr.Session(source, "cpu", merge=True) as session:
        assert np.transpose([*generate(session, prompts, 12)]).tolist() == expected
    assert len({*expected[0]}) > 3


def test_serving_audio_streams():
    if (package := find_spec("silero_vad")) is None:
        pytest.skip("needs the silero-vad package")
    engine = plain(Path(package.origin).with_name("data") / "silero_vad.onnx")
    streams = [floats(512 * chunks, seed=chunks) / 8 for chunks in range(1, 9)]
    for samples, chances in zip(streams, asyncio.run(serve(streams)), strict=True):
        state, padded = np.zeros((2, 1, 128), np.float32), np.pad(samples, (64, 0))
        assert len(chances) == len(samples) // 512
        for index, chance in enumerate(chances):
            results = engine({"input": padded[None, 512 * index :][:, :576], "state": state, "sr": np.array(16_000)})
            state = results["stateN"]
            assert chance == pytest.approx(results["output"].item(), abs=2e-3)


def test_the_benchmark_of_many_streams_checks_its_results(monkeypatch):
    if find_spec("silero_vad") is None:
        pytest.skip("needs the silero-vad package")
    monkeypatch.setattr("benchmarks.suites.state.STREAMS", 4)
    monkeypatch.setattr("benchmarks.suites.state._PEER_SECONDS", 0.01)
    arguments = ["state", "--only", "silero", "--seconds", "0.05", "--device", "cpu"]
    assert main(arguments) == 0
    monkeypatch.setattr(hr.State, "reset", lambda _: None)
    assert main(arguments) == 1
