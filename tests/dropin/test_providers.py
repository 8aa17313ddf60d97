"""What becomes of a client's providers. Those that need other hardware are tested by name, or with stand-ins."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.backends.ort import settings
from headrace.backends.ort.inherited import Inherited
from headrace.backends.ort.settings import CPU, CUDA, MIGRAPHX, TENSORRT
from headrace.dropin import choice
from headrace.dropin.twin import open_twin
from tests.models import DEPTHWISE, EXACT, GEMM, assert_same, floats, plain
from tests.watched import open_device

NO_WISHES = choice.Wishes(None, {})
SECOND_GPU = SimpleNamespace(driver=SimpleNamespace(kind="cuda", is_host=False, index=1))
CACHED = {"trt_engine_cache_enable": "True"}


@pytest.mark.parametrize(
    ("providers", "reason"),
    [
        ([(CUDA, {"enable_cuda_graph": False, "user_compute_stream": 0, "use_tf32": 0}), CPU], None),
        ([TENSORRT, CUDA, CPU], None),
        ([(CUDA, {"enable_cuda_graph": True}), CPU], "own graphs"),
        ([(TENSORRT, {"trt_cuda_graph_enable": 1}), CUDA, CPU], "own graphs"),
        ([(CUDA, {"user_compute_stream": "94001"}), CPU], "own stream"),
        ([(CUDA, {"gpu_external_alloc": "94001"}), CPU], "own allocator"),
        ([MIGRAPHX, "ROCMExecutionProvider", CPU], None),
        ([(MIGRAPHX, {"migraphx_int8_enable": 1}), CPU], "quantise"),
        (["OpenVINOExecutionProvider", CPU], "cannot put OpenVINO"),
        ([CPU, CUDA], "runs on the CPU"),
    ],
)
def test_which_providers_are_driven(providers, reason):
    named = choice.named_providers(providers, None)
    obstacle = choice.obstacle(list(named), named, ort.SessionOptions(), NO_WISHES)
    assert obstacle is None if reason is None else reason in obstacle


def test_a_gpu_override_keeps_the_clients_cuda_options():
    named = choice.named_providers([CPU, CUDA], [{}, {"device_id": 0, "use_tf32": 0}])
    assert list(choice.replacement(named, None, SECOND_GPU).items()) == [
        (CUDA, {"use_tf32": "0", "device_id": "1"}),
        (CPU, {}),
    ]


def test_tensorrt_gets_staging_on_one_instance_without_padding_or_graphs():
    wishes = choice.Wishes(open_device("late"), {"graphs": True, "lanes": 4})  # the CPU provider stands in
    inherited = Inherited(ort.SessionOptions)
    with open_twin(DEPTHWISE, {TENSORRT: CACHED, CUDA: {}, CPU: {}}, inherited, wishes) as session:
        session.warmup({"x": floats(6, 4, 8, 8)})
        for batch in (5, 6, 5, 6, 5):
            feed = {"x": floats(batch, 4, 8, 8, seed=batch)}
            assert_same(session.run(feed), plain(DEPTHWISE)(feed))
        stats = session.stats()
        assert [stats[key] for key in ("eager_runs", "uploads", "builds", "padded", "lanes")] == [5, 5, 0, 0, 1]
        assert "TensorRT" in session.explain()


def test_tensorrt_is_driven_only_if_it_need_not_compile_again():
    inherited, proto = Inherited(ort.SessionOptions, tensorrt={}), onnx.load_from_string(GEMM)
    with pytest.raises(hr.InputError, match="twice"):
        inherited.check(proto)
    proto.graph.node[0].op_type = "EPContext"
    inherited.check(proto)


def test_both_providers_are_given_our_stream(monkeypatch):
    def stand_in(model, options, providers, **_):
        return SimpleNamespace(providers=providers, get_providers=lambda: [name for name, _ in providers])

    monkeypatch.setattr(ort.capi.onnxruntime_inference_collection, "InferenceSession", stand_in)
    monkeypatch.setattr(settings, "load_cuda", lambda: None)
    made = settings.Settings({"use_tf32": "0", "inherited": Inherited(ort.SessionOptions, tensorrt=CACHED)})
    place = {"user_compute_stream": "7", "device_id": "1"}
    session = made.create(GEMM, None, SimpleNamespace(handle=7, device=SECOND_GPU))
    assert session.providers == [(TENSORRT, CACHED | place), (CUDA, {"use_tf32": "0"} | place)]


@pytest.mark.parametrize(("built_with", "cause"), [([CPU], "has no CUDA provider"), ([CUDA, CPU], "cuBLAS.*cuDNN 9")])
def test_a_cuda_provider_that_is_missing_or_does_not_load_is_an_error_and_no_cpu_run(monkeypatch, built_with, cause):
    fell_back = SimpleNamespace(get_providers=lambda: [CPU])
    monkeypatch.setattr(ort.capi.onnxruntime_inference_collection, "InferenceSession", lambda *_, **__: fell_back)
    monkeypatch.setattr(ort, "get_available_providers", lambda: built_with)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(settings, "load_cuda", settings.load_cuda.__wrapped__)  # without its cache
    with pytest.raises(hr.DeviceError, match=cause):
        settings.Settings({}).create(GEMM, None, SimpleNamespace(handle=7, device=SECOND_GPU))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "providers", [None, [CUDA], [(CUDA, {"device_id": 0, "do_copy_in_default_stream": True}), CPU]]
)
def test_the_gpu_replays_and_set_providers_leaves_it(providers):
    session, feed = hr.InferenceSession(GEMM, providers=providers), {"x": floats(2, 4)}
    session.warmup(feed)
    np.testing.assert_allclose(session.run(None, feed)[0], plain(GEMM)(feed)["y"], atol=2e-2)
    assert session.get_providers() == [CUDA, CPU] and session.stats()["replays"] == 1
    session.set_providers([CPU])
    assert_same({"y": session.run(None, feed)[0]}, plain(GEMM)(feed))
    assert session.get_providers() == [CPU] and "runs on the CPU" in session.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("own", ["enable_cuda_graph", "user_compute_stream"])
def test_a_clients_own_graph_or_stream_leaves_our_graphs_intact(own):
    feed, stream = {"x": floats(2, 4, 8, 8)}, hr.Device("cuda:0").stream()
    ours = hr.InferenceSession(DEPTHWISE, providers=[(CUDA, EXACT)])
    ours.warmup(feed)
    value = 1 if own == "enable_cuda_graph" else stream.handle
    theirs, expected = hr.InferenceSession(DEPTHWISE, providers=[(CUDA, EXACT | {own: value})]), plain(DEPTHWISE)(feed)
    binding = theirs.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(feed["x"], "cuda"))
    binding.bind_ortvalue_output("y", y := ort.OrtValue.ortvalue_from_numpy(np.zeros_like(expected["y"]), "cuda"))
    for _ in range(3):
        theirs.run_with_iobinding(binding)
        assert_same({"y": y.numpy()}, expected)
        assert_same({"y": ours.run(None, feed)[0]}, expected)
    assert ours.stats()["replays"] == 3 and own in theirs.explain()
    del binding, theirs  # before its stream


def test_an_amd_gpu_override_names_migraphx_and_is_checked(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [MIGRAPHX, CPU])
    amd = SimpleNamespace(driver=SimpleNamespace(kind="hip", is_host=False, index=1))
    named = choice.named_providers([(MIGRAPHX, {"migraphx_fp16_enable": 1}), CUDA], None)
    assert choice.replacement(named, None, amd) == {MIGRAPHX: {"migraphx_fp16_enable": "1", "device_id": "1"}, CPU: {}}
    with pytest.raises(hr.DeviceError, match="could not load its MIGraphX"):
        choice.require_device(ort.InferenceSession(GEMM, providers=[CPU]), amd)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("fault", ["absent", "skipped", "raises"])
def test_a_provider_that_fell_back_to_the_cpu_is_noticed(monkeypatch, caplog, fault):
    whole = ort.capi.onnxruntime_inference_collection.InferenceSession
    create = whole._create_inference_session

    def failing(self, providers, *rest):
        if MIGRAPHX in providers:
            self._fallback_providers = [CPU]
            raise RuntimeError("libmigraphx_c.so.3: cannot open shared object file")
        create(self, providers, *rest)

    if fault != "absent":
        monkeypatch.setattr(ort, "get_available_providers", lambda: [MIGRAPHX, CPU])
    if fault == "raises":
        monkeypatch.setattr(whole, "_create_inference_session", failing)
    session, feed = hr.InferenceSession(GEMM, providers=[MIGRAPHX, CPU]), {"x": floats(2, 4)}
    assert_same({"y": session.run(None, feed)[0]}, plain(GEMM)(feed))
    words = f"has no {MIGRAPHX}" if fault == "absent" else f"{MIGRAPHX} failed"
    assert all("fell back to the CPU" in text and words in text for text in (caplog.text, session.explain()))
    session.set_providers([CPU])
    assert "fell back" not in session.explain()


@pytest.fixture
def gpu_build(monkeypatch):
    """A build for NVIDIA on a machine with a GPU, where TensorRT's libraries are missing."""

    def missing(*_, **__):
        raise RuntimeError("Please install TensorRT libraries")

    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, choice.AZURE, CPU])
    monkeypatch.setattr(choice, "OrtSession", missing)
    monkeypatch.setattr(choice, "devices", lambda: ["cuda:0", "cpu"])
    monkeypatch.setattr(choice, "load_cuda", lambda: None)


@pytest.mark.parametrize(
    ("asked", "device", "given", "is_host_first"),
    [
        ([], None, [CUDA, CPU], False),
        ([TENSORRT], None, [CUDA, CPU], True),
        ([choice.AZURE], None, [CUDA, CPU], True),
        ([TENSORRT, CUDA, CPU], None, [CUDA, CPU], False),
        ([choice.AZURE, CUDA, CPU], None, [choice.AZURE, CUDA, CPU], False),
        ([CPU], SECOND_GPU, [CUDA, CPU], True),
        ([CUDA], SECOND_GPU, [CUDA, CPU], False),
    ],
)
def test_first_entries_that_would_do_nothing_are_looked_past(gpu_build, asked, device, given, is_host_first):
    chosen, options = choice.choose({name: {} for name in asked}, None, device, True), ort.SessionOptions()
    assert (choice.expected(chosen.providers, options), chosen.is_host_first) == (given, is_host_first)
    assert choice.obstacle(given, chosen.providers, options, NO_WISHES) is None


def test_a_gpu_that_is_too_old_is_not_chosen_for_the_client(gpu_build, monkeypatch, caplog):
    monkeypatch.setattr(settings, "cuda_major", lambda: 13)
    monkeypatch.setattr(settings, "describe_gpu", lambda index: ("Tesla V100", (7, 0)))
    assert choice.choose({}, None, None, True).providers == {} and "Tesla V100" in caplog.text


@pytest.mark.parametrize("providers", [[choice.AZURE], [choice.AZURE, CPU], [TENSORRT, CPU]])
def test_such_a_list_replays(providers):
    session, feed = hr.InferenceSession(GEMM, providers=providers, headrace={"graphs": True}), {"x": floats(2, 4)}
    session.warmup(feed)
    assert_same({"y": session.run(None, feed)[0]}, plain(GEMM)(feed), 2e-2)
    assert session.stats()["replays"] == 1 and session.get_providers()[0] in (choice.AZURE, CPU)


def test_a_clients_cuda_options_reach_the_provider_and_leave_the_engine_open():
    providers, wishes = {CUDA: {"use_tf32": "0"}, CPU: {}}, choice.Wishes(open_device("late"), {"graphs": True})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.backends.lowered.choice.may_gain", lambda device: True)
        with open_twin(GEMM, providers, Inherited(ort.SessionOptions), wishes) as session:
            assert session.router.traits.rivals and not session.router.backend._settings.uses_tf32


def test_where_only_pytorch_has_cuda_the_client_keeps_the_cpu_provider(monkeypatch):
    monkeypatch.setattr("headrace.dropin.wishes.may_use_a_gpu", lambda: True)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [choice.AZURE, CPU])
    monkeypatch.setattr(choice, "devices", lambda: ["cuda:0", "cpu"])
    monkeypatch.setattr(choice, "Device", lambda name: SECOND_GPU)
    assert [choice.gpu_without_provider({name: {}}, None) for name in (choice.AZURE, CPU)] == [SECOND_GPU, None]
    providers = choice.choose({choice.AZURE: {}}, None, SECOND_GPU, True).providers
    assert providers == {CPU: {}}
    assert choice.obstacle([CPU], providers, ort.SessionOptions(), choice.Wishes(SECOND_GPU, {})) is None
