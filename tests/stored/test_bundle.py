"""`headrace compile`, and sessions of what it writes."""

import hashlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import onnx
import pytest

import headrace as hr
from headrace.cli import compile as command
from headrace.stored import bundle
from headrace.stored.identity import model_digest
from tests.engines.migraphx.cases import DENSE
from tests.models import GEMM, assert_same, plain
from tests.stored.cases import entries, external, plan_for, rows

COMPILE = ("compile", "model.onnx", "-o", "out.headrace", "--device", "cpu")
GRAPH = "model/headrace-model.onnx"


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """Afterwards, nothing that was unpacked may be left."""
    source = external(tmp_path / "model.onnx", 2)
    bundle.write(path := tmp_path / "packed", source, plan_for(source, [{"x": (3, 4)}], graphs=True), tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    yield path
    assert not list(scratch.iterdir())


def repack(path, changes, version=1, listed=True):
    """With checksums to match the changes, if `listed`."""
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("headrace-bundle.json")) | {"version": version}
    members |= changes
    if listed:
        manifest["sha256"] = {getattr(n, "filename", n): hashlib.sha256(d).hexdigest() for n, d in members.items()}
    with ZipFile(path, "w") as archive:
        for name, data in {"headrace-bundle.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, data)


def test_a_bundle_holds_the_weights_and_starts_warm(packed, tmp_path):
    assert model_digest(packed) == model_digest("model.onnx")
    Path("model.onnx").unlink(), Path("weights").unlink()
    with hr.Session(packed, "cpu") as session:
        session.warmup()
        assert_same(session.run(rows(3)), {"y": 2 * rows(3)["x"]})
        assert len(list(tmp_path.glob("scratch/*/model/weights"))) == 1  # the cold route loads the model later
        assert session.stats()["replays"] == 1 and "the plan in the bundle" in session.explain()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_process_that_is_killed_leaves_nothing_unpacked(packed, tmp_path, number):
    script = "import sys, headrace; session = headrace.Session(sys.argv[1], 'cpu'); print(flush=True); input()"
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, packed], env=environment, process_group=0, **pipes) as process:
        process.stdout.readline()
        assert list(tmp_path.glob("scratch/*/model/weights"))
        os.killpg(process.pid, number)
    deadline = time.monotonic() + 30
    while list(tmp_path.glob("scratch/headrace-*")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list(tmp_path.glob("scratch/headrace-*"))


def test_closing_ends_the_process_that_guards_the_folder(packed, monkeypatch):
    guards = []
    monkeypatch.setattr(
        "headrace.backends.folder.Popen", lambda *a, **k: guards.append(subprocess.Popen(*a, **k)) or guards[-1]
    )
    with hr.Session(packed, "cpu"):
        assert [guard.poll() for guard in guards] == [None]
    assert guards[0].returncode is not None


def test_a_bundle_opens_where_there_is_no_shell(packed, monkeypatch):
    monkeypatch.setattr("headrace.backends.folder.Popen", Mock(side_effect=FileNotFoundError))
    with hr.Session(packed, "cpu") as session:
        assert_same(session.run(rows(3)), {"y": 2 * rows(3)["x"]})


def test_a_bundle_with_nowhere_to_unpack_says_so(packed, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(hr.ModelError, match="cannot unpack the bundle"):
        hr.Session(packed, "cpu")


def test_the_commands_take_a_bundle_and_a_plan(headrace, tmp_path):
    plan_for(external(tmp_path / "model.onnx", 2), [{"x": (3, 4)}], lanes=2).save("plan.json")
    written = headrace.json(*COMPILE, "--plan", "plan.json", "--shape", "n=5")
    assert list(written["members"])[1:] == ["plan.json", GRAPH, "model/weights"]
    plan = bundle.read_plan(Path("out.headrace"))
    assert (plan.keywords, plan.shapes) == ({"lanes": 2}, [{"x": (5, 4)}, {"x": (3, 4)}])
    np.savez("in.npz", **rows(2))
    for source in (["out.headrace"], ["model.onnx", "--plan", "plan.json"]):
        headrace.text("run", *source, "in.npz", "-o", "out.npz", "--device", "cpu")
        np.testing.assert_array_equal(np.load("out.npz")["y"], 2 * rows(2)["x"])
    assert "which sets lanes=2" in headrace.text("explain", "out.headrace", "--device", "cpu")
    assert "not an ONNX model" in headrace.refusal("compile", "out.headrace", "-o", "again")
    assert "being read" in headrace.refusal("compile", "model.onnx", "-o", "weights")
    assert "cannot set" in headrace.refusal(*COMPILE, "--option", "enable_profiling=true")
    external(tmp_path / "model.onnx", 3)
    assert "another model" in headrace.refusal(*COMPILE, "--plan", "plan.json")


def test_compile_tunes_when_it_has_no_plan(headrace):
    Path("model.onnx").write_bytes(GEMM)
    headrace.text(*COMPILE, "--seconds", "0.01", "--goal", "throughput")
    plan = bundle.read_plan(Path("out.headrace"))
    assert plan.goal == "throughput" and plan.candidates[0]["microseconds"] > 0


def test_a_bundle_compiles_nothing_unless_the_hardware_differs(headrace, fake, folder, monkeypatch, caplog):
    def compiles():
        before = len(fake.deeds("compile"))
        with hr.Session("out.headrace", "cpu") as session:
            session.warmup()
            assert_same(session.run(rows(4)), plain(DENSE)(rows(4)))
            assert session.stats()["replays"] == 1
            return len(fake.deeds("compile")) - before, "other hardware" in session.explain()

    Path("model.onnx").write_bytes(DENSE)
    flags = ("--seconds", "0", "--option", "target=ref", "--bucket", "n=4", "--shape", "n=3")
    assert sum(name.endswith(".mxr") for name in headrace.json(*COMPILE, *flags)["members"]) == 1
    assert compiles() == (0, False) and not entries(folder, "programs")
    here = command.machine
    monkeypatch.setattr(command, "machine", lambda device: here(device) | {"device": "Another CPU"})
    headrace.text(*COMPILE, *flags)
    caplog.clear()
    assert [compiles(), compiles()] == [(1, True), (0, True)] and "Another CPU" in caplog.text


def test_another_vendors_settings_are_dropped(packed):
    plan = plan_for("model.onnx", [{"x": (3, 4)}], engine="migraphx", options={"fp16": True}, buckets={"n": [4]})
    repack(packed, {"plan.json": replace(plan, machine={"kind": "hip", "device": "MI300X"}).encode()})
    with hr.Session(packed, "cpu") as session:
        session.warmup()
        assert_same(session.run(rows(4)), {"y": 2 * rows(4)["x"]})
        assert session.stats()["replays"] == 1 and "other hardware (MI300X" in session.explain()


def member(name, **fields):
    info = ZipInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def relocated(location, in_function=False):
    proto = onnx.load("model.onnx", load_external_data=False)
    tensor = proto.graph.initializer[0]
    if in_function:
        tensor = proto.functions.add().node.add().attribute.add(name="value", t=tensor).t
    tensor.external_data[0].value = location
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: repack(path, {"../outside": b""}), "'../outside' points outside it"),
        (lambda path: repack(path, {f"{path.parent}/outside": b""}), "points outside it"),
        (lambda path: repack(path, {member("model/l", external_attr=stat.S_IFLNK << 16): b".."}), "is a link"),
        (lambda path: repack(path, {member("model/z", compress_type=ZIP_DEFLATED): bytes(999)}), "is compressed"),
        (lambda path: repack(path, {"plan.json": bytes(17 << 20)}), "is over 16 MiB"),
        (lambda path: repack(path, {GRAPH: relocated("../../../weights")}), "outside the bundle"),
        (lambda path: repack(path, {GRAPH: relocated(f"{path.parent}/weights")}), "outside the bundle"),
        (lambda path: repack(path, {GRAPH: relocated("../weights", in_function=True)}), "outside the bundle"),
        (lambda path: repack(path, {}, version=2), "format version 2"),
        (lambda path: repack(path, {"model/weights": bytes(64)}), "for another model"),
        (lambda path: repack(path, {"model/weights": bytes(64)}, listed=False), "does not match its checksum"),
        (lambda path: repack(path, {"more": b""}, listed=False), "not those that it lists"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "damaged or cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"MatMul", b"MatMum")), "damaged or cut short"),
    ],
)
def test_a_bad_bundle_is_refused_with_its_cause(packed, spoil, message):
    spoil(packed)
    with pytest.raises(hr.ModelError, match=message):
        hr.Session(packed, "cpu")
    assert not list(packed.parent.rglob("outside"))


def test_a_bundles_plan_cannot_write_files(packed):
    repack(packed, {"plan.json": plan_for("model.onnx", options={"enable_profiling": True}).encode()})
    with pytest.raises(hr.InputError, match="cannot set the engine option 'enable_profiling'"):
        hr.Session(packed, "cpu")


@pytest.mark.parametrize("by_link", [False, True])
def test_compile_packs_no_file_from_outside_the_models_folder(headrace, tmp_path, by_link):
    (inner := tmp_path / "inner").mkdir()
    external(inner / "model.onnx", location="weights" if by_link else "../weights")
    if by_link:
        (inner / "weights").symlink_to(shutil.move(inner / "weights", tmp_path / "weights"))
    assert "outside its folder" in headrace.refusal("compile", "inner/model.onnx", "-o", "out.headrace")
