"""Bad libraries, options and models."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import headrace as hr
from headrace.backends.migraphx import backend, substitute  # noqa: F401
from headrace.backends.migraphx.library import describe, load
from tests.engines.migraphx.cases import DENSE, on_standin, rows
from tests.engines.migraphx.library import LATEST, build
from tests.models import assert_same, model, plain

REF = {"target": "ref"}
UNKNOWN = model("(float[n, 4] x) => (float[n, 4] y) { a = Relu(x)  b = Add(a, x)  [third] c = Cos(b)  y = Relu(c) }")


@pytest.mark.parametrize("variable", ["MIGRAPHX_PATH", "ROCM_PATH"])
@pytest.mark.parametrize("below", ["", "lib", "lib/libmigraphx_c.so.3"])
def test_either_variable_finds_the_library(fake, monkeypatch, variable, below):
    monkeypatch.delenv("MIGRAPHX_PATH")
    monkeypatch.setenv(variable, str(fake.prefix / below))
    assert describe() == f"MIGraphX 2.16.0 at {fake.prefix}/lib/libmigraphx_c.so.3"


def test_a_missing_library_is_an_error_even_where_rocm_has_another(start, fake, monkeypatch, tmp_path):
    monkeypatch.setenv("MIGRAPHX_PATH", str(tmp_path))
    if "ROCM_PATH" not in os.environ:
        monkeypatch.setenv("ROCM_PATH", str(fake.prefix))
    with pytest.raises(hr.DeviceError, match=r"MIGraphX is not installed.*MIGRAPHX_PATH=.*install MIGraphX 2.10"):
        start(DENSE)


def test_an_old_foreign_or_incomplete_library_is_named_with_the_fix(install, monkeypatch, tmp_path):
    install(2009000)
    with pytest.raises(hr.DeviceError, match=r"2\.9\.0 at .* is too old; install MIGraphX 2\.10"):
        describe()
    whole = (build(LATEST) / "lib/libmigraphx_c.so.3").read_bytes()
    monkeypatch.setenv("MIGRAPHX_PATH", str(tmp_path))
    for content, complaint in [(b"text", "is not MIGraphX"), (whole.replace(b"2016000", b"2099000"), "2099000")]:
        (tmp_path / "libmigraphx_c.so.3").write_bytes(content)
        with pytest.raises(hr.DeviceError, match=f"{complaint}.*install MIGraphX"):
            describe()
    install(2012000)
    with pytest.raises(hr.DeviceError, match=r"'bf16'\] needs MIGraphX 2.13"):
        hr.Session(DENSE, "cpu", options=REF | {"bf16": True})


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"options": {}}, "'gpu' needs an AMD GPU"),
        ({"options": {"target": "fpga"}}, "'fpga' cannot run on cpu"),
        ({"options": REF | {"use_tf32": 0}}, "no option 'use_tf32'; use 'target', 'fp16'"),
        ({"options": REF | {"fp16": "no"}}, "'no'; use True or False"),
        ({"options": REF | {"fp16": True, "bf16": True}}, "choose one"),
        ({"options": REF | {"mxr_dir": __file__}}, "path of a folder"),
        ({"engine": "tvm"}, "unknown engine 'tvm'.*'migraphx'"),
    ],
)
def test_bad_options(keywords, complaint):
    with pytest.raises(hr.InputError, match=complaint):
        hr.Session(DENSE, "cpu", **{"engine": "migraphx"} | keywords)


def test_a_missing_operator_is_named_at_once_with_a_fix_for_the_device(start, device):
    fix = "leave out options..target" if device.driver.is_host else "install PyTorch's ROCm build.*device='cpu'"
    with pytest.raises(hr.ModelError, match=f"lacks the operator 'Cos'; .*{fix}"):
        start(UNKNOWN)


@on_standin
def test_a_pytorch_that_cannot_use_the_gpu_is_named_too(start, monkeypatch):
    def refuse(*_, **__):
        raise hr.DeviceError("PyTorch 2.9 cannot use hip:0; install a build for that GPU")

    monkeypatch.setattr(substitute, "LoweredBackend", refuse)
    monkeypatch.setattr(substitute.loading, "may_use_a_gpu", lambda: True)
    monkeypatch.setattr(substitute.loading, "import_in_background", lambda: SimpleNamespace(result=lambda: None))
    with pytest.raises(hr.ModelError, match=r"'Cos'; PyTorch cannot take it either \(PyTorch 2.9 cannot use hip:0\)"):
        start(UNKNOWN)


def test_a_version_that_lists_no_operators_names_it_at_the_first_compile(start, install):
    fake = install(2014000)
    session = start(UNKNOWN)
    parses = []
    for _ in range(2):
        with pytest.raises(hr.EngineError, match=r"the operator Cos 'third'.*Unknown operator: Cos.*a newer MIGraphX"):
            session.run(rows(2))
        parses += fake.counts("parse")
    assert parses[0] == parses[1]


@on_standin
def test_explain_names_the_operator_for_which_the_cpu_goes_on_answering(start, install):
    install(2014000)
    session = start(UNKNOWN, cold="auto")
    for _ in range(3):
        assert_same(session.run(rows(2)), plain(UNKNOWN)(rows(2)))
        session.warmup()
    assert "3 on the CPU" in session.explain() and "operator Cos" in session.explain()


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        ("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }", "NonZero would be padded"),
        ("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }", "would not draw new numbers"),
        ("(string[4] x) => (string[4] y) { y = Identity(x) }", "'x' is not a tensor of ordinary numbers"),
        (
            "(float[4] x, bool c) => (int64[1, n] y) { y = If(c) <then_branch = a () => (int64[1, n] z) "
            "{ z = NonZero(x) }, else_branch = b () => (int64[1, n] w) { w = NonZero(x) }> }",
            "NonZero would be padded",
        ),
        (
            "(float[4] x, int64 n) => (float[4] y) { y = Loop(n, , x) <body = b (int64 i, bool c, float[4] v) => "
            "(bool d, float[4] w) { d = Identity(c)  w = Relu(v) }> }",
            "Loop would be cut",
        ),
    ],
)
def test_what_migraphx_would_get_wrong_is_refused(install, graph, complaint):
    install(2014000)
    with pytest.raises(hr.ModelError, match=f"{complaint}.*run it on ONNX Runtime"):
        hr.Session(model(graph), "cpu", options=REF)


def test_an_output_of_another_type_is_never_reinterpreted(start, monkeypatch, caplog):
    monkeypatch.setitem(load().type_names, 4, "int32")
    assert_same(start(DENSE).run(rows(2)), plain(DENSE)(rows(2)))
    assert "gives 'y' as int32, not float32" in caplog.text


def test_inputs_that_disagree_are_blamed_and_the_next_request_works(start):
    source = model("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    session, three = start(source), np.ones(3, np.float32)
    with pytest.raises(hr.InputError, match="'b'"):
        session.run({"a": three, "b": three[:2]})
    assert (session.run({"a": three, "b": three})["y"] == 2).all()


def test_without_onnx_runtime_nothing_could_be_checked(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name in ("migraphx.backend", "migraphx.gate", "migraphx.substitute", "ort.on_cpu", "ort.instance"):
        monkeypatch.delitem(sys.modules, f"headrace.backends.{name}")
    with pytest.raises(hr.DeviceError, match=r"onnxruntime is not installed.*`rocm` extra"):
        start(DENSE)


@pytest.mark.hip
def test_onnx_runtime_is_refused_on_an_amd_gpu():
    with pytest.raises(hr.DeviceError, match="takes no stream of ours; use engine='migraphx'"):
        hr.Session(DENSE, "hip:0", engine="onnxruntime")
