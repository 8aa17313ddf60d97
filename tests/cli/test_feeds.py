from pathlib import Path

import numpy as np
import pytest

from headrace.cli.feeds import make_feeds
from headrace.shapes.specs import Spec
from tests.models import model

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)
TEXT = [
    Spec(name, INT, ("batch", "length")) for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
]


def shapes(specs, *flags):
    return [array.shape for array in make_feeds(specs, list(flags), None)[0].values()]


@pytest.mark.parametrize(
    "flags",
    [
        ["input_ids=2x5"],
        ["input_ids=2,5"],
        ["input_ids = [2, 5]"],
        ["position_ids=(2, 5)"],
        ["input_ids=2\u00d75"],
        ["batch=2", "length=5"],
        ["attention_mask:0=2", "length=5"],
    ],
)
def test_a_size_reaches_every_input_that_names_its_dimension(flags):
    assert shapes(TEXT, *flags) == [(2, 5)] * 4


@pytest.mark.parametrize("total", ["past_length + length", "past_length + 1", "total_length"])
def test_a_decoders_mask_covers_its_cache_and_its_new_tokens(total):
    cache = Spec("past_key_values.0.key", FLOAT, ("batch", 2, "past_length", 8))
    specs = [Spec("attention_mask", INT, ("batch", total)), cache, TEXT[0]]
    assert shapes(specs)[0] == (1, 128)
    assert shapes(specs, "input_ids=3x1", "past_length=9") == [(3, 10), (3, 2, 9, 8), (3, 1)]
    assert shapes(specs, "attention_mask=1x5")[0] == (1, 5)


def test_sizes_without_flags():
    assert shapes([Spec("x", FLOAT, ("?", 3, "?", None)), Spec("y", FLOAT, (1, "n"))]) == [(1, 3, 64, 64), (1, 64)]
    audio = [Spec("input", FLOAT, (None, None)), Spec("state", FLOAT, (2, None, 128)), Spec("sr", INT, ())]
    assert shapes(audio) == [(1, 512), (2, 1, 128), ()]


def test_an_encoder_gets_valid_values():
    feeds = make_feeds([*TEXT, Spec("sr", INT, ()), Spec("scale", FLOAT, ())], ["length=64"], ["scale=0.5"])
    ids, mask, types, positions, rate, scale = feeds[0].values()
    assert [set(array.flat) for array in (ids, mask, types, rate, scale)] == [{0, 1}, {1}, {0}, {16_000}, {0.5}]
    assert positions.tolist() == [list(range(64))]
    assert not np.array_equal(ids, feeds[1]["input_ids"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape 2x4", "needs a name and a value"),
        ("--shape x=", "needs a name and a value"),
        ("--shape x=2xx4", "the size ''"),
        ("--shape x=2xfour", "the size 'four'"),
        ("--shape n=-1", "the size '-1'"),
        ("--shape n=1.5", "the size '1.5'"),
        ("--shape n=1,000", "one dimension"),
        ("--shape x=2x5", "the model wants float32 [n, 4]"),
        ("--shape m=2", "the names are 'n', 'x', 'x:0'"),
        ("--shape n=2 --shape n=3", "twice"),
        ("--shape n=99999999999", "the limit is 2,048.0 MiB"),
        ("--shape n=2 --inputs in.npz", "drop"),
        ("--value z=1", "the inputs are 'x'"),
        ("--value x=one", "not a number of type float32"),
        ("--value x=1e99", "not a number of type float32"),
        ("--bucket n=0", "whole numbers from 1"),
        ("--bucket m=4", "the valid names are"),
    ],
)
@pytest.mark.parametrize("command", ["bench", "explain"])
def test_a_mistyped_flag_gets_one_line(headrace, command, flags, cause):
    assert cause in headrace.refusal(command, "gemm.onnx", "--device", "cpu", *flags.split())


def test_inputs_that_the_model_rejects_say_what_to_pass(headrace):
    Path("m.onnx").write_bytes(model("(float[n] x) => (float[3] y) { y = Reshape(x, s) }", s=np.int64([3])))
    line = headrace.refusal("explain", "m.onnx", "--device", "cpu")
    assert "made-up inputs ('x' [1])" in line
    assert "--shape" in line
    assert headrace.json("explain", "m.onnx", "--device", "cpu", "--shape", "n=3")["request"]["x"]["shape"] == [3]
