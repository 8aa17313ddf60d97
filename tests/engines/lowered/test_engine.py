"""Sessions with `engine="torch"` on ONNX models."""

import subprocess
import sys
import threading

import numpy as np
import onnxruntime as ort
import pytest
import torch

import headrace as hr
from benchmarks.workloads import encoder, minilm, ocr, silero
from headrace.backends.lowered import choice, products
from headrace.backends.lowered.backend import LoweredBackend
from headrace.backends.lowered.graph import Lowered
from headrace.runtime.request import Want
from tests.models import GEMM, assert_same, counted, floats, model, open_session, plain, x

LOOKUP = model("(int64[n] i) => (float[n, 64] y) { y = Gather(w, i) }", w=floats(64, 64))
WIDE = model("(float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=floats(512, 512))


def on_torch(source, device, **keywords):
    return open_session(source, device, engine="torch", **keywords)


def speech(streams, seed):
    return {"input": floats(streams, 576, seed=seed), "state": floats(2, streams, 128), "sr": np.array(16_000)}


@pytest.mark.parametrize(
    ("load", "feeds"),
    [
        (minilm, lambda: [encoder().feed(2, length, seed=length) for length in (9, 12, 10, 11)]),
        (lambda: ocr().model, lambda: [ocr().feed(1, width, seed=width) for width in (50, 64, 57, 61)]),
        (silero, lambda: [speech(streams, streams) for streams in (5, 6, 5, 6)]),
    ],
    ids=["encoder", "ocr", "silero"],
)
def test_real_models_give_the_engines_answer_cold_and_replayed(device, load, feeds):
    path, feeds = load(), feeds()
    expected = plain(path)
    with on_torch(path, device) as session:
        for feed in feeds[:2]:
            assert_same(session.run(feed), expected(feed), 1e-3)
        session.warmup(feeds[1])
        counts = counted(session, lambda: [assert_same(session.run(f), expected(f), 1e-3) for f in feeds])
        assert counts["replays"] == len(feeds)
        assert "using PyTorch's kernels" in session.explain() and "ONNX Runtime" not in session.explain()


def test_a_missing_operator_keeps_the_model_on_onnx_runtime_and_is_named(device):
    source = model("(float[2, 2] x) => (float y) { y = Det(x) }")
    with on_torch(source, device) as session:
        assert_same(session.run(x(2, 2)), plain(source)(x(2, 2)))
        assert "stays on ONNX Runtime" in session.explain() and "Det" in session.explain()


def test_an_index_out_of_range_ends_as_in_the_engine_and_the_next_request_works(device):
    good, bad, engine = {"i": np.array([1, -64, 63])}, {"i": np.array([1, 64, -(2**40)])}, plain(LOOKUP, device)
    with on_torch(LOOKUP, device) as session:
        for _ in ("cold", "replayed"):
            if device.driver.is_host:
                with pytest.raises(hr.EngineError):
                    session.run(bad)
            else:
                assert_same(session.run(bad), engine(bad))
            assert_same(session.run(good), engine(good))
            session.warmup(good)
        assert session.stats()["replays"]


def test_a_wrong_lowering_never_answers(device, monkeypatch):
    run = Lowered.__call__
    monkeypatch.setattr(Lowered, "__call__", lambda *given: [result + 1 for result in run(*given)])
    with on_torch(GEMM, device) as session:
        for seed in range(4):
            assert_same(session.run(x(2, 4, seed=seed)), plain(GEMM)(x(2, 4, seed=seed)))
            session.warmup(x(2, 4))
        assert not session.stats()["replays"]
        assert "gave another result for 'y'" in session.explain()


def test_a_request_that_the_lowering_fails_on_is_answered_by_the_engine(device, monkeypatch):
    with on_torch(GEMM, device, graphs=False) as session:
        session.run(x(2, 4))
        monkeypatch.setattr(Lowered, "__call__", lambda *_: 1 / 0)
        assert_same(session.run(x(3, 4)), plain(GEMM)(x(3, 4)))
        assert "ZeroDivisionError" in session.explain()


def test_the_weights_are_on_the_device_once(device):
    with on_torch(WIDE, device) as session:
        for rows in (1, 8):
            session.warmup(x(rows, 512))
        assert session.stats()["buckets"] == 2
        assert session.router.backend.lowered().weights.nbytes == 0


def settings():
    backends, states = torch.backends, [torch.get_rng_state()]
    states += torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    flags = backends.cuda.matmul.fp32_precision, backends.cudnn.enabled, backends.cudnn.benchmark
    return flags, torch.is_grad_enabled(), torch.get_num_threads(), [state.tolist() for state in states]


def test_pytorchs_settings_and_generators_are_left_alone(device):
    before = settings()
    with on_torch(WIDE, device, options={}) as session:
        session.warmup(x(64, 512))
        session.run(x(64, 512))
        assert settings() == before


@pytest.mark.gpu
@pytest.mark.parametrize("programs_own", ["ieee", "tf32"])
def test_tf32_follows_onnx_runtimes_option_and_not_pytorchs_setting(monkeypatch, programs_own):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", programs_own)
    exact, errors = plain(WIDE)(x(256, 512))["y"], {}
    for use_tf32 in (0, 1):
        with hr.Session(WIDE, "cuda", engine="torch", options={"use_tf32": use_tf32}) as session:
            session.warmup(x(256, 512))
            errors[use_tf32] = np.abs(session.run(x(256, 512))["y"] - exact).max() / np.abs(exact).max()
    assert errors[0] < 1e-5 < errors[1] < 1e-2


@pytest.mark.gpu
def test_another_thread_draws_random_numbers_during_captures():
    stop, failures = threading.Event(), []

    def draw():
        try:
            while not stop.is_set():
                torch.randn(8, device="cuda")
        except RuntimeError as error:
            failures.append(error)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        with hr.Session(WIDE, "cuda", engine="torch", buckets=None) as session:
            session.warmup(*(x(rows, 512) for rows in range(1, 9)))
            assert session.stats()["buckets"] == 8
    finally:
        stop.set()
        thread.join()
    assert not failures


@pytest.mark.gpu
def test_a_gpu_works_with_the_cpu_only_onnxruntime(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    feeds, expected = [encoder().feed(2, length) for length in (9, 12, 10)], plain(minilm())
    with hr.Session(minilm(), "cuda") as session:
        assert_same(session.run(feeds[0]), expected(feeds[0]), 1e-2)
        session.warmup(feeds[1])
        assert counted(session, lambda: assert_same(session.run(feeds[2]), expected(feeds[2]), 1e-2))["replays"] == 1
    with pytest.raises(hr.DeviceError, match=r"Det.*`cuda` extra"):
        hr.Session(model("(float[2, 2] x) => (float y) { y = Det(x) }"), "cuda")


def test_with_only_the_cpus_answer_a_bucket_that_tf32_spoils_is_built_without_it(device, monkeypatch):
    def opened(*given, **keywords):
        return LoweredBackend(*given, **keywords | {"has_provider": False})

    multiply = products.matmul
    monkeypatch.setattr(choice, "LoweredBackend", opened)
    monkeypatch.setattr(products, "matmul", lambda *given: multiply(*given) + products.uses_tf32.get())
    with hr.Session(GEMM, device, engine="torch") as session:
        session.warmup(x(2, 4))
        assert counted(session, lambda: assert_same(session.run(x(2, 4)), plain(GEMM)(x(2, 4))))["replays"] == 1
        assert "using PyTorch's kernels without TF32" in session.explain()


def test_without_pytorch_the_engine_names_the_extra():
    script = (
        "import sys, headrace; sys.modules['torch'] = None; headrace.Session(sys.stdin.buffer.read(), engine='torch')"
    )
    ended = subprocess.run([sys.executable, "-c", script], input=GEMM, capture_output=True)
    assert b"DeviceError" in ended.stderr and b"`torch` extra" in ended.stderr


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"options": {"compile": 1}}, "True or False"),
        ({"options": {"compile": True}, "engine": "onnxruntime"}, "needs PyTorch's kernels"),
    ],
)
def test_options_that_cannot_hold_are_refused(keywords, words):
    with pytest.raises(hr.InputError, match=words):
        hr.Session(GEMM, "cpu", **keywords)


@pytest.mark.parametrize("has_provider", [True, False])
def test_a_model_that_lacks_only_its_noise_is_lowered_in_pieces(device, monkeypatch, has_provider):
    def noisy(seed=""):
        layers = " ".join(f"h{n + 1} = Tanh(h{n})" for n in range(40))
        body = f"h0 = MatMul(x, w) {layers} e = RandomUniformLike{seed}(h40) y = Add(h40, e)"
        return model(f"(float[n, 64] x) => (float[n, 64] y, float[n, 64] h40) {{ {body} }}", w=floats(64, 64))

    def opened(*given, **keywords):
        return LoweredBackend(*given, **keywords | {"has_provider": has_provider})

    monkeypatch.setattr(choice, "LoweredBackend", opened)
    with hr.Session(noisy(), device, engine="torch") as session:
        session.warmup(feed := x(8, 64))
        first, second = (session.run(feed) for _ in range(2))
        whole = session.router._start_whole(feed, Want(names := tuple(first), names, ()), None, True).finish()
        assert session.stats()["replays"] == 2 and "using PyTorch's kernels" in session.explain()
    for results in (first, whole):
        assert np.allclose(results["h40"], plain(noisy())(feed)["h40"], atol=1e-2)
        assert 0.4 < (results["y"] - results["h40"]).mean() < 0.6
    assert (first["y"] != second["y"]).any()
    if not has_provider:
        with pytest.raises(hr.DeviceError, match="RandomUniformLike"):
            hr.Session(noisy("<seed = 1.0>"), device, engine="torch")


@pytest.mark.gpu
def test_a_graph_outlives_the_clearing_of_cublas_workspaces():
    """`torch.compile(mode="reduce-overhead")` clears them. The second session gets the first one's streams."""
    weight = (floats(8192, 16) / 64).astype(np.float16)
    source = model("(float16[4, 8192] x) => (float16[4, 16] y) { y = MatMul(x, w) }", w=weight)
    feed = {"x": floats(4, 8192).astype(np.float16)}
    for clears in (False, True):
        with hr.Session(source, "cuda", engine="torch") as session:
            session.warmup(feed)
            before = session.run(feed)
            if clears:
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            assert_same(session.run(feed), before)
