"""Unmodified libraries from PyPI give the same results under `install`, and their requests reach our routes."""

import numpy as np

import headrace as hr
from benchmarks import clients
from benchmarks.agreement import compare_speech
from benchmarks.suites.dropin import draw_page, open_reader
from benchmarks.workloads import minilm
from tests.dropin.compare import counts, replayed_share, until_replayed


def test_rapidocr_reads_the_same(target):
    on_gpu, pages = target["device"] != "cpu", [draw_page(320, 160, 2, 2), draw_page(416, 96, 1, 3)]
    small = {"Det.limit_side_len": 96, "EngineConfig.onnxruntime.intra_op_num_threads": 1}
    expected = list(map(open_reader(on_gpu, **small), pages))
    assert [len(page.txts) for page in expected] == [2, 1]
    hr.install(**{} if on_gpu else target)  # on a GPU, the client's own CUDA options are taken over
    read, passes = open_reader(on_gpu, **small), 0
    for results in until_replayed(lambda: list(map(read, pages)), models=3):
        passes += 1
        for page, wanted in zip(results, expected, strict=True):
            assert page.txts == wanted.txts
            np.testing.assert_allclose(page.boxes, wanted.boxes, atol=2 * on_gpu)
            np.testing.assert_allclose(page.scores, wanted.scores, atol=5e-2 if on_gpu else 1e-4)
    assert counts("requests", 3) == [2 * passes] * 3 and counts("passed_on", 3) == [0] * 3
    assert min(counts("replays", 3)) >= 2


def test_fastembed_embeds_the_same(target, tmp_path):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    files = [minilm(name) for name in ("tokenizer.json", "tokenizer_config.json", "config.json", "onnx/model.onnx")]
    name, on_gpu = f"MiniLM for {tmp_path.name}", target["device"] != "cpu"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf="Xenova/all-MiniLM-L6-v2"), dim=384)
    texts = ["A cat is asleep.", "The river turns the wheel.", "How do I reset my password?", "Hello", "It rains."]

    def open_embedder():
        embedder = TextEmbedding(name, tmp_path, threads=1, cuda=on_gpu, specific_model_path=str(files[0].parent))
        return lambda: np.stack(list(embedder.embed(texts, batch_size=3)))

    expected, passes = open_embedder()(), 0
    hr.install(**target)
    for embeddings in until_replayed(open_embedder()):
        passes += 1
        np.testing.assert_allclose(embeddings, expected, atol=2e-3 if on_gpu else 1e-6, strict=True)
    # Its first call also asks to shrink the arena.
    assert (counts("requests"), counts("passed_on")) == ([2 * passes], [0]) and counts("replays")[0] >= 2


def vowels(seconds=2, rate=16000):
    """Silence, a voice-like sound with a moving pitch and formants, and silence again."""
    time = np.arange(seconds * rate) / rate
    pitch = 130 + 25 * np.sin(2 * np.pi * 1.5 * time)
    phase, glide = 2 * np.pi * np.cumsum(pitch) / rate, np.sin(2 * np.pi * 3 * time)
    formants = (550 + 200 * glide, 1500 - 450 * glide, 2500)
    sound = sum(np.sin(k * phase) / k / (1 + ((k * pitch - f) / 90) ** 2) for k in range(1, 28) for f in formants)
    return np.pad(0.5 * sound / np.abs(sound).max() * (1.2 + glide) / 2.2, rate // 2).astype(np.float32)


def test_silero_vad_hears_the_same(target):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    def listen():
        model = load_silero_vad(onnx=True)  # which hard-codes the CPU provider
        return model, model.audio_forward(audio, 16000).numpy(), get_speech_timestamps(audio, model)

    audio = torch.from_numpy(vowels())
    _, expected, speech = listen()
    hr.install(**target)
    model, chances, heard = listen()
    on_gpu = target["device"] != "cpu"
    tolerance = 5e-2 if on_gpu else 1e-6  # the recurrence magnifies TF32's rounding
    np.testing.assert_allclose(chances, expected, atol=tolerance, strict=True)
    assert speech and heard == speech
    assert ("CUDAExecutionProvider" in model.session.get_providers()) == on_gpu
    assert (counts("requests"), counts("passed_on"), counts("plain_runs")) == ([2 * expected.size], [0], [0])
    assert counts("replays")[0] + counts("cold_runs")[0] == 2 * expected.size
    for chances in until_replayed(lambda: model.audio_forward(audio, 16000).numpy()):
        np.testing.assert_allclose(chances, expected, atol=tolerance, strict=True)
    assert replayed_share(lambda: model.audio_forward(audio, 16000)) > 0.9


def test_piper_speaks_the_same(target):
    on_gpu, text = target["device"] != "cpu", "Hello."
    expected = clients.piper(clients.piper_voice())((text, True))
    hr.install(**target)
    speak = clients.piper(clients.piper_voice())
    for audio in until_replayed(lambda: speak((text, True))):
        compare_speech("Headrace", [audio], [expected], 0.1 if on_gpu else 5e-3)
    assert replayed_share(lambda: speak((text, True))) > 0.9
    assert len({speak((text, False)).tobytes() for _ in range(2)}) == 2 and counts("passed_on") == [0]
