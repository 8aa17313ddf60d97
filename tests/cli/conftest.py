import json
from pathlib import Path

import pytest

from headrace.cli import main
from tests.models import GEMM


class Command:
    """`headrace`, in this process."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments):
        code = main(arguments)
        return code, *self._capture.readouterr()

    def text(self, *arguments):
        code, out, err = self(*arguments)
        assert code == 0, err + out
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def refusal(self, *arguments, code=2):
        """The one line of an error, after which no file has changed."""
        before = _files()
        actual, out, err = self(*arguments)
        assert (actual, out, err.count("\n")) == (code, "", 1), err
        assert _files() == before
        return err


def _files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gemm.onnx").write_bytes(GEMM)


@pytest.fixture
def headrace(capsys):
    return Command(capsys)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device_name(request):
    return request.param
