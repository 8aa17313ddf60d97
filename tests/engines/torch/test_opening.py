"""What cannot be opened says why and names the fix, and the user's module is left as it was."""

import zipfile

import pytest
import torch
from torch import nn

import headrace as hr
from tests.engines.torch.modules import check, dense, rows


@pytest.mark.parametrize(
    ("model", "keywords", "error", "words"),
    [
        (torch.relu, {"example": None}, hr.InputError, "pass example="),
        (torch.relu, {"example": [1]}, hr.InputError, "dict of arrays"),
        (torch.relu, {"example": {"x": "text"}}, hr.InputError, "functools.partial"),
        (lambda a, b: a, {}, hr.InputError, "takes 'a', 'b'"),
        (torch.relu, {"options": {"compile": "yes"}}, hr.InputError, "True or False"),
        (torch.relu, {"buckets": {"batch": [2]}}, hr.InputError, "'x:0', 'x:1'"),
        (lambda x: {"y": x, "rows": len(x)}, {}, hr.ModelError, "'rows' is a int, not a tensor; wrap"),
        (lambda x: None, {}, hr.ModelError, "no tensor"),
        (torch.fft.fft, {}, hr.ModelError, "complex64"),
        (nn.Linear(5, 2).eval(), {}, hr.ModelError, "cannot run its example"),
        (nn.DataParallel(nn.ReLU()).eval(), {}, hr.ModelError, "Wrap it in a function"),
        (nn.LazyLinear(2).eval(), {}, hr.ModelError, "call the model once"),
        (nn.Linear(4, 2, device="meta").eval(), {}, hr.ModelError, r"'weight' is on meta.*model.to\('cpu'\)"),
        (b"bytes", {"engine": "torch"}, hr.ModelError, "pass a module"),
        ("absent.pt2", {}, hr.ModelError, "cannot read 'absent.pt2'"),
    ],
)
def test_bad_input(model, keywords, error, words):
    with pytest.raises(error, match=words):
        hr.Session(model, "cpu", **{"example": rows(2)} | keywords)


def test_training_mode_draws_a_warning_and_stays(caplog):
    model = dense("cpu")
    hr.Session(lambda x: model(x), "cpu", example=rows(2)).close()
    hr.Session(torch.jit.script(nn.Sequential(nn.ReLU())).eval(), "cpu", example=rows(2)).close()
    assert not caplog.text
    model[2].train()
    hr.Session(lambda x: model(x), "cpu", example=rows(2)).close()
    assert "'model.2' is in training mode" in caplog.text and ".eval()" in caplog.text and model[2].training


def test_copy_weights_leaves_the_module_where_it_is(open_model, where):
    model = dense("cpu")
    if where != "cpu":
        with pytest.raises(hr.ModelError, match="copy_weights"):
            open_model(model, rows(2))
    session = open_model(model, rows(2), options={"copy_weights": True})
    session.warmup(rows(2))
    assert check(session, model, [rows(2, 1)], "cpu")["replays"] == 1
    model[0].weight.data.zero_()
    assert model[0].weight.is_cpu and session.run(rows(2))["output"].std(0).any()


def test_no_file_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").mkdir, ()

    torch.save(Trap(), tmp_path / "saved.pt")
    torch.export.save(torch.export.export(dense("cpu"), (torch.ones(2, 4),)), tmp_path / "exported.pt2")
    with zipfile.ZipFile(tmp_path / "custom.pt2", "w") as archive:
        archive.writestr("custom/data/aotinductor/model/model.so", "")
        archive.write(tmp_path / "saved.pt", "custom/data/constants/custom_obj_0")
    for name in ("saved.pt", "exported.pt2", "custom.pt2"):
        with pytest.raises(hr.ModelError, match=r"pickle.*load it yourself"):
            hr.Session(tmp_path / name, "cpu", example=rows(2))
    assert not (tmp_path / "sprung").exists()
