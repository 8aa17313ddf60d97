import io
import json
import os
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from headrace.cli import files
from tests.models import GEMM, add_one, floats, model, plain

RUN = ("run", "gemm.onnx", "in.npz", "-o", "out.npz", "--device", "cpu")
X = floats(5, 4)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        saved(np.save, X),
        saved(np.save, np.asfortranarray(X)),
        saved(np.save, X.astype(">f4")),
        saved(np.savez, X),
        saved(np.savez, x=X),
        saved(np.savez_compressed, x=X),
    ],
    ids=["npy", "fortran", "big-endian", "unnamed", "npz", "compressed"],
)
def test_each_way_to_save_an_array_gives_the_engines_result(headrace, device_name, content):
    Path("in.npz").write_bytes(content)
    report = headrace.json(*RUN, "--device", device_name, "--option", "use_tf32=0")
    assert (report["device"], report["outputs"]) == (device_name, {"y": {"dtype": "float32", "shape": [5, 3]}})
    np.testing.assert_allclose(np.load("out.npz")["y"], plain(GEMM)({"x": X})["y"], atol=1e-5)


@pytest.mark.parametrize("name", ["file", "allow_pickle", "a/b", "/model/Add:0", "../up", "y.npy", "[/bold]", "größe"])
def test_any_name_survives(headrace, name):
    proto = onnx.load_from_string(add_one())
    proto.graph.input[0].name = proto.graph.node[0].input[0] = f"{name}_in"
    proto.graph.output[0].name = proto.graph.node[0].output[0] = name
    onnx.save(proto, "gemm.onnx")
    np.savez("in.npz", **{f"{name}_in": X})
    assert f"  {name}  float32  [5, 4]" in headrace.text(*RUN)
    assert np.load("out.npz").files == [name]
    np.testing.assert_array_equal(np.load("out.npz")[name], X + 1)


def test_strings_sequences_maps_and_bfloat16_need_no_pickle(headrace):
    graph = """(string[2] s, float[2, 2] x) => (string[2] t, seq(float[2, 2]) q, seq(map(int64, float)) m) {
        t = Identity(s)  q = SequenceConstruct(x, x)  m = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(x) }"""
    proto = onnx.load_from_string(model(graph))
    proto.graph.output[2].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    onnx.save(proto, "gemm.onnx")
    np.savez("in.npz", s=[b"a", "é".encode()], x=np.float32([[1, 2], [3, 4]]))
    headrace.text(*RUN)
    rows = [[1, 2], [3, 4]]
    expected = {"t": ["a", "é"], "q/0": rows, "q/1": rows, "m/7": [1, 3], "m/9": [2, 4]}
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == expected
    assert list(headrace.json(*RUN, "--only", "t")["outputs"]) == ["t"]

    Path("gemm.onnx").write_bytes(model("(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"))
    np.savez("in.npz", x=np.array([1.5, -2], ml_dtypes.bfloat16))
    headrace.text(*RUN)
    assert np.load("out.npz")["y"].tolist() == [1.5, -2]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]


BAD_FILES = {
    "lacks 'x' and has extra 'X'": saved(np.savez, X=X),
    "has extra 'label'; the model's inputs are 'x'": saved(np.savez, x=X, label=X),
    "lacks 'x'": saved(np.savez),
    "'x' in 'in.npz' is an object array": saved(np.savez, x=np.array([{}])),
    ": 'in.npz' is an object array": saved(np.save, np.array([{}])),
    "float64 [5, 4], but the model wants float32": saved(np.save, X.astype(np.float64)),
    "has shape [4, 5]": saved(np.save, X.T),
    "is empty": b"",
    "is not an .npy or .npz file": b"1,2,3,4\n",
    "damaged or cut short: File is not a zip": saved(np.savez, x=X)[:-30],
    "damaged or cut short: Bad CRC": flipped(saved(np.savez, x=X), 200),
    "damaged or cut short": saved(np.save, X)[:-3],
    "damaged": saved(np.save, X).replace(b"(5, 4), }" + b" " * 12, b"(5000000000000, 4), }"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_and_leaves_the_old_output(headrace, cause):
    Path("in.npz").write_bytes(BAD_FILES[cause])
    Path("out.npz").write_text("earlier")
    assert cause in headrace.refusal(*RUN)


def test_a_file_past_the_limit_is_refused_unread(headrace, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_REQUEST", 1000)
    with zipfile.ZipFile("in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2000))
    assert "2,000 bytes, and the limit is 1,000 bytes" in headrace.refusal(*RUN)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gemm.onnx in.npz -o in.npz", "one of the files being read"),
        ("gemm.onnx in.npz -o link.npz", "one of the files being read"),
        ("gemm.onnx in.npz -o gemm.onnx", "one of the files being read"),
        ("gemm.onnx in.npz -o .", "not an ordinary file"),
        ("gemm.onnx in.npz -o out.npy", "must end in .npz"),
        ("gemm.onnx in.npz -o no/out.npz", "there is no folder 'no'"),
        ("gemm.onnx in.npz", "--output"),
        ("gemm.onnx no.npz -o out.npz", "cannot read 'no.npz'"),
        ("in.npz gemm.onnx -o out.npz", "not an ONNX model"),
        ("gemm.onnx in.npz -o out.npz --only z", "the outputs are 'y'"),
        ("gemm.onnx in.npz -o out.npz --device gpu", "unknown device 'gpu'"),
        ("gemm.onnx in.npz -o out.npz --jsno", "--json"),
    ],
)
def test_bad_arguments(headrace, arguments, cause):
    np.savez("in.npz", x=X)
    os.symlink("in.npz", "link.npz")
    assert cause in headrace.refusal("run", *arguments.split())


def test_a_write_that_fails_midway_leaves_the_old_file(headrace, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    np.savez("in.npz", x=X)
    Path("out.npz").write_text("earlier")
    monkeypatch.setattr(files.npy, "write_array", fill_the_disk)
    assert "cannot write 'out.npz': No space left" in headrace.refusal(*RUN, code=1)


def test_trace_writes_a_timeline_and_a_bad_one_is_refused_first(headrace, device_name):
    np.savez("in.npz", x=X)
    assert "no folder" in headrace.refusal(*RUN, "--trace", "none/trace.json")
    headrace.text(*RUN, "--device", device_name, "--trace", "trace.json")
    names = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert names >= ({"request"} if device_name == "cpu" else {"request", "upload", "engine run", "download"})
