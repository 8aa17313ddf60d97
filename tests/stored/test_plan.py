"""Plans, as files and as a session follows them."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import headrace as hr
from headrace.stored.cache import open_cache
from headrace.stored.identity import model_digest
from headrace.stored.plan import Plan
from tests.models import GEMM, add_one, assert_same, plain
from tests.stored.cases import MASKED, entries, masked, plan_for, rows

SHAPES = [{"x": (3, 4)}, {"x": (5, 4)}]


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
    ],
    ids=["saved", "bom and crlf", "utf-16", "reformatted"],
)
def test_a_plan_survives_its_file(retyped):
    plan = plan_for(GEMM, SHAPES, buckets={"n": (np.int64(4), 8)}, pad={"x": -math.inf})
    plan = replace(plan, candidates=[{"name": "é", "microseconds": math.inf, "more": np.float32(2)}])
    plan.save(path := Path("plan.json"))
    path.write_bytes(retyped(path.read_text()))
    assert Plan.load(path) == plan
    with hr.Session(GEMM, "cpu", plan=path) as session:
        assert session.router.options.pad == {"x": -math.inf}


def test_a_plan_sets_only_what_is_left_at_its_default(device):
    options = {"intra_op_num_threads": 2, "enable_mem_reuse": False}
    plan = plan_for(GEMM, SHAPES, device, graphs=True, lanes=3, options=options)
    with hr.Session(GEMM, device, plan=plan, lanes=2, options={"intra_op_num_threads": 1}) as session:
        session.warmup()
        assert (session.stats()["lanes"], {bucket.key.shapes for bucket in session.router.table.built}) == (
            2,
            {((3, 4),), ((6, 4),)},
        )
        used = session.router.backend.shared.session.get_session_options()
        assert (used.intra_op_num_threads, used.enable_mem_reuse) == (1, False)
        assert "which sets graphs=True, enable_mem_reuse=False." in session.explain()
        assert_same(session.run(rows(3)), plain(GEMM)(rows(3)), 1e-2)
        assert session.stats()["replays"] == 1


@pytest.mark.parametrize("lossy", [False, True])
def test_masks_need_no_request_but_made_up_values_are_no_evidence_for_a_lossy_axis(start, device, lossy):
    shapes = [{"x": (2, 5), "mask": (2, 5)}]
    session = start(MASKED, plan=plan_for(MASKED, shapes, device, buckets={"t": [8]}, lossy=lossy))
    assert session.stats()["builds"] == 1 and ("awaits a request" in session.explain()) == lossy
    if lossy:
        session.warmup(masked(5))
    assert_same(session.run(masked(5)), plain(MASKED)(masked(5)))
    assert [session.stats()[name] for name in ("builds", "padded")] == [1, 1]


def test_a_cached_plan_serves_the_same_model_and_keywords_alone():
    def follows(source, **keywords):
        with hr.Session(source, "cpu", **keywords) as session:
            return "It follows the cached plan, for latency, which sets lanes=2." in session.explain()

    open_cache().put_plan(plan_for(add_one(), lanes=2), "cpu", {"buckets": {"n": (4, 8)}, "cold": "auto"})
    Path("model.onnx").write_bytes(add_one())
    for source in (add_one(), "model.onnx", onnx.load("model.onnx")):
        assert follows(source, buckets={"n": iter([4, 8])})
    assert not follows(add_one(), buckets={"n": [4]}) and not follows(add_one())
    assert not follows(add_one(target="z"), buckets={"n": [4, 8]})
    assert not follows(add_one(), buckets={"n": [4, 8]}, cache_dir=False)


def test_a_cached_plan_that_cannot_be_followed_stops_nothing():
    open_cache().put_plan(plan_for(GEMM, buckets={"gone": [4]}), "cpu", {})
    with hr.Session(GEMM, "cpu") as session:
        assert_same(session.run(rows(2)), plain(GEMM)(rows(2)))
        assert "The cached plan is not used: buckets names 'gone'" in session.explain()


def test_a_python_model_takes_a_plan_and_leaves_nothing_in_the_cache(folder):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(4, 3).eval()
    plan = plan_for(module, [{"input": (5, 4)}], graphs=True)
    open_cache().put_plan(plan, "cpu", {})
    assert model_digest(torch.nn.Linear(4, 2)) != plan.model
    with hr.Session(module, "cpu", example={"input": rows(2)["x"]}, plan=plan) as session:
        session.warmup()
        (result,) = session.run({"input": rows(5)["x"]}).values()
        assert session.stats()["replays"] == 1
    np.testing.assert_allclose(result, module(torch.from_numpy(rows(5)["x"])).detach(), atol=1e-5)
    assert not entries(folder)


def keywords(**given):
    return {"keywords": given}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 2}, "format version 2, and this Headrace reads up to 1"),
        ({"version": "1"}, "has the version '1'"),
        ({"format": "other"}, "is not a Headrace plan"),
        ({"keyword": {}}, "has the key 'keyword'"),
        ({"goal": "speed"}, "'goal' is 'speed'"),
        ({"model": model_digest(add_one())}, "is for another model"),
        ({"machine": {"kind": "CUDA"}}, "'kind' is 'CUDA'; use 'cpu', 'cuda', 'hip'"),
        ({"machine": []}, "'machine' is .*use an object"),
        ({"shapes": [{"x": [2, -4]}]}, r"gives 'x' \[2, -4\]"),
        ({"shapes": [{"x": [2, 5]}]}, r"gives 'x' \[2, 5\], but it is float32 \[n, 4\]"),
        ({"shapes": [{"z": [2, 4]}]}, "has shapes for 'z', but the inputs are 'x'"),
        (keywords(lane=2), "'keywords' has 'lane'"),
        (keywords(cache_dir="elsewhere"), "'keywords' has 'cache_dir'"),
        (keywords(lanes="two"), "lanes='two' is not valid"),
        (keywords(graphs="true"), "graphs='true' is not valid"),
        (keywords(engine="tensorrt"), "unknown engine 'tensorrt'"),
        (keywords(options=[1]), "'options' is"),
        (keywords(options={"cudnn_conv_algo_search": "FAST"}), "is 'FAST'; use 'EXHAUSTIVE'"),
        (keywords(options={"intra_op_num_threads": 10**6}), "use 0 to 1024"),
        (keywords(options={"enable_profiling": True}), "cannot set the engine option 'enable_profiling'"),
        (keywords(options={"mxr_dir": "elsewhere"}), "cannot set the engine option 'mxr_dir'"),
        (keywords(options={"ep.context_file_path": "x"}), "cannot set the engine option 'ep.context_file_path'"),
    ],
)
def test_a_wrong_edit_is_refused_with_its_cause(edit, message):
    Path("plan.json").write_text(json.dumps(json.loads(plan_for(GEMM).encode()) | edit))
    with pytest.raises(hr.InputError, match=rf"the plan 'plan\.json'.*{message}"):
        hr.Session(GEMM, "cpu", plan="plan.json")
    assert [path.name for path in Path().iterdir()] == ["plan.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the plan"),
        ("", "not valid JSON"),
        ('{"a": 1,\n}', "line [12] column"),
        ('{"a": 1, "a": 2}', "'a' comes twice"),
        ("[" * 100_000, "not valid JSON"),
        ('{"format": "headrace-plan", "version": 1}', "lacks 'model'"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_plan_is_refused(text, message):
    if text is not None:
        Path("plan.json").write_text(text)
    with pytest.raises(hr.InputError, match=message):
        Plan.load("plan.json")
