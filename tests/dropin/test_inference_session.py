"""The subclass against the class that it stands in for."""

import gc
import os
import queue
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.dropin import accelerator, summaries
from tests.dropin.compare import failure, has_own_session
from tests.models import DEPTHWISE, EXACT, GEMM, ONE, add_one, floats, model

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TWO = model("(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { y = Add(x, one) z = Neg(x) }", one=ONE)
FEED = {"x": floats(2, 4)}
FOR_THE_OWN_SESSION = {"x": [[True] * 4]}


def assert_same(actual, expected):
    assert type(actual) is list and len(actual) == len(expected)
    for value, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(value, wanted, atol=1e-5, strict=True)


def with_entry(key, value="1"):
    options = ort.SessionOptions()
    options.add_session_config_entry(key, value)
    return options


def with_attribute(key, value=True):
    options = ort.SessionOptions()
    setattr(options, key, value)
    return options


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_each_form_of_model_replays_with_the_same_getters(pair, form, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(GEMM)
    ours, plain = pair(form(path))
    ours.warmup(FEED)
    assert_same(ours.run(None, FEED), plain.run(None, FEED))
    assert ours.stats()["replays"] == 1 and isinstance(ours, ort.InferenceSession)
    for getter in ("get_inputs", "get_outputs", "get_providers", "get_provider_options"):
        assert list(map(str, getattr(ours, getter)())) == list(map(str, getattr(plain, getter)()))
    assert ours.get_modelmeta().graph_name == "g" and not has_own_session(ours)


def test_the_getters_tell_what_the_engine_knows_after_optimising(pair):
    proto = onnx.load_from_string(
        model(
            """(float[n, 4] x, int64 k, bool[] any, float[1] w) => (float[n, wide] y, int64 k, bool[] b, bfloat16[] h) {
                to = Add(first, second)  z = Add(x, w)  y = Reshape(z, to)  b = Not(any)  h = Cast<to = 16>(x)
            }""",
            first=[-1, 1],
            second=[0, 1],
            w=[ONE],
        )
    )
    proto.producer_name, proto.model_version, proto.doc_string, proto.graph.doc_string = "maker", 7, "A", "B"
    onnx.helper.set_model_props(proto, {"character": "a\nä"})
    ours, plain = pair(proto.SerializeToString())
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(str, getattr(ours, getter)())) == list(map(str, getattr(plain, getter)()))
    for name in (name for name in dir(plain.get_modelmeta()) if name[0] != "_"):
        assert getattr(ours.get_modelmeta(), name) == getattr(plain.get_modelmeta(), name)
    assert ours.get_outputs()[0].shape == ["n", 2] and not has_own_session(ours)
    assert ours.get_tuning_results() == plain.get_tuning_results() and has_own_session(ours)
    assert "a second time" in ours.explain()


def test_a_feed_may_be_any_dict_and_hold_none(pair):
    ours, plain = pair(GEMM)
    feed = OrderedDict(x=FEED["x"].view(np.recarray), speaker=None)
    assert_same(ours.run(None, feed), plain.run(None, feed))
    assert ours.stats()["requests"] == 1


def test_a_model_that_draws_without_a_seed_is_served_with_fresh_numbers(pair):
    ours, _ = pair(model("(float[n, 4] x) => (float[n, 4] y) { y = RandomNormalLike(x) }"))
    ours.warmup(FEED)
    assert len({ours.run(None, FEED)[0].tobytes() for _ in range(8)}) == ours.stats()["requests"] == 8


@pytest.mark.parametrize("names", [None, [], ["z"], ["z", "y"], ("y",), ["y", "y"]])
def test_outputs_come_as_named(pair, names):
    ours, plain = pair(TWO)
    assert_same(ours.run(names, FEED), plain.run(names, FEED))
    assert ours.stats()["requests"] == 1


@pytest.mark.parametrize(
    ("value", "served"),
    [([[1, 2, 3, 4]], 1), ([[0.1, 2, 3, 4]], 1), (floats(4, 2).T, 1), (floats(0, 4), 1), ([[True] * 4], 0), (None, 1)],
)
def test_each_kind_of_value(pair, value, served):
    ours, plain = pair(GEMM)
    ours.run(None, FEED)
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"]) if value is None else value}
    assert_same(ours.run(None, feed), plain.run(None, feed))
    assert (ours.stats()["requests"], ours.stats()["passed_on"]) == (1 + served, 1 - served)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, FEED | {"other": floats(1)}),
        (None, {"x": floats(2, 5)}),
        (None, {"x": np.zeros((2, 4))}),
        (None, {"x": ((1.0,) * 4,)}),
        (None, [FEED]),
        (["other"], FEED),
    ],
)
def test_a_bad_request_raises_the_same_error_and_the_next_is_served(pair, names, feed):
    ours, plain = pair(GEMM)
    assert failure(ours.run, names, feed) == failure(plain.run, names, feed)
    ours.run(None, FEED)
    assert ours.stats()["requests"] == 1 and not has_own_session(ours)


def test_a_failure_inside_the_model_is_the_engines_own(pair):
    ours, plain = pair(model("(float[n] x) => (float[2, m] y) { y = Reshape(x, to) }", to=[2, -1]))
    assert failure(ours.run, None, {"x": floats(3)})[0] is failure(plain.run, None, {"x": floats(3)})[0]
    assert ours.run(None, {"x": floats(4)})[0].shape == (2, 2) and ours.stats()["passed_on"] == 1


@pytest.mark.parametrize("arguments", [(b"junk",), ("missing.onnx",), (7,), (GEMM, None, [CPU], [{}, {}])])
def test_a_bad_constructor_call_raises_the_same_type(arguments, target):
    def kind(session_class, **keywords):
        try:
            return session_class(*arguments, enable_fallback=False, **keywords).get_providers()
        except Exception as error:
            return type(error)

    expected = kind(ort.InferenceSession)
    assert kind(hr.InferenceSession) == kind(hr.InferenceSession, headrace=target) == expected
    assert isinstance(expected, type) or ort.__version__.startswith("1.22")  # which always falls back


def test_when_only_headrace_fails_the_request_is_answered_and_it_steps_aside(device, caplog):
    ours = hr.InferenceSession(add_one(), headrace={"device": device, "graphs": True})
    ours.run(None, FEED)
    with device.driver.failing(1, only="copy") as failed:
        assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert failed and "injected" in ours.explain() and caplog.text.count("left to ONNX Runtime") == 1


def test_run_async_reports_results_and_errors(pair):
    (ours, plain), answers = pair(TWO), queue.SimpleQueue()
    ours.run_async(["z"], FEED, lambda *answer: answers.put(answer), "data")
    results, data, error = answers.get(timeout=60)
    assert_same(results, plain.run(["z"], FEED))
    assert (data, error, ours.stats()["requests"]) == ("data", "", 1)
    ours.run_async(None, {"x": floats(2, 5)}, lambda *answer: answers.put(answer), None)
    results, _, error = answers.get(timeout=60)
    assert results == [] and "invalid dimensions" in error
    assert failure(ours.run_async, None, {}, print, None) == failure(plain.run_async, None, {}, print, None)


@pytest.mark.parametrize("value", [[[0.0] * 4], np.zeros((4, 2), np.float32).T], ids=["list", "strided"])
def test_run_async_has_read_what_the_engine_would_copy_when_it_returns(pair, value):
    (ours, _), answers = pair(add_one(), with_attribute("intra_op_num_threads", 2)), queue.SimpleQueue()
    for number in range(20):
        value[0][0] = number
        ours.run_async(None, {"x": value}, lambda results, sent, _: answers.put(results[0][0, 0] - sent), number)
    assert [answers.get(timeout=60) for _ in range(20)] == [1] * 20


def test_threads_share_one_headrace_session(pair):
    ours, _ = pair(add_one())
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: ours.run(None, {"x": np.full((2, 4), n, np.float32)}), range(64)))
    assert [int(y[0, 0]) for (y,) in results] == list(range(1, 65)) and ours.stats()["requests"] == 64


def test_shrinking_the_arena_at_other_shapes_leaves_the_graph_intact(pair, target, monkeypatch):
    ours, plain = pair(DEPTHWISE)
    feed, shrink = {"x": floats(2, 4, 8, 8)}, ort.RunOptions()
    shrink.add_run_config_entry(
        "memory.enable_memory_arena_shrinkage", "gpu:0" if "cuda" in target["device"] else "cpu:0"
    )
    ours.warmup(feed)
    backend, trims = ours._accelerator.session.router.backend, []
    monkeypatch.setattr(backend, "trim", lambda trim=backend.trim: trims.append((current_thread(), trim())))
    for batch in (64, 1, 2):
        other = {"x": floats(batch, 4, 8, 8, seed=batch)}
        assert_same(ours.run(None, other, shrink), plain.run(None, other))
        assert_same(ours.run(None, feed, ort.RunOptions()), plain.run(None, feed))
    assert (ours.stats()["requests"], ours.stats()["passed_on"]) == (6, 0) and ours.stats()["replays"] >= 4
    assert trims.count((current_thread(), None)) == ours.stats()["cold_runs"] > 0
    shrink = ort.RunOptions()
    shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:7")
    assert failure(ours.run, None, feed, shrink) == failure(plain.run, None, feed, shrink)


def test_the_terminate_flag(pair):
    (ours, plain), options = pair(GEMM), ort.RunOptions()
    options.terminate = True
    assert failure(ours.run, None, FEED, options) == failure(plain.run, None, FEED, options)


def test_a_lora_adapter_changes_the_answer(pair, tmp_path):
    ours, _ = pair(model("(float[n, 4] x, float[1] w) => (float[n, 4] y) { y = Add(x, w) }", w=[ONE]))
    weight, file = np.float32([5]), ort.AdapterFormat()
    file.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(weight)})
    file.export_adapter(path := str(tmp_path / "five.onnx_adapter"))
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(path)
    options.add_active_adapter(adapter)
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert_same(ours.run(None, FEED, options), [FEED["x"] + 5])
    assert (ours.stats()["requests"], ours.stats()["passed_on"]) == (1, 1)


def test_options_reach_our_sessions_and_the_clients_saved_model_stays_its_own(pair, tmp_path):
    options = with_entry("session.disable_prepacking")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(saved := tmp_path / "optimised.onnx")
    options.add_free_dimension_override_by_name("n", 2)
    ours, plain = pair(GEMM, options)
    saved.write_bytes(b"the client's")
    ours.warmup(FEED)
    ours._accelerator.session.router.backend.run_on_cpu(FEED, ["y"])
    assert_same(ours.run(None, FEED), plain.run(None, FEED))
    for rows in (1, 3):
        assert failure(ours.run, None, {"x": floats(rows, 4)}) == failure(plain.run, None, {"x": floats(rows, 4)})
    backend = ours._accelerator.session.router.backend
    # A GPU's shared session is made from a graph that is optimised already.
    used = (backend._cpu._session or backend.shared.session).get_session_options()
    assert used.graph_optimization_level == options.graph_optimization_level
    assert used.get_session_config_entry("session.disable_prepacking") == "1"
    assert ours.stats()["replays"] == 1 and saved.read_bytes() == b"the client's"
    assert os.listdir(tmp_path) == [saved.name] and options.optimized_model_filepath == str(saved)


@pytest.mark.parametrize("how", ["shared", "external", "file"])
def test_weights_that_the_program_supplies_are_used(pair, how, tmp_path):
    source, options, weight = tmp_path / "model.onnx", ort.SessionOptions(), floats(64, seed=3)
    proto = onnx.load_from_string(model("(float[64] x) => (float[64] y) { y = Add(x, w) }", w=floats(64)))
    onnx.save(proto, source, save_as_external_data=how != "shared", location="weights", size_threshold=0)
    value = ort.OrtValue.ortvalue_from_numpy(weight)
    if how == "shared":
        options.add_initializer("w", value)
    elif how == "external":
        options.add_external_initializers(["w"], [value])
    elif not hasattr(options, "add_external_initializers_from_files_in_memory"):
        pytest.skip("this release cannot be given a file of weights")
    else:
        options.add_external_initializers_from_files_in_memory(["weights"], [weight], [weight.nbytes])
    ours, theirs = pair(source, options)
    feed = {"x": np.zeros(64, np.float32)}
    is_ignored = how == "shared" and "CUDAExecutionProvider" in theirs.get_providers()  # it is on another device
    assert_same(ours.run(None, feed), theirs.run(None, feed) if is_ignored else [weight])
    assert "supplies the weight" in ours.explain()


def test_a_model_with_external_weights_replays(pair, tmp_path):
    onnx.save(onnx.load_from_string(GEMM), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    ours, plain = pair(path, ort.SessionOptions())
    ours.warmup(FEED)
    assert_same(ours.run(None, FEED), plain.run(None, FEED))
    assert ours.stats()["replays"] == 1


RANDOM = model("(float[n, 4] x) => (float[n, 4] y) { y = RandomNormalLike<seed = 1.0>(x) }")


@pytest.mark.parametrize(
    ("source", "options", "keywords", "reason"),
    [
        (GEMM, with_entry("session.use_env_allocators"), {}, "shares an allocator"),
        (GEMM, with_attribute("use_deterministic_compute"), {}, "deterministic"),
        (GEMM, with_attribute("enable_profiling"), {}, "profiles"),
        (GEMM, None, {"disabled_optimizers": ["ConstantFolding"]}, "disables optimizers"),
        (RANDOM, None, {}, "random numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_steps_aside_and_says_why(pair, source, options, keywords, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    ours, plain = pair(source, options, **keywords)
    for _ in range(2):
        assert_same(ours.run(None, FEED), plain.run(None, FEED))
    assert (ours.stats()["requests"], ours.stats()["passed_on"]) == (0, 2) and reason in ours.explain()
    (warning,) = caplog.messages
    assert reason in warning
    ours.end_profiling(), plain.end_profiling()


def test_the_engines_own_format_is_left_to_it(target, tmp_path):
    ort.InferenceSession(add_one(), with_attribute("optimized_model_filepath", path := str(tmp_path / "m.ort")), [CPU])
    ours = hr.InferenceSession(path, headrace=target)
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert ours.stats()["passed_on"] == 1 and "not an ONNX model" in ours.explain()


@pytest.mark.parametrize("change", ["overwrite", "replace", "remove"])
def test_a_file_that_changes_before_the_first_run(pair, change, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(add_one())
    ours, _ = pair(path)
    if change != "overwrite":
        path.unlink()
    if change != "remove":
        path.write_bytes(add_one().replace(b"Add", b"Sub"))
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    if change == "overwrite":
        with pytest.raises(hr.ModelError, match="changed since"):
            ours.run(None, FOR_THE_OWN_SESSION)
    else:
        assert_same(ours.run(None, FOR_THE_OWN_SESSION), [np.float32([[2] * 4])])


def test_weights_that_change_before_the_first_run(pair, tmp_path):
    onnx.save(onnx.load_from_string(GEMM), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (weights,) = set(tmp_path.iterdir()) - {path}
    ours, plain = pair(path)
    time.sleep(0.02)  # a tick of the file system's clock
    (other := tmp_path / "other").write_bytes(bytes(weights.stat().st_size))
    other.replace(weights)
    assert_same(ours.run(None, FEED), plain.run(None, FEED))
    with pytest.raises(hr.ModelError, match="changed since"):
        ours.run(None, FOR_THE_OWN_SESSION)


@pytest.mark.gpu
def test_a_file_that_changes_later_never_answers_on_the_cpu(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(DEPTHWISE)
    ours, feed = hr.InferenceSession(path, providers=[(CUDA, EXACT)]), {"x": floats(1, 4, 8, 8)}
    ours.warmup()
    path.write_bytes(DEPTHWISE.replace(floats(4).tobytes(), floats(4, seed=1).tobytes()))
    assert_same(ours.run(None, feed), ort.InferenceSession(DEPTHWISE, providers=[CPU]).run(None, feed))
    assert ours.stats()["cpu_runs"] == 0


def test_a_relative_path_survives_a_change_of_folder(pair, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(add_one())
    monkeypatch.chdir(tmp_path)
    ours, _ = pair("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert ours.stats()["requests"] == 1


def test_set_providers_closes_the_session_and_the_device_still_overrides(pair):
    ours, plain = pair(GEMM)
    ours.run(None, FEED)
    first = ours._accelerator.session
    ours.set_providers([CPU])
    ours.run(None, FEED)
    assert ours.get_providers() == sorted(plain.get_providers()) and ours.stats()["requests"] == 1
    with pytest.raises(hr.ClosedError):
        first.run(FEED)


def test_an_explicit_cpu_provider_is_left_alone(caplog):
    ours = hr.InferenceSession(add_one(), providers=[CPU])
    assert_same(ours.run(None, FEED), [FEED["x"] + 1])
    assert ours.get_providers() == [CPU] and ours.stats() == {} and "runs on the CPU" in ours.explain()
    assert not caplog.text


def test_a_dropped_session_is_closed_and_keeps_its_summary(pair):
    ours = pair(GEMM)[0]
    ours.warmup(FEED)
    (result,), kept = ours.run(None, FEED), ours._accelerator
    expected, session = result.copy(), kept.session
    del ours
    gc.collect()
    while kept.session is not None or session.stats()["device_bytes"]:
        time.sleep(0.001)
    summary = summaries()[-1]
    assert summary["model"] == f"<{len(GEMM):,} bytes>" and summary["stats"]["replays"] == 1
    assert "replay" in summary["explain"] and (result == expected).all()


def test_summaries_are_bounded():
    options = with_attribute("intra_op_num_threads", 1)
    for _ in range(accelerator.MOST_SUMMARIES + 1):
        hr.InferenceSession(GEMM, options, [CPU])
    assert len(summaries()) == accelerator.MOST_SUMMARIES
