import pytest

import headrace as hr
from tests.watched import open_device


@pytest.fixture
def amd():
    return open_device("hip")


@pytest.fixture
def pair(amd):
    if "hip:1" not in hr.devices():
        pytest.skip("needs two AMD GPUs")
    return amd, open_device("hip:1")
