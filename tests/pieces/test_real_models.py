"""Third-party models that run in pieces."""

import io
import warnings

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.agreement import compare_detections
from tests.models import assert_same, counted, open_session, plain
from tests.watched import open_device


@pytest.fixture(params=["seeded", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return open_device(request.param)


def phonemes(length, noise=0):
    ids = np.random.default_rng(length).integers(14, 60, (1, length))
    ids[0, 1::2] = 0
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([noise, 1, noise])}


def test_piper_reads_one_value_on_the_host_and_gives_the_engines_waveform(device):
    longest = 12 if device.driver.is_host else 190
    engine = plain(workloads.piper())  # on the CPU, which plans nothing for a new length
    with open_session(workloads.piper(), device, cold="auto") as session:
        session.warmup(phonemes(longest - 1), phonemes(longest))
        for length in (1, 2, 5, longest // 2, longest - 3, longest):
            assert_same(session.run(phonemes(length)), engine(phonemes(length)), 2e-3)
        noisy = phonemes(longest // 3, 0.6)
        grown = counted(session, lambda: session.run(noisy))
        assert (grown["replays"], grown["host_waits"]) == (1, 2)
        assert session.run(noisy)["output"].tobytes() != session.run(noisy)["output"].tobytes()
        assert session.stats()["replays"] >= 7, session.explain()


def test_ssdlite_gives_the_engines_boxes(device):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    torch.manual_seed(0)
    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=11)
    for layer in detector.modules():
        layer.momentum = 1.0  # without the statistics of some input, all its scores are equal
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        detector.head(list(detector.backbone(2 * torch.rand(4, 3, 320, 320) - 1).values()))
        example, names = (torch.rand(1, 3, 320, 320),), ["boxes", "scores", "labels"]
        torch.onnx.export(
            detector.eval(), example, file := io.BytesIO(), input_names=["images"], output_names=names, dynamo=False
        )
    feeds = [{"images": np.random.default_rng(seed).random((1, 3, 320, 320), np.float32)} for seed in range(3)]
    engine = plain(file.getvalue())
    with open_session(file.getvalue(), device) as session:
        session.warmup(feeds[0])
        for feed in feeds:
            rows = [[np.column_stack(list(each(feed).values()))] for each in (session.run, engine)]
            compare_detections("Headrace", *rows, 1e-3)
        assert session.stats()["replays"] == len(feeds), session.explain()
