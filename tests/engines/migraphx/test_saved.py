"""Saved programs, in .mxr files and in memory."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import headrace as hr
from headrace.backends.migraphx import store
from headrace.backends.migraphx.compiles import Compiles
from headrace.backends.migraphx.store import Store
from tests.engines.migraphx.cases import DENSE, DENSE_GRAPH, WEIGHTS, on_standin, rows
from tests.models import assert_same, model, plain

on_cpu = pytest.mark.parametrize("device", ["late"], indirect=True)


@pytest.fixture
def compiles(start, fake, tmp_path):
    """Whether a new session has to compile, given what earlier ones saved."""

    def compiles(source=DENSE, count=2, **options):
        before = len(fake.deeds("compile"))
        with start(source, {"mxr_dir": tmp_path / "saved"} | options) as session:
            assert_same(session.run(rows(count)), plain(source)(rows(count)), 0.02)
        return len(fake.deeds("compile")) > before

    return compiles


def external(path, weights):
    proto = onnx.load_from_string(model(DENSE_GRAPH, b=np.ones(3, np.float32), w=weights))
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    for tensor in proto.graph.initializer:  # any order is valid
        tensor.external_data.reverse()
    path.write_bytes(proto.SerializeToString())
    return str(path)


def test_a_saved_program_serves_only_the_same_model_shapes_and_options(compiles, monkeypatch):
    other = model(DENSE_GRAPH, w=-WEIGHTS, b=np.ones(3, np.float32))
    changes = [{}, {"source": other}, {"count": 3}, {"fp16": True}, {"bf16": True}, {"exhaustive_tune": True}]
    assert all(compiles(**change) for change in changes)
    assert not any(compiles(**change) for change in changes)
    monkeypatch.setenv("MIGRAPHX_DISABLE_MLIR", "1")
    assert compiles()


@on_cpu
def test_other_external_weights_under_the_same_names_are_another_model(compiles, start, tmp_path):
    path = external(tmp_path / "model.onnx", WEIGHTS)
    assert compiles(path) and not compiles(path)
    earlier = start(path)
    earlier.run(rows(2))
    assert compiles(external(tmp_path / "model.onnx", -WEIGHTS))
    with pytest.raises(hr.EngineError, match="has changed since it was loaded"):
        earlier.run(rows(3))


@on_cpu
def test_another_version_compiles_again(compiles, install):
    compiles()
    older = install(2015000)
    compiles()
    assert older.counts("compile") == [1]


@on_standin
def test_another_gpu_compiles_again(compiles, device):
    compiles()
    device.driver.inner.description += " XT"
    assert compiles()


@on_cpu
@pytest.mark.parametrize(
    "damage", [lambda b: b[:-20], lambda b: b[:-20] + bytes([b[-20] ^ 64]) + b[-19:], lambda b: b""]
)
def test_a_damaged_file_is_compiled_again_and_replaced(compiles, tmp_path, caplog, damage):
    compiles()
    [path] = (tmp_path / "saved").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiles() and not compiles() and "is damaged" in caplog.text
    assert len(list(path.parent.iterdir())) == 1


@on_cpu
def test_a_sound_file_outlives_a_failed_load(compiles, tmp_path, monkeypatch):
    def fail(*_):
        raise hr.EngineError("out of memory")

    compiles()
    [path] = (tmp_path / "saved").iterdir()
    monkeypatch.setattr(Store, "_read", fail)
    monkeypatch.setattr(Compiles, "run", fail)
    with pytest.raises(hr.EngineError, match="out of memory"):
        compiles()
    assert path.exists()


@on_cpu
def test_many_writers_leave_only_whole_files(compiles, tmp_path, caplog):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: compiles(), range(8)))
    assert not compiles() and not caplog.text
    assert {path.suffix for path in (tmp_path / "saved").iterdir()} == {".mxr"}


@on_cpu
def test_a_folder_that_cannot_be_written_costs_only_a_warning(start, fake, tmp_path, caplog):
    (tmp_path / "file").touch()
    session = start(DENSE, {"mxr_dir": tmp_path / "file/saved"}, lanes=2, graphs="warmup", buckets=None)
    session.warmup(rows(2))
    assert_same(session.run(rows(2)), plain(DENSE)(rows(2)))
    for count in (3, 4, 5, 3):
        session.run(rows(count))
    assert "could not be saved" in caplog.text and fake.counts("compile") == [4]


@pytest.mark.parametrize("source", [DENSE, onnx.load_from_string(DENSE)], ids=["bytes", "proto"])
@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
def test_the_weights_of_a_model_in_memory_reach_only_mxr_dir(start, fake, tmp_path, monkeypatch, source, is_named):
    def holders():
        return [path for path in tmp_path.rglob("*") if path.is_file() and WEIGHTS.tobytes() in path.read_bytes()]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    keywords = {"lanes": 2, "cache_dir": tmp_path / "named" if is_named else None}
    session = start(source, **keywords)
    session.warmup(rows(2))
    assert_same(session.run(rows(2)), plain(DENSE)(rows(2)))
    assert fake.counts("compile") == [1] and not holders() and "options['mxr_dir']" in session.explain()
    session = start(source, {"mxr_dir": tmp_path / "saved"}, **keywords)
    session.warmup(rows(2))
    assert [path.parent.name for path in holders()] == ["saved"] and "mxr_dir" not in session.explain()


@on_cpu
def test_no_folder_need_be_writable(start, fake, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    session = start(DENSE, lanes=2)
    session.warmup(rows(2))
    assert_same(session.run(rows(2)), plain(DENSE)(rows(2)))
    assert (fake.counts("compile"), session.stats()["replays"], caplog.text) == ([1], 1, "")


@on_cpu
def test_memory_keeps_the_most_recently_used_programs_until_the_session_ends(start, fake, monkeypatch):
    def compiled(*counts):
        before = len(fake.deeds("compile"))
        for count in counts:
            assert_same(session.run(rows(count)), plain(DENSE)(rows(count)))
        return len(fake.deeds("compile")) - before

    session = start(DENSE, graphs="warmup")
    compiled(1)
    kept, descriptors = session.router.backend._store._in_memory, len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 4 * len(*kept.values()))
    assert [compiled(2, 3, 4), compiled(1), compiled(5), compiled(3, 1), compiled(2)] == [3, 0, 1, 0, 1]
    assert len(kept) == 4 and len(os.listdir("/proc/self/fd")) <= descriptors
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 1)
    assert compiled(6) == len(kept) == 1
    session.close()
    assert not kept
